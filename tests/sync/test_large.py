"""Large files, and how little of them travels."""

import asyncio
import errno
import os
import random
import shutil
import subprocess
import sys

import pytest

from jupyter_gpuext.link import window
from jupyter_gpuext.link.peer import LinkLost
from jupyter_gpuext.protocol.entries import BARRIER_BYTES
from jupyter_gpuext.sync import reasons
from jupyter_gpuext.sync.disk import stamps
from jupyter_gpuext.sync.engine import IN_BETWEEN
from jupyter_gpuext.sync.rounds.runner import Goal
from jupyter_gpuext.sync.scan import background, reader
from jupyter_gpuext.sync.scan.index import Effort
from jupyter_gpuext.sync.write import staging
from tests.support.pair import write

MB = 1_000_000
NOISE = random.Random(0).randbytes(40 * MB)
TABLE = "".join(f"{n},{n * n % 99991 / 7:.4f},label{n % 3}\n" for n in range(400_000)).encode()
EDITS = {
    "changed": lambda data: data[: 3 * MB] + b"x" * 1000 + data[3 * MB + 1000 :],
    "inserted": lambda data: data[: 3 * MB] + b"inserted" + data[3 * MB :],
    "removed in two places": lambda data: data[17 : 5 * MB] + data[5 * MB + 12345 :],
    "appended": lambda data: data + b"one more line\n",
}


@pytest.mark.slow
@pytest.mark.parametrize("edit", EDITS)
@pytest.mark.parametrize("data", [NOISE[: 9 * MB], TABLE], ids=["noise", "table"])
def test_an_edit_travels_as_a_delta(pair, ends, data, edit):
    write(ends[0] / "file", data)
    pair.flush()
    whole = pair.bytes.total()
    pair.forget_traffic()
    write(ends[0] / "file", EDITS[edit](data))
    pair.flush()
    assert (ends[1] / "file").read_bytes() == EDITS[edit](data) and pair.bytes.total() < whole / 20


def test_only_what_shrinks_is_compressed(pair, ends):
    for name, data, least, most in (("table", TABLE, 0, len(TABLE) / 2), ("noise", NOISE[:MB], MB, MB)):
        pair.forget_traffic()
        write(ends[0] / name, data)
        pair.flush()
        assert (ends[1] / name).read_bytes() == data and least <= pair.bytes.total() <= most


def test_many_small_files_share_a_few_calls(pair, ends):
    for n in range(2000):
        write(ends[0] / f"{n % 20}/{n}", str(n))
    pair.forget_traffic()
    pair.flush()
    assert pair.is_level() and len(pair.calls) < 50


def test_a_rename_moves_no_content(pair, ends):
    write(ends[0] / "data/weights", NOISE)
    for n in range(30):
        write(ends[0] / f"data/{n}", NOISE[n : n + 1000])
    pair.flush()
    pair.forget_traffic()
    for old, new in (("data", "moved"), ("moved/weights", "weights"), ("moved/0", "moved/1")):
        (ends[0] / old).rename(ends[0] / new)
        pair.flush()
        assert pair.is_level() and pair.bytes.total() == 0 and not pair.engine.mass_deletion.held


def test_a_copy_moves_next_to_no_content(pair, ends):
    write(ends[0] / "last.pt", NOISE[: 5 * MB])
    pair.flush()
    pair.forget_traffic()
    shutil.copy(ends[0] / "last.pt", ends[0] / "best.pt")
    pair.flush()
    assert pair.is_level() and pair.bytes.total() < 50_000


@pytest.mark.parametrize("killed", [False, True], ids=["link", "both sides"])
def test_a_copy_resumes(pair, ends, killed):
    def drop(method):
        if pair.bytes.total() > 30 * MB:
            raise LinkLost

    write(ends[0] / "weights", NOISE)
    pair.before_call = drop
    with pytest.raises(LinkLost):
        pair.flush()
    if killed:
        pair.restart_hub()
        pair.restart_box()
    assert not (ends[1] / "weights").exists()
    pair.before_call = lambda method: None
    pair.forget_traffic()
    pair.flush()
    assert pair.bytes.total() < 21 * MB  # 9 MiB may have been under way
    assert (ends[1] / "weights").read_bytes() == NOISE
    assert sorted(os.listdir(ends[1])) == ["anchor", "weights"]


def test_a_file_that_changes_while_it_travels_is_never_torn(pair):
    pair.flush()
    versions, seen = [NOISE[: 2 * MB], NOISE[-2 * MB :]], []

    def rewrite(method):
        if method == "sync.read" and pair.calls.count(method) == 3:
            write(pair.box / "weights", versions[1])
        if (pair.laptop / "weights").exists():
            seen.append((pair.laptop / "weights").read_bytes())

    write(pair.box / "weights", versions[0])
    pair.before_call = rewrite
    pair.flush()
    assert set(seen) == {versions[1]} and pair.is_level()


def test_a_file_that_is_still_being_written_comes_later(pair, ends, monkeypatch):
    monkeypatch.setattr(reader, "REST_S", 1000)
    write(ends[0] / "weights", "the last good one")
    pair.flush()
    with open(ends[0] / "weights", "wb", buffering=0) as file:
        file.write(NOISE[: 20 * MB])
        pair.before_cell()
        pair.after_cell()
        pair.flush(Effort.BARRIER)
        assert (ends[1] / "weights").read_text() == "the last good one"
        assert pair.engine.skipped == {"weights": reasons.BEING_WRITTEN}
        file.write(NOISE[20 * MB :])
    pair.flush()
    assert (ends[1] / "weights").read_bytes() == NOISE


def test_a_large_file_that_keeps_growing_comes_home_as_far_as_it_was(pair):
    pair.flush()
    write(pair.box / "log", "x" * (BARRIER_BYTES + 1))

    def grow(method):
        with open(pair.box / "log", "a") as log:
            log.write("y")

    pair.before_call = grow
    pair.flush(Effort.ALL)
    assert (pair.box / "log").read_text().startswith((pair.laptop / "log").read_text())
    assert (pair.laptop / "log").stat().st_size > BARRIER_BYTES and not pair.trashed()


def test_a_cell_waits_for_16_mb_and_a_flush_for_the_rest(pair):
    pair.flush()
    sizes = {"small": 1, "medium": 9 * MB, "beyond": 9 * MB + 1, "unread": 40 * MB}
    for name, size in sizes.items():
        write(pair.box / name, NOISE[:size])
    pair.after_cell()
    assert sorted(os.listdir(pair.laptop)) == ["anchor", "medium", "small"]
    assert pair.engine.left_behind == dict.fromkeys(("beyond", "unread"), reasons.ON_ITS_WAY)
    pair.flush()
    assert pair.is_level() and not pair.engine.left_behind


def test_a_cell_waits_for_a_large_file_that_was_saved_before_it(pair):
    pair.flush()
    write(pair.laptop / "data", NOISE)
    pair.before_cell()
    assert (pair.box / "data").read_bytes() == NOISE


def test_cells_and_their_files_pass_a_download_that_is_stuck(pair):
    pair.flush()
    go = asyncio.Event()
    pair.before_call = lambda method: method == "sync.read_unread" and go.wait()
    write(pair.box / "weights", NOISE[: 20 * MB])
    waiting = []

    async def slow_disk():
        waiting.append(True)
        await go.wait()

    pair.before_local_call = lambda method: method == "sync.write" and slow_disk()
    pair.start_background()
    pair.engine.box_has_news()
    pair.until(lambda: waiting)
    write(pair.laptop / "in", "in")
    pair.before_cell()
    write(pair.box / "out", (pair.box / "in").read_text())
    pair.after_cell()
    assert (pair.laptop / "out").read_text() == "in" and not (pair.laptop / "weights").exists()
    go.set()
    pair.until((pair.laptop / "weights").exists)


@pytest.mark.parametrize("when", ["before", "halfway"])
def test_a_full_disk_leaves_the_file_behind_and_says_so(pair, monkeypatch, when):
    def fail(*_):
        raise OSError(errno.ENOSPC, "No space left on device")

    write(pair.laptop / "weights", "old")
    pair.flush()
    write(pair.box / "weights", NOISE[: 10 * MB])
    write(pair.box / "small", "fits")
    with monkeypatch.context() as patch:
        if when == "before":
            patch.setattr(staging, "RESERVE_BYTES", 1 << 60)
        else:
            patch.setattr(staging, "hash_prefixes", fail)
        pair.flush()
    (why,) = pair.engine.left_behind.values()
    assert ("disk is too full for its 10.0 MB" if when == "before" else "No space left") in why
    assert (pair.laptop / "weights").read_text() == "old" and not list(pair.laptop.glob(".gpuext-*/*"))
    assert (pair.laptop / "small").exists()
    pair.flush()
    assert pair.is_level() and not pair.engine.left_behind


def test_small_files_stop_coming_when_the_disk_is_nearly_full(pair, monkeypatch):
    monkeypatch.setattr(window, "LARGEST_BYTES", window.SMALLEST_BYTES)  # what is under way still arrives
    pair.flush()
    for n in range(400):
        write(pair.box / f"images/{n}", NOISE[n * 100_000 : (n + 1) * 100_000])
    with monkeypatch.context() as patch:
        patch.setattr(staging, "RESERVE_BYTES", 1 << 60)
        pair.flush()
        assert list(pair.engine.left_behind.values()) == [reasons.DISK_FULL] * 400 and pair.bytes.total() < 2 * MB
        write(pair.box / "anchor", "an edit still fits")
        pair.flush()
        assert (pair.laptop / "anchor").read_text() == "an edit still fits"
    pair.flush()
    assert pair.is_level()


def test_a_cell_does_not_take_an_older_version_that_was_under_way_for_the_saved_one(pair):
    pair.flush()
    versions, go = [NOISE[:MB], NOISE[-MB:]], asyncio.Event()
    pair.before_call = lambda method: method == "sync.seal" and go.wait()
    write(pair.laptop / "data", versions[0])
    pair.start_background()
    pair.until(lambda: "sync.seal" in pair.calls)
    write(pair.laptop / "data", versions[1])
    pair.run(pair.engine._rounds.run(IN_BETWEEN))
    go.set()
    pair.before_cell()
    assert (pair.box / "data").read_bytes() == versions[1] and not pair.conflicts


def test_a_restart_reads_no_large_file_again(pair, monkeypatch):
    write(pair.laptop / "data", NOISE)
    pair.flush()
    pair.flush(Effort.BARRIER)
    pair.restart_hub()
    for module in (reader, background):
        real = module.hash_file
        monkeypatch.setattr(
            module, "hash_file", lambda path, size, *_, real=real: real(path, size) if size < MB else 1 / 0
        )
    pair.flush()
    assert not pair.engine.skipped and pair.is_level()


def test_a_save_that_was_undone_while_it_travelled_does_not_land_during_a_cell(pair):
    versions, go = [NOISE[:MB], NOISE[-MB:]], asyncio.Event()
    write(pair.laptop / "data", versions[0])
    pair.flush()
    pair.forget_traffic()
    inode = (pair.box / "data").stat().st_ino
    pair.before_call = lambda method: method == "sync.seal" and go.wait()
    write(pair.laptop / "data", versions[1])
    pair.start_background()
    pair.until(lambda: "sync.seal" in pair.calls)
    write(pair.laptop / "data", versions[0])
    pair.before_cell()
    go.set()
    pair.until(lambda: not pair.engine._push.transfers.running)
    assert (pair.box / "data").stat().st_ino == inode and (pair.box / "data").read_bytes() == versions[0]


def test_a_large_file_in_place_of_a_folder_waits_until_that_is_emptied(pair):
    write(pair.laptop / "model/part", "part")
    pair.flush()
    shutil.rmtree(pair.box / "model")
    write(pair.box / "model", NOISE[:MB])
    pair.run(pair.engine._rounds.run(Goal(Effort.BARRIER, pulls=False)))
    for step in pair.engine.background_steps()[4:]:  # those that carry large files
        if step.is_due():
            pair.run(step.work())
    pair.flush()
    assert not pair.conflicts and (pair.laptop / "model").read_bytes() == NOISE[:MB]


def test_a_large_file_is_hashed_where_no_thread_can_be_started(tmp_path):
    write(tmp_path / "large", NOISE)
    code = f"from jupyter_gpuext.sync.disk.stamps import hash_file; print(hash_file('large', {len(NOISE)}))"
    no_such_stack = {**os.environ, "RUST_MIN_STACK": str(1 << 60)}
    done = subprocess.run([sys.executable, "-c", code], cwd=tmp_path, env=no_such_stack, capture_output=True, text=True)
    assert done.stdout.strip() == stamps.digest_of(NOISE), done.stderr
