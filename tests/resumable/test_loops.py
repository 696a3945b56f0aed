"""Each loop runs once undisturbed, and once with its kernel dying, and must give the same."""

import pytest

from jupyter_gpuext import resumable
from jupyter_gpuext.model.errors import UsageError
from tests.conftest import new_laptop
from tests.support.stops import Stops

PRELUDE = """
import random, numpy as np
from tqdm import tqdm
from stops import step
from jupyter_gpuext import resumable
"""
LOOPS = {
    "flat": """
        result = []
        for i in resumable(range(8), every=2):
            step()
            result.append((i, random.random(), np.random.rand()))
    """,
    "adds to what the cell began with": """
        before += 100
        for i in tqdm(resumable(range(8), every=1)):
            step()
            before += i
        result = before
    """,
    "a generator that draws": """
        rng, result = np.random.default_rng(3), []
        def draws():
            for _ in range(8):
                yield rng.integers(1000).item(), random.random()
        for pair in resumable(tqdm(draws()), every=2):
            step()
            result.append((pair, rng.random()))
    """,
    "nested": """
        result = []
        for epoch in resumable(range(3), every=1):
            order = random.sample(range(3), 3)
            for index, item in resumable(enumerate(order), every=2):
                step()
                result.append((epoch, index, item, random.random()))
            result.append(np.random.rand())
    """,
    "inside a plain loop": """
        result = []
        for epoch in range(3):
            for item in resumable(np.random.permutation(3), every=1):
                step()
                result.append((epoch, int(item), random.random()))
            result.append(("end of", epoch))
    """,
    "timed, inside a plain loop, with a shell line": """
        %%time
        result = []
        !true
        for epoch in range(3):
            result.append(("start of", epoch))
            for item in resumable(range(3), every=1):
                step()
                result.append((epoch, item))
            if epoch == 2:
                break
    """,
    "a bar in a variable, and a break": """
        result, bar = [], tqdm(resumable(enumerate(range(100)), every=2))
        for index, item in bar:
            step()
            result.append((index, random.random()))
            bar.set_postfix(last=item)
            if item == 7:
                break
    """,
    "a loader that counts its epochs": """
        class Loader:
            def __init__(self):
                self.begun = self.ended = 0
            def __iter__(self):
                self.begun += 1
                yield from [(self.begun, self.ended, index) for index in range(3)]
                self.ended += 1
        loaders, result = {"train": Loader()}, []
        for epoch in resumable(range(4), every=1):
            for item in resumable(tqdm(loaders["train"]), every=1):
                step()
                result.append(item)
    """,
    "two in a row": """
        result = []
        for i in resumable(range(4), every=1):
            step()
            result.append(random.random())
        result.append("between")
        for i in resumable(range(4), every=1):
            step()
            result.append(random.random())
    """,
    "in a function": """
        def train(weights):
            log = []
            for i in resumable(range(8), every=2, state=[weights, log]):
                step()
                weights += np.random.rand(2)
                log.append(i)
            return log
        weights = np.zeros(2)
        result = train(weights), weights.tolist()
    """,
}
SEED = "random.seed(1); np.random.seed(1); before = 0; result = None"


@pytest.fixture(scope="module")
def attached(tmp_path_factory):
    with new_laptop(tmp_path_factory.mktemp("loops")) as laptop:
        stops, kernel = Stops(laptop), laptop.attached()
        kernel.run(PRELUDE)
        yield kernel, stops


@pytest.mark.parametrize("name", LOOPS)
def test_a_loop_goes_on_as_if_nothing_had_happened(attached, name):
    (kernel, stops), code = attached, "\n".join(line[8:] for line in LOOPS[name].splitlines())
    stops.reset()
    kernel.run(SEED)
    kernel.run(code)
    expected, steps = kernel.value("result, random.random()"), stops.count

    stops.reset(die=[4, 8])
    kernel.run(SEED)
    assert "Run the same cell again" in kernel.fail(code).error
    kernel.fail(code)
    assert "Going on from item" in kernel.run(code).stderr
    assert kernel.value("result, random.random()") == expected
    assert stops.count <= steps + 4
    assert not kernel.value("[name for name in globals() if name.startswith('__gpuext')]")


@pytest.mark.slow
def test_a_widget_that_the_cell_shows_again_goes_on_with_the_loop(attached):
    kernel, stops = attached
    code = "import ipywidgets\ndisplay(done := ipywidgets.IntProgress())\n"
    code += "for i in resumable(range(6), every=1):\n    step()\n    done.value += 1"
    stops.reset(die=[4])
    kernel.fail(code)
    (shown,) = (one for one in kernel.run(code).of("display_data") if "IntProgress" in str(one))
    model = shown["data"]["application/vnd.jupyter.widget-view+json"]["model_id"]
    assert kernel.value("done.model_id, done.value") == (model, 6)
    kernel.run("del done")


@pytest.mark.parametrize(
    ("code", "advice"),
    [
        ("def f():\n    for i in resumable(range(3)): pass\nf()", "state=[model, optimizer]"),
        ("for i, x in enumerate(resumable('abc')): pass", "resumable(enumerate(...))"),
        ("%%time\nfor i, x in enumerate(resumable('abc')): pass", "resumable(enumerate(...))"),
        ("bar = tqdm(enumerate(resumable('abc')))\nfor i, x in bar: pass", "resumable(enumerate(...))"),
        ("with tqdm(zip('abc', resumable('abc'))) as bar:\n    for pair in bar: pass", "resumable(zip(...))"),
        ("squares = list(resumable(range(3)))", "for item in resumable(items)"),
        ("for i in resumable(range(3), every='often'): pass", "often"),
        ("for i in resumable(range(3), every=0): pass", "no pace"),
    ],
)
def test_a_use_that_could_not_resume_is_refused(attached, code, advice):
    assert advice in attached[0].fail(code).error


def test_a_cell_that_has_finished_or_failed_starts_from_its_beginning(attached):
    kernel, code = attached[0], "seen = []\nfor i in resumable(range(4), every=1):\n    seen.append(i); 1 / (i - last)"
    kernel.run("%gpu checkpoint")  # or a warning about another test's variables may come with a later cell
    kernel.run("last = 2")
    assert "division by zero" in kernel.fail(code).error
    kernel.run("last = 9")
    assert [kernel.run(code).stderr for _ in range(2)] == ["", ""]
    assert kernel.value("seen") == [0, 1, 2, 3]


@pytest.mark.slow
def test_sleep_stops_a_loop_where_it_can_go_on(laptop):
    stops, kernel = Stops(laptop), laptop.attached()
    kernel.run(PRELUDE + "import os, time")
    code = (
        "seen = []; step()\nfor i in resumable(range(10**6), every='1h'):\n"
        "    step(); seen.append(i); time.sleep(0.01)\n    if os.path.exists('enough'): break"
    )

    def sleep_after(steps, wait=()):
        stops.reset(wait=wait)
        cell = kernel.start(code)
        stops.reach(steps, kernel)
        laptop.cli("sleep", "--yes")
        return kernel.finish(cell)

    error, done = sleep_after(5).error, stops.count - 1
    assert f"Stopped at item {done:,} of 1,000,000, and saved" in error
    assert laptop.json("checkpoints")[0]["loop"] == f"item {done:,} of 1,000,000"

    assert sleep_after(1, wait=[1]).status == "error"  # away from any boundary, so it is interrupted
    error, done = sleep_after(5).error, done + stops.count - 1
    assert f"Stopped at item {done:,} of 1,000,000, and saved" in error

    (laptop.folder / "enough").touch()
    stops.reset()
    kernel.run(code)
    assert kernel.value("seen") == list(range(done + 1)) and stops.count == 2


def test_without_a_session_it_is_a_plain_loop():
    loop = resumable("abc", every="2m")
    assert (list(loop), list(loop), len(loop)) == (["a", "b", "c"], ["a", "b", "c"], 3)
    with pytest.raises(UsageError):
        resumable([], every=-1)
