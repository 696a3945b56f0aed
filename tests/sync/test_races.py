"""A file that changes in the middle of a round does not leave a cell or a flush with work missing."""

import asyncio
import threading

import pytest

from jupyter_gpuext.link.peer import LinkLost
from jupyter_gpuext.protocol.entries import SMALL_BYTES
from jupyter_gpuext.sync import reasons
from jupyter_gpuext.sync.engine import IN_BETWEEN, LOOK_AGAIN
from jupyter_gpuext.sync.scan import reader, snapshots
from jupyter_gpuext.sync.scan.index import Effort
from jupyter_gpuext.sync.write.apply import Applier
from tests.support.databases import Connection, query
from tests.support.pair import files, write


def once_before(monkeypatch, owner, name, act):
    real, acts = getattr(owner, name), [act]

    def method(*arguments, **named):
        if acts:
            acts.pop()()
        return real(*arguments, **named)

    monkeypatch.setattr(owner, name, method)


def in_background(pair, goal=LOOK_AGAIN):
    pair.run(pair.engine._rounds.run(goal))


def test_a_look_right_behind_the_end_of_a_cell_does_not_hide_its_rows(pair, monkeypatch):
    monkeypatch.setattr(snapshots, "EVERY_S", 1000)
    pair.flush()
    with Connection(pair.box / "runs.db", "PRAGMA journal_mode = wal") as writer:
        writer.add(0)
        Connection(pair.laptop / "runs.db").close()
        in_background(pair, IN_BETWEEN)  # to refuse the empty file, the box takes a snapshot, and the next is not due
        thread, gate, answers = pair.remote._in_order, threading.Event(), []

        async def end_the_cell():
            """The box's thread does both before its event loop gets the CPU again."""
            pair.before_call = lambda method: None
            thread.submit(gate.wait)
            answers.append(asyncio.ensure_future(pair.remote.has_news()))
            await asyncio.sleep(0)
            asyncio.get_running_loop().call_soon(lambda: (gate.set(), thread.submit(int).result()))

        pair.before_call = lambda method: method == "sync.look" and end_the_cell()
        in_background(pair)
        if answers[0].result() or not pair.engine.has_all_it_was_told:
            pair.run(pair.engine.after_cell())
        assert query(pair.laptop / "runs.db") == [0]


@pytest.mark.parametrize("rows", [1, 100], ids=["small", "large"])
@pytest.mark.parametrize("stays_open", [False, True])
@pytest.mark.parametrize("step", ["inspect", "_last_check"])
@pytest.mark.parametrize("is_new", [False, True])
def test_a_reader_that_opens_a_database_as_it_is_put_in_place(pair, ends, monkeypatch, is_new, step, stays_open, rows):
    readers = []

    def open_it():
        readers.append(Connection(ends[1] / "runs.db"))
        if not stays_open:
            readers[0].close()

    with Connection(ends[0] / "runs.db", "PRAGMA journal_mode = wal") as writer:
        if not is_new:
            pair.flush()
        writer.add(0, rows, 10_000)
        once_before(monkeypatch, Applier, step, open_it)
        pair.before_cell() if ends[0] == pair.laptop else pair.after_cell()
        with readers[0]:
            assert query(ends[1] / "runs.db") == list(range(rows)) and not pair.conflicts and not pair.engine.skipped


def test_a_file_that_was_held_open_during_the_cell_is_home_at_its_end(pair):
    pair.flush()
    with open(pair.laptop / "anchor", "r+b"):
        write(pair.box / "anchor", "result")
        pair.after_cell()
        write(pair.box / "anchor", "final result")
        pair.flush()
        assert pair.engine.left_behind == {"anchor": reasons.HELD_OPEN}
    pair.after_cell()
    assert files(pair.laptop) == {"anchor": "final result"}


@pytest.mark.parametrize(
    ("operation", "edited_on", "caught_on"),
    [
        ("before_cell", "laptop", "laptop"),
        ("after_cell", "box", "box"),
        ("after_cell", "box", "laptop"),
        *(("flush", one, other) for one in ("laptop", "box") for other in ("laptop", "box")),
    ],
)
def test_a_file_that_changes_while_it_is_read_is_read_again(pair, monkeypatch, operation, edited_on, caught_on):
    pair.flush()
    for side in ("laptop", "box"):
        write(pair.root / side / "anchor", "edited" if side == edited_on else "anchor")
    file = pair.root / caught_on / "anchor"
    real, saves = reader.FileReader._check_still_as, [file.read_text()]

    def check_still_as(path, info, **named):
        if saves and path == str(file):
            write(pair.root / "saved", saves.pop())
            (pair.root / "saved").replace(file)
        real(path, info, **named)

    monkeypatch.setattr(reader.FileReader, "_check_still_as", staticmethod(check_still_as))
    getattr(pair, operation)()
    assert not saves and files(pair.laptop) == files(pair.box) == {"anchor": "edited"}


@pytest.mark.parametrize("trouble", ["in the way", "outdated", "link"])
def test_a_transfer_that_ends_badly_in_the_last_moment_of_a_flush(pair, trouble):
    pair.flush()
    rounds, content = pair.engine._rounds, "x" * (SMALL_BYTES + 1)
    write(pair.box / "large", content)
    real, waits = rounds.pull.send_folder_times, [1]

    def lose_the_link(method):
        pair.before_call = lambda method: None
        raise LinkLost

    async def send_folder_times():
        if waits and waits.pop():
            if trouble == "link":
                pair.before_call = lose_the_link
            elif trouble == "outdated":
                write(pair.box / "large", content.upper())
            else:
                write(pair.laptop / "large", "")
            rounds.pull.transfers.start()
            await pair.engine.changes.until(lambda: rounds.pull.transfers.is_idle)
        await real()

    rounds.pull.send_folder_times = send_folder_times
    pair.flush()
    assert pair.is_level() and not pair.engine.left_behind and (pair.laptop / "large").stat().st_size == len(content)


def test_a_look_does_not_tidy_away_the_copy_of_an_open_file(pair, monkeypatch):
    pair.flush()
    staging, real, tidied = pair.remote.tree.staging, pair.remote.tree.staging.copy_of, []

    def copy_of(file):
        copy = real(file)
        if not tidied:
            tidied.append(staging.discard())  # as a background look does
        return copy

    monkeypatch.setattr(staging, "copy_of", copy_of)
    with open(pair.box / "b.zip", "wb", buffering=0) as file:
        file.write(b"PK\x03\x04 half")
        pair.flush(Effort.ALL)
        assert pair.run(pair.engine.set_aside_open_files()) == {"b.zip": "b.conflict-BOX.zip"}
    assert (pair.laptop / "b.conflict-BOX.zip").read_bytes() == b"PK\x03\x04 half"
