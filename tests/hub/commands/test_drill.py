"""`drill` on a local box, and `gpuext run` going on by itself."""

import nbformat
import pytest

from jupyter_gpuext.hub.session.losses import may_resume
from jupyter_gpuext.protocol.from_client import Request
from jupyter_gpuext.settings import Settings
from tests.cli.test_run import write_notebook
from tests.support.stops import Stops
from tests.support.waiting import gate, until

IMPORTS = "import os, random\nfrom stops import step\nfrom jupyter_gpuext import resumable\n"
LOOP = """
random.seed(1)
drawn, boxes = [], set()
for i in resumable(range(10), every=3):
    step()
    drawn.append(random.random())
    boxes.add(os.environ["GPUEXT_BOX"])
random.seed(1)
print(drawn == [random.random() for _ in range(10)], len(boxes))
"""


@pytest.mark.slow
def test_an_idle_box_is_taken_away_and_nothing_is_lost(laptop):
    kernel = laptop.attached()
    kernel.run("x = 1; open('made.txt', 'w').write('hello')")
    first = laptop.session().box_id
    assert "was taken away" in kernel.run("%gpu drill").stdout
    assert (laptop.session().state, laptop.boxes()) == ("asleep", [])
    assert "no box to take away" in laptop.refused("drill")
    assert "600" in laptop.refused("drill", "--notice", "1e9", status=2)
    assert kernel.value("x, open('made.txt').read()") == (1, "hello") and laptop.session().box_id != first


@pytest.mark.slow
def test_an_ordinary_cell_fails_with_the_cells_to_run_again(laptop, tmp_path):
    kernel = laptop.attached("local --checkpoint off")
    kernel.run("x = 1\n%gpu checkpoint")
    kernel.run("x = 2")
    kernel.run("y = 3\nz = 4")
    cell = kernel.start("print(1, flush=True)\n" + gate(tmp_path / "never"))
    kernel.wait(lambda: cell.stdout)
    laptop.cli("drill")
    assert kernel.finish(cell).error.endswith("run them again:\n  [3] x = 2\n  [4] y = 3 …")
    assert kernel.value("x") == 1

    kernel.run("x = 5")
    undo = kernel.run("%gpu drill").stdout.partition("`restore ")[2][:8]
    assert kernel.value("x") == 1
    kernel.run(f"%gpu restore {undo}")
    assert kernel.value("x") == 5


def test_a_loop_goes_on_by_itself_with_and_without_notice(laptop):
    stops, kernel = Stops(laptop), laptop.attached()
    stops.reset(wait=[5, 7])
    kernel.run(IMPORTS)
    cell = kernel.start(LOOP)
    stops.reach(5, kernel)
    assert "goes on from checkpoint" in laptop.cli("drill").stdout  # from item 3, so the 7th step is item 4
    stops.reach(7, kernel)
    drill = laptop.spawn("drill", "--notice", "300")
    until((laptop.box_folder().parents[1] / "state" / "loop-order").is_symlink)
    stops.go_on(7)
    assert drill.wait(100) == 0
    assert kernel.finish(cell).stdout == "True 3\n" and stops.count == 12
    assert "Going on from item 3 of 10" in cell.stderr and "Going on from item 5 of 10" in cell.stderr


@pytest.mark.slow
def test_run_goes_on_with_a_notebook_and_runs_lost_cells_again(laptop):
    stops = Stops(laptop)
    stops.reset(wait=[1, 7])
    write_notebook(laptop.folder / "n.ipynb", IMPORTS, "x = 1; print('once')", "step(); x += 1", LOOP, "print(x)")
    run = laptop.spawn("run", "n.ipynb", "--gpu", "local", "--checkpoint", "off")
    for count in (1, 7):
        stops.reach(count)
        laptop.cli("drill")
    assert run.communicate(timeout=100)[0].splitlines()[1:4] == ["once", "True 2", "2"] and run.returncode == 0
    assert not laptop.boxes()


@pytest.mark.slow
def test_run_goes_on_with_a_script(laptop):
    stops = Stops(laptop)
    stops.reset(wait=[8])
    (laptop.folder / "train.py").write_text(IMPORTS + LOOP)
    run = laptop.spawn("run", "train.py", "--gpu", "local")
    stops.reach(8)
    laptop.cli("drill")
    assert "True 2\n" in run.communicate(timeout=100)[0] and (run.returncode, stops.count) == (0, 12)


@pytest.mark.slow
def test_a_detached_run_outlives_a_box_and_the_hub(laptop):
    stops = Stops(laptop)
    stops.reset(wait=[5, 8])
    cells = ("%gpu attach local\nprint('first')\n" + IMPORTS, LOOP, "open('result.txt', 'w').write('done')")
    write_notebook(laptop.folder / "n.ipynb", *cells)
    assert "n.out.ipynb" in laptop.cli("run", "n.ipynb", "--detach").stdout
    stops.reach(5)
    assert laptop.json("status")[0]["run"] == "is at cell 2"
    laptop.cli("drill")
    stops.reach(8)
    result = laptop.box_folder() / "result.txt"
    laptop.kill_hub()
    stops.go_on(8)
    until(result.exists)

    until(lambda: laptop.json("status") == [])
    executed = nbformat.read(laptop.folder / "n.out.ipynb", 4)
    nbformat.validate(executed)
    printed = [
        "".join(one.get("text", "") for one in cell.outputs if one.get("name") == "stdout") for cell in executed.cells
    ]
    assert laptop.cli("output").stdout.endswith("True 2\n[3] open('result.txt', 'w').write('done')\n4\n")
    assert printed == ["first\n", "True 2\n", ""] and [cell.source for cell in executed.cells] == list(cells)
    assert (laptop.folder / "result.txt").read_text() == "done" and not laptop.boxes()


@pytest.mark.slow
def test_a_detached_cell_that_sleep_cuts_short_goes_on_from_where_it_began(laptop):
    laptop.start_hub({"jupyter_gpuext.hub.session.losses.FRUITLESS_RUNS": 0})
    stops = Stops(laptop)
    stops.reset(wait=[1, 2, 4])
    write_notebook(laptop.folder / "n.ipynb", IMPORTS + "x = 0", "x += 1; step()", "print(x, flush=True); step()")
    laptop.cli("run", "n.ipynb", "--gpu", "local", "--detach")
    for count, words in enumerate([["drill"], ["sleep", "--yes"]], 1):
        stops.reach(count)
        laptop.cli(*words)
        assert "is paused" in laptop.json("status")[0]["run"]
        laptop.cli("wake")
    stops.reach(4)
    laptop.cli("down", "--yes")
    assert nbformat.read(laptop.folder / "n.out.ipynb", 4).cells[2].outputs[0].text == "1\n"

    write_notebook(laptop.folder / "n.ipynb", "print(x + 1)")  # a new run has nothing to undo, and no cell to skip
    laptop.cli("run", "n.ipynb", "--gpu", "local", "--detach", "--resume")
    until(lambda: laptop.json("status") == [])
    assert nbformat.read(laptop.folder / "n.out.ipynb", 4).cells[0].outputs[0].text == "2\n"


@pytest.mark.parametrize(
    ("code", "expected"),
    [
        ("for x in tqdm(resumable(loader)): pass", True),
        ("trainer.train(\n    resume_from_checkpoint=saver.checkpoint,\n)", True),
        ("send_mail(); torch.load(args.checkpoint)", False),
        ("from jupyter_gpuext import resumable\nsend_mail()  # not resumable(yet)", False),
        ("send_mail()\nfor x in data:\n    total += x", False),
        ("%%time\nimport time\ntotal = []\nfor x in data:\n    !true", True),
        ("%%bash\nwhile true: pass", False),
        ("model = Net()\nfor x in data:\n    model(x).backward()", True),
        ("def f():\n    for x in data:\n        model(x).backward()\nf()", False),
        ("trainer.train()", True),
        ("model.train()", False),
        ("%%gpu torchrun\ntrainer.train()", False),
        ("%%gpu torchrun\nfor x in resumable(data): pass", False),
    ],
)
def test_only_a_cell_that_can_go_on_is_run_again_unasked(code, expected):
    assert may_resume(Request({}, {}, {"code": code}), Settings()) == expected


@pytest.mark.slow
def test_a_detached_script_that_fails_releases_its_box_and_says_why(laptop):
    (laptop.folder / "train.py").write_text("print('so far')\nraise SystemExit(3)")
    laptop.cli("run", "train.py", "--gpu", "local", "--detach")
    until(lambda: laptop.json("status") == [])
    assert (laptop.folder / "train.out.txt").read_text() == "so far\n" and not laptop.boxes()
    assert "exited with status 3" in laptop.json("status", "--all")[0]["problem"]
    write_notebook(laptop.folder / "n.ipynb", "%%local\nx = 1")
    assert "%%local" in laptop.refused("run", "n.ipynb", "--gpu", "local", "--detach", status=2)
