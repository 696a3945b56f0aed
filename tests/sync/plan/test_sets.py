"""Files that were written together arrive together, and what they replace goes only then."""

import asyncio
import contextlib
import os
import random
import shutil
import time
import types

import pytest

from jupyter_gpuext.link import window
from jupyter_gpuext.link.peer import LinkLost
from jupyter_gpuext.sync import reasons
from jupyter_gpuext.sync.engine import LOOK_AGAIN
from jupyter_gpuext.sync.plan import mass_deletion
from jupyter_gpuext.sync.scan import background, copies, reader
from jupyter_gpuext.sync.scan.index import Effort
from jupyter_gpuext.sync.write import staging
from tests.support.pair import contents, files, write

NOISE = random.Random(0).randbytes(2_000_000)
#: For each way to lay a checkpoint out: its files, with `#` for the step.
LAYOUTS = {
    "numbered folders": ["out/step-#/weights", "out/step-#/optimizer", "out/step-#/state.json"],
    "at the top, with a pointer": ["step-#/weights", "step-#/state.json", "latest.json"],
    "overwritten": ["last/weights", "last/optimizer", "last/state.json"],
    "overwritten at the top": ["state.json", "weights"],
    "numbered files": ["out/#.json", "out/#.weights"],
    "nested": ["out/step-#/unet/weights", "out/step-#/encoder_2/weights", "out/step-#/index.json"],
}


class Training:
    def __init__(self, pair, names, size=1_500_000):
        self.pair, self.names, self.size, self.step = pair, names, size, 0

    def of_step(self, step):
        return {
            name.replace("#", str(step)): f"{step} {name}\n".encode()
            + NOISE[step : step + self.size * ("json" not in name)]
            for name in self.names
        }

    def save(self):
        self.step += 1
        for path, data in self.of_step(self.step).items():
            write(self.pair.box / path, data)
        for path in self.of_step(self.step - 1).keys() - self.of_step(self.step).keys():
            (self.pair.box / path).unlink(missing_ok=True)
            with contextlib.suppress(OSError):
                os.removedirs((self.pair.box / path).parent)

    def step_at_home(self):
        """The laptop must hold exactly one step's files, or none yet."""
        with self.pair.local.tree._lock:
            home = {path: data for path, data in contents(self.pair.laptop).items() if data and path != "anchor"}
        steps = [step for step in range(1, self.step + 1) if home == self.of_step(step)]
        assert steps or not home, {path: data[:20] for path, data in home.items()}
        return steps[0] if steps else 0


class Link:
    """It carries content only while it is open."""

    def __init__(self, pair):
        self.is_open, self.waiting, self._pair = asyncio.Event(), 0, pair
        pair.before_call = lambda method: method == "sync.read" and self._pass()

    async def _pass(self):
        self.waiting += 1
        try:
            await self.is_open.wait()
        finally:
            self.waiting -= 1


def look(pair):
    pair.run(pair.engine._rounds.run(LOOK_AGAIN))


@pytest.fixture
def running(pair):
    """As during a cell."""
    pair.flush()
    pair.start_background(hears_box=True)
    return pair


@pytest.mark.parametrize("names", LAYOUTS.values(), ids=LAYOUTS)
def test_a_writer_that_outruns_the_link_gets_one_generation_home_and_then_the_newest(running, names):
    pair, training, link = running, Training(running, names), Link(running)
    training.save()
    for wanted in (1, 4):
        pair.until(lambda: link.waiting and pair.remote.tree.copies._on_disk and not pair.calls_under_way["sync.keep"])
        for _ in range(3):
            training.save()
            look(pair)
        link.is_open.set()
        pair.until(lambda: training.step_at_home() == wanted)  # noqa: B023
        link.is_open.clear()
        pair.until(lambda: not pair.remote.tree.copies._on_disk or link.waiting)
    link.is_open.set()
    pair.until(lambda: training.step_at_home() == 7)
    pair.until(lambda: not pair.remote.tree.copies._on_disk)
    assert sum(map(len, pair.trashed())) < 1.1 * sum(map(len, training.of_step(4).values()))
    assert pair.bytes["sync.read"] < 3.1 * sum(map(len, training.of_step(4).values()))


@pytest.mark.parametrize("size", [0, 200_000, 1_500_000], ids=["one message", "small files", "large files"])
@pytest.mark.parametrize("names", [LAYOUTS["numbered folders"], LAYOUTS["overwritten"]], ids=["new", "overwritten"])
def test_wherever_the_link_ends_the_laptop_has_one_generation(pair, names, size):
    def end_link(method):
        if len(pair.calls) > last_call:
            raise LinkLost

    training = Training(pair, [*names, names[0] + "2"], size)
    pair.flush()
    training.save()
    pair.flush()
    training.save()
    for last_call in range(0, 1000, 3):  # noqa: B007
        pair.restart_hub()
        pair.forget_traffic()
        pair.before_call = end_link
        with contextlib.suppress(LinkLost):
            pair.flush()
        assert training.step_at_home() in (1, 2)
        if training.step_at_home() == 2:
            break
    assert training.step_at_home() == 2 and pair.is_level()


def test_the_same_holds_on_the_way_to_the_box(pair):
    def check(method):
        assert len({data[:1] for data in contents(pair.box / "model").values()}) <= 1

    pair.before_cell()
    pair.before_call = check
    for version in (b"1", b"2"):
        write(pair.laptop / "model/config", version)
        write(pair.laptop / "model/weights", version + NOISE)
        pair.before_cell()
        assert pair.is_level()


def test_a_folder_waits_for_a_file_that_is_still_being_written(running):
    pair, folder = running, running.box / "out/step-1"
    write(folder / "state.json", "state")
    with open(folder / "weights", "wb", buffering=0) as weights:
        weights.write(NOISE[:100])
        write(pair.box / "elsewhere/later", "later")
        pair.until((pair.laptop / "elsewhere/later").exists)
        assert not (pair.laptop / "out/step-1").exists()
        weights.write(NOISE[100:])
    pair.until((pair.laptop / "out/step-1").exists)
    assert contents(pair.laptop / "out/step-1") == {"state.json": b"state", "weights": NOISE}


@pytest.mark.parametrize("folder", ["out/step-1", "last"])
def test_a_file_that_follows_after_a_pause_joins_those_that_have_left(running, folder):
    pair, link = running, Link(running)
    (pair.laptop / "out").mkdir()
    pair.until((pair.box / "out").exists)
    write(pair.box / folder / "weights", NOISE)
    pair.until(lambda: link.waiting)
    write(pair.box / folder / "state.json", "state")
    look(pair)
    link.is_open.set()
    pair.until((pair.laptop / folder).exists)
    assert sorted(os.listdir(pair.laptop / folder)) == ["state.json", "weights"]


@pytest.mark.parametrize("deletes_first", [False, True])
def test_a_deletion_does_not_overtake_its_replacement(running, deletes_first):
    pair = running
    write(pair.laptop / "models/old.pt", NOISE[1:])
    pair.until(pair.is_level)
    link = Link(pair)
    acts = [lambda: write(pair.box / "models/new.pt", NOISE), (pair.box / "models/old.pt").unlink]
    for act in acts[:: -1 if deletes_first else 1]:
        act()
        look(pair)
    pair.until(lambda: link.waiting)
    assert os.listdir(pair.laptop / "models") == ["old.pt"]
    link.is_open.set()
    pair.until(pair.is_level)


def test_a_file_that_two_generations_share_is_not_taken_from_the_old_one_early(pair):
    def check(method):
        assert [sorted(os.listdir(folder)) for folder in pair.laptop.glob("out/*")] == [["frozen", "weights"]]

    pair.flush()
    for step in (1, 2):
        write(pair.box / f"out/step-{step}/frozen", NOISE)
        write(pair.box / f"out/step-{step}/weights", NOISE[step : step + 600_000])
        shutil.rmtree(pair.box / f"out/step-{step - 1}", ignore_errors=True)
        pair.forget_traffic()
        pair.flush()
        pair.before_call = check
    assert pair.is_level() and pair.bytes.total() < 700_000


def test_a_log_and_a_progress_file_neither_wait_for_a_checkpoint_nor_hold_it_up(running):
    pair, count = running, 0

    def report():
        nonlocal count
        write(pair.box / "out/progress.json", str(count := count + 1))
        log.write(f"{count}\n")

    write(pair.box / "out/config", "")
    with open(pair.box / "out/log", "w", buffering=1) as log:
        report()
        pair.after_cell()
        write(pair.box / "out/step-1/weights", NOISE)
        pair.until(lambda: report() or (pair.laptop / "out/step-1/weights").exists())

        link = Link(pair)
        pair.before_call = lambda method: None
        write(pair.box / "out/step-2/weights", NOISE[1:])
        write(pair.box / "out/step-2/state", "")
        pair.before_local_call = lambda method: method == "sync.check" and link._pass()
        pair.until(lambda: link.waiting)
        log.write("last line\n")
        pair.until(lambda: (pair.laptop / "out/log").read_text().endswith("last line\n"))
        assert not (pair.laptop / "out/step-2").exists()


def test_a_writer_that_hardly_rests_still_gets_whole_generations_home(running):
    pair, training = running, Training(running, LAYOUTS["overwritten"], 300_000)

    async def train():
        while training.step_at_home() < 2:
            training.save()
            await asyncio.sleep(0.4)

    pair.run(train())


def test_a_large_file_that_is_deleted_on_its_way_is_given_up(running):
    pair, link = running, Link(running)
    write(pair.box / "scratch.bin", NOISE)
    pair.until(lambda: link.waiting and pair.remote.tree.copies._on_disk)
    (pair.box / "scratch.bin").unlink()
    pair.flush()
    pair.until(lambda: not link.waiting and not pair.remote.tree.copies._on_disk)
    assert pair.is_level()


def test_without_room_for_a_copy_a_set_that_is_overwritten_on_its_way_is_not_mixed(pair, monkeypatch):
    monkeypatch.setattr(copies, "RESERVE_BYTES", 1 << 60)
    training = Training(pair, LAYOUTS["overwritten"])
    pair.flush()
    training.save()
    pair.before_call = lambda method: (
        training.save() if pair.calls.count("sync.read") == 5 and training.step == 1 else None
    )
    pair.flush()
    assert training.step_at_home() == 2


def test_if_one_file_cannot_arrive_the_last_whole_generation_stays(pair, monkeypatch):
    training = Training(pair, LAYOUTS["overwritten"])
    pair.flush()
    training.save()
    pair.flush()
    training.save()
    with monkeypatch.context() as patch:
        patch.setattr(staging, "RESERVE_BYTES", 1 << 60)
        pair.flush()
    assert training.step_at_home() == 1 and pair.engine.left_behind == dict.fromkeys(training.names, reasons.DISK_FULL)
    with open(pair.laptop / "last/state.json", "a"):
        pair.flush(Effort.ALL)
        assert (
            training.step_at_home() == 1
            and pair.engine.left_behind["last/weights"] == "it belongs with last/state.json"
        )
    pair.flush()
    assert training.step_at_home() == 2


def test_old_generations_are_no_mass_deletion_and_the_users_own_files_stay_in_the_trash(pair, monkeypatch):
    monkeypatch.setattr(mass_deletion, "SOME", 4)
    training = Training(pair, [f"out/step-#/{n}" for n in range(5)], 300_000)
    write(pair.laptop / "out/step-0/0", b"mine" + NOISE)
    pair.flush()
    for _ in range(6):
        training.save()
        pair.after_cell()
        assert pair.is_level() and not pair.engine.mass_deletion.held
    assert pair.trashed() == sorted([b"mine" + NOISE, *training.of_step(5).values()])


def test_what_a_cell_leaves_at_the_top_does_not_wait_for_a_large_file(running):
    pair = running
    go = asyncio.Event()
    pair.before_local_call = lambda method: method == "sync.write" and go.wait()
    write(pair.box / "model.pt", NOISE * 9)
    write(pair.box / "plot.svg", "plot")
    pair.until(lambda: "sync.read" in pair.calls)
    pair.run(pair.engine.after_cell())
    assert files(pair.laptop) == {"anchor": "anchor", "plot.svg": "plot"}
    go.set()
    pair.until(pair.is_level)


def let_others_arrive(pair):
    """Returns once a file that is written now has rested and come home. Whatever was finished before it has too."""
    write(pair.box / "elsewhere/marker", marker := os.urandom(8).hex() * 10_000)
    pair.until(lambda: files_in(pair.laptop / "elsewhere") == {"marker": marker})


def files_in(folder):
    return files(folder) if folder.exists() else {}


@pytest.mark.parametrize("beginning", ["folder", "settings", "weights", "half a file"])
def test_a_save_that_pauses_neither_arrives_in_part_nor_takes_the_last_one_away(running, beginning):
    pair, names = running, ["config", "weights", "optimizer"]
    for name in names:
        write(pair.box / "out/step-1" / name, b"\0" + NOISE[: 300_000 * (name != "config")])
    pair.until(pair.is_level)
    pair.engine.is_cell_running = True
    shutil.rmtree(pair.box / "out/step-1")
    pair.flush()
    (folder := pair.box / "out/step-2").mkdir()
    for name in names[: {"folder": 0, "weights": 2}.get(beginning, 1)]:
        write(folder / name, b"\0" + NOISE[: 200_000 * (name != "config")])
    with open(folder / "weights" if beginning == "half a file" else os.devnull, "wb", buffering=0) as file:
        file.write(b"\0half")
        let_others_arrive(pair)
        pair.flush(Effort.ALL)
        assert {path.name: len(os.listdir(path)) for path in pair.laptop.glob("out/*")} == {"step-1": 3}
    for name in names:
        write(folder / name, b"\0whole")
    pair.until(pair.is_level)


@pytest.mark.parametrize("folder", [".", "last"])
def test_a_flush_during_a_cell_takes_no_part_of_a_save(pair, folder):
    paths = [f"{folder}/model.pt", f"{folder}/optimizer.pt"]
    pair.flush()
    for path in paths:
        write(pair.box / path, b"PK\3\4 first")
    pair.flush()
    pair.engine.is_cell_running = True
    write(pair.box / paths[0], b"PK\3\4 second")
    with open(pair.box / paths[1], "wb", buffering=0) as file:
        file.write(b"PK\3\4 sec")
        pair.flush(Effort.ALL)
    assert {(pair.laptop / path).read_bytes() for path in paths} == {b"PK\3\4 first"}


def test_a_cell_that_leaves_a_file_open_still_has_its_others_home(pair):
    write(pair.laptop / "logs/train.log", "the last run")
    pair.flush()
    for path in ("results/plot.svg", "logs/arguments.json"):
        write(pair.box / path, "new")
    with open(pair.box / "results/data.h5", "wb", buffering=0) as data, open(pair.box / "logs/train.log", "w"):
        data.write(b"\x89HDF")
        pair.after_cell()
        assert pair.engine.left_behind == {"results/data.h5": reasons.UNCLOSED}


def test_a_pointer_waits_for_its_folder_beside_a_large_file_too(running):
    pair = running
    write(pair.box / "out/metrics", NOISE[:600_000])
    pair.until(pair.is_level)

    def check(method):
        assert (pair.laptop / "out/latest").exists() == (pair.laptop / "out/step-2").exists()

    pair.before_call = check
    for name, data in (("step-2/weights", NOISE * 9), ("latest", "step-2"), ("metrics", NOISE[:600_001])):
        write(pair.box / "out" / name, data)
    pair.until(pair.is_level)


def test_a_large_log_that_is_opened_for_each_line_holds_nothing_up(running, monkeypatch):
    pair = running
    monkeypatch.setattr(reader, "READ_AT_ONCE_BYTES", 1_000_000)
    monkeypatch.setattr(background, "unsettled_for_s", lambda info: 0.2)  # as long as hashing a large one takes
    write(pair.box / "out/predictions", "line\n" * 500_000)
    write(pair.box / "out/model", "model")

    def add_line():
        with open(pair.box / "out/predictions", "a") as log:
            log.write("line\n")

    pair.until(lambda: add_line() or (pair.laptop / "out/model").exists())


def test_the_copies_of_a_set_last_for_as_long_as_any_of_them_is_read(tmp_path, monkeypatch):
    now, kept = 0, copies.Copies(tmp_path / "copies")
    for digest in ("first", "second"):
        write(tmp_path / digest, digest)
        kept.add(digest, str(tmp_path / digest), "owner")
    monkeypatch.setattr(copies, "time", types.SimpleNamespace(monotonic=lambda: time.monotonic() + now))
    for now in (400, 800):  # noqa: B007
        kept.locate("first")
        kept.release()
    assert (tmp_path / "second").exists()
    now = 1500
    kept.release()
    assert not os.listdir(tmp_path)


def test_generations_that_never_made_it_leave_no_partial_files_behind(pair, monkeypatch):
    def move_on(method):
        if method == "sync.read" and any(pair.laptop.glob(".gpuext-*/*")) and pair.calls.count(method) % 30 == 0:
            assert len(list(pair.laptop.glob(".gpuext-*/*"))) <= 2
            training.save()

    monkeypatch.setattr(copies, "RESERVE_BYTES", 1 << 60)
    monkeypatch.setattr(window, "LARGEST_BYTES", window.SMALLEST_BYTES)
    training = Training(pair, ["out/step-#/weights"])
    pair.flush()
    training.save()
    pair.before_call = move_on
    while training.step < 6:
        pair.flush()
    assert training.step_at_home() == 0


def test_a_box_that_is_about_to_go_finishes_the_generation_that_is_on_its_way(running):
    pair, training, link = running, Training(running, LAYOUTS["numbered folders"]), Link(running)
    pair.engine.is_cell_running = True
    training.save()
    pair.until(lambda: link.waiting and pair.remote.tree.copies._on_disk and not pair.calls_under_way["sync.keep"])
    training.save()

    async def flush_until_first_arrival():
        flushing = asyncio.ensure_future(pair.engine.flush(effort=Effort.ALL))
        while "out/step-2/weights" not in pair.engine.left_behind:
            await asyncio.sleep(0.01)
        link.is_open.set()
        await flushing

    pair.run(flush_until_first_arrival())
    assert training.step_at_home() == 2 and training.of_step(1)["out/step-1/weights"] in pair.trashed()
