"""A SQLite database is one file to the sync, whatever is going on in it."""

import os
import subprocess
import sys

import pytest

from jupyter_gpuext.protocol.entries import FILE, Change, Entry
from jupyter_gpuext.sync import reasons
from jupyter_gpuext.sync.disk import sqlite_files
from jupyter_gpuext.sync.disk.stamps import digest_of
from jupyter_gpuext.sync.scan import copies, reader
from jupyter_gpuext.sync.scan.index import Effort
from tests.support.databases import BUSY, Connection, query
from tests.support.pair import contents, write
from tests.support.waiting import until

each_mode = pytest.mark.parametrize("mode", ["wal", "delete", "persist"])


def opened(path, mode="wal"):
    return Connection(path, f"PRAGMA journal_mode = {mode}")


@each_mode
@pytest.mark.parametrize("size", [10, 20_000], ids=["small", "large"])
def test_what_is_committed_arrives_as_one_file(pair, ends, mode, size):
    with opened(ends[0] / "runs.db", mode) as database:
        for count in (50, 100):
            database.add(count - 50, 50, size)
            database("PRAGMA cache_size = 1", "BEGIN", "DELETE FROM t")
            pair.flush()
            assert sorted(os.listdir(ends[1])) == ["anchor", "runs.db"] and not pair.engine.skipped
            assert query(ends[1] / "runs.db") == list(range(count))
            database("ROLLBACK")
    pair.flush()
    assert query(ends[1] / "runs.db") == list(range(100)) and not pair.conflicts


def test_a_few_more_rows_and_the_close_move_next_to_nothing(pair):
    pair.flush()
    with opened(pair.box / "runs.db") as database:
        database.add(0, 500, 10_000)
        pair.flush()
        pair.forget_traffic()
        database.add(500)
        pair.flush()
        assert 0 < pair.bytes.total() < 150_000
        pair.forget_traffic()
    pair.flush()
    assert pair.bytes.total() == 0 and pair.is_level()


@each_mode
def test_a_reader_on_the_other_side_is_no_edit_and_sees_new_rows(pair, ends, mode):
    with opened(ends[0] / "runs.db", mode) as writer:
        writer.add(0, 1100)
        pair.flush()
        Connection(ends[1] / "runs.db", "SELECT count(*) FROM t").close()
        writer.add(1100, 900)
        pair.flush()
        with Connection(ends[1] / "runs.db") as dashboard:
            for count in (2000, 3000, 4000):
                assert dashboard("SELECT count(*) FROM t") == [(count,)]
                writer.add(count, 1000)
                pair.flush()
                pair.restart_hub()
        writer.add(5000, 2000)
        pair.flush(Effort.ALL)
    assert query(ends[1] / "runs.db") == list(range(7000)) and not pair.conflicts and not pair.engine.skipped


def test_a_reader_that_comes_and_goes_does_not_have_a_large_one_read_again(pair, monkeypatch):
    pair.flush()
    with opened(pair.box / "runs.db") as writer:
        writer.add(0, 100, 1000)
        pair.flush()
        monkeypatch.setattr(reader, "READ_AT_ONCE_BYTES", 0)
        pair.flush(Effort.ALL)
        pair.before_call = lambda method: Connection(pair.laptop / "runs.db", "SELECT count(*) FROM t").close()
        writer.add(100)
        pair.flush()
    assert query(pair.laptop / "runs.db") == list(range(101))


@pytest.mark.parametrize("stays_open", [False, True])
@pytest.mark.parametrize("first", ["SELECT 1", "PRAGMA journal_mode = wal"])
def test_a_reader_that_comes_before_the_database_does(pair, ends, first, stays_open):
    with opened(ends[0] / "runs.db") as writer, Connection(ends[1] / "runs.db", first) as early:
        writer.add(0)
        assert (ends[1] / "runs.db").exists()
        if not stays_open:
            early.close()
        pair.before_cell()
        writer.add(1)
        pair.flush()
        assert writer("SELECT n FROM t") == [(0,), (1,)] and query(ends[1] / "runs.db") == [0, 1]
        assert not pair.conflicts and not pair.engine.skipped


@each_mode
def test_two_writers_that_take_turns_share_one_database(pair, mode):
    with opened(pair.laptop / "runs.db", mode) as here:
        here.add(0)
        pair.flush()
        with opened(pair.box / "runs.db", mode) as there:
            for n in range(1, 7):
                (there if n % 2 else here).add(n)
                pair.flush()
            assert here("SELECT n FROM t") == there("SELECT n FROM t") == [(n,) for n in range(7)]
    assert not pair.conflicts


@each_mode
def test_a_commit_just_before_the_other_sides_version_is_written_in_survives(pair, monkeypatch, mode):
    with opened(pair.laptop / "runs.db", mode) as here:
        here.add(0)
        pair.flush()
        with Connection(pair.box / "runs.db") as there:
            there.add(1)
        real = sqlite_files.write_into
        monkeypatch.setattr(sqlite_files, "write_into", lambda *given: (here.add(2), real(*given)))
        pair.flush()
    assert (query(pair.laptop / "runs.db"), query(pair.laptop / "runs.conflict-BOX.db")) == ([0, 2], [0, 1])


def test_in_a_conflict_the_one_in_use_keeps_its_name_and_each_its_log(pair):
    with opened(pair.laptop / "runs.db") as here:
        here.add(0)
        pair.flush()
        here.add(1)
        here.kill()
    with Connection(pair.box / "runs.db") as there:
        there.add(2)
        pair.flush()
        there.add(3)
        pair.flush()
        for side in (pair.laptop, pair.box):
            assert (query(side / "runs.db"), query(side / "runs.conflict-BOX.db")) == ([0, 2, 3], [0, 1])


def test_with_a_writer_on_each_side_both_versions_are_home_before_the_box_goes(pair):
    pair.flush()
    with opened(pair.laptop / "runs.db") as here, opened(pair.box / "runs.db") as there:
        here.add(1)
        there.add(2)
        pair.flush(Effort.ALL)
        assert pair.engine.left_behind == {"runs.db": reasons.HELD_OPEN}
        assert pair.run(pair.engine.set_aside_open_files()) == {"runs.db": "runs.conflict-BOX.db"}
        assert not pair.engine.left_behind
        assert (query(pair.laptop / "runs.db"), query(pair.laptop / "runs.conflict-BOX.db")) == ([1], [2])


def test_a_log_left_by_a_crash_goes_to_the_trash_with_its_database_and_not_onto_the_next(pair):
    with opened(pair.laptop / "runs.db") as here:
        here.add(0, 3)
        here.kill()
    pair.flush()
    (pair.box / "runs.db").unlink()
    with opened(pair.box / "runs.db") as there:
        there.add(7)
    pair.flush()
    assert sorted(os.listdir(pair.laptop)) == ["anchor", "runs.db"] and query(pair.laptop / "runs.db") == [7]
    (old,) = pair.trash.glob("*/*/files/runs.db")
    assert query(old) == [0, 1, 2]


@pytest.mark.parametrize("mode", ["wal", "delete", "memory"])
@pytest.mark.parametrize("read_at_once", [True, False])
def test_one_that_never_rests_keeps_arriving_whole(pair, monkeypatch, mode, read_at_once):
    monkeypatch.setattr(reader, "READ_AT_ONCE_BYTES", 10**8 if read_at_once else 0)
    pair.flush()
    home, seen = pair.laptop / "runs.db", set()
    with subprocess.Popen([sys.executable, "-c", BUSY, pair.box / "runs.db", mode]) as writer:

        def has_arrived_often():
            pair.flush()
            if home.exists() and query(home, "SELECT name FROM sqlite_master") and (rows := query(home)):
                assert rows == list(range(rows[0], rows[-1] + 1))
                seen.add(rows[-1])
            return len(seen) >= 5 and max(seen) > 6000

        try:
            until(has_arrived_often)
            assert writer.poll() is None, "the writer was refused"
        finally:
            writer.kill()


def test_a_transaction_that_is_ahead_of_a_journal_in_memory_never_arrives(pair):
    with opened(pair.laptop / "runs.db", "memory") as database:
        database.add(0, 2000, 1000)
        pair.flush()
        database("PRAGMA cache_size = 1", "BEGIN", "UPDATE t SET n = -1")
        pair.flush()
        assert query(pair.box / "runs.db") == list(range(2000))
        assert pair.engine.not_delivered == {"runs.db": reasons.UNCLOSED}
        database("COMMIT")
        pair.flush()
        assert query(pair.box / "runs.db") == [-1] * 2000


def test_one_that_is_locked_for_good_still_arrives(pair):
    for mode in ("wal", "delete"):
        with Connection(pair.laptop / f"{mode}.db", "PRAGMA locking_mode = exclusive") as database:
            database(f"PRAGMA journal_mode = {mode}")
            for n in range(2):
                database.add(n)
                pair.flush()
            assert query(pair.box / f"{mode}.db") == [0, 1]


def test_its_log_counts_even_if_it_is_ignored(pair):
    write(pair.laptop / ".gpuignore", "*-wal\n*-shm")
    pair.flush()
    with opened(pair.box / "runs.db") as database:
        for n in range(3):
            database.add(n)
            pair.after_cell()
            assert query(pair.laptop / "runs.db") == list(range(n + 1))


def test_an_idle_one_costs_a_cell_no_call(pair, monkeypatch):
    monkeypatch.setattr("jupyter_gpuext.sync.scan.index.SMALL_TREE", 200)
    pair.flush()
    with opened(pair.box / "runs.db") as database:
        database.add(0)
        pair.flush()
        until(lambda: pair.flush() or (pair.local.tree.is_current() and pair.remote.tree.is_current()))
        pair.forget_traffic()
        pair.before_cell()
        pair.after_cell()
        assert pair.calls == []


def test_without_room_for_a_snapshot_it_is_named(pair, monkeypatch):
    pair.flush()
    with opened(pair.box / "runs.db") as database:
        database.add(0)
        with monkeypatch.context() as patch:
            patch.setattr(copies, "RESERVE_BYTES", 1 << 60)
            pair.flush()
        assert pair.engine.left_behind == {"runs.db": reasons.DISK_FULL}
        pair.flush()
        assert query(pair.laptop / "runs.db") == [0]


def test_damaged_ones_and_files_that_only_look_like_one_travel_as_they_are(pair, ends, tmp_path):
    with opened(tmp_path / "good.db") as database:
        database.add(0, 100, 1000)
    good = (tmp_path / "good.db").read_bytes()
    for version in (b"1", b"2"):
        samples = {
            "magic.db": good[:16] + b"garbage " + version,
            "magic.db-wal": b"\x37\x7f\x06\x82" + version,
            "cut.db": good[:5000] + version,
            "short.db": good[:8191] + version,
            "holed.db": good[:4096] + version * 8192 + good[12288:],
            "holed.db-wal": b"no log " + version,
            "headless.db": good[:100] + version * 3996 + good[4096:],
            "travel-journal": version,
            "empty-wal": b"",
        }
        for name, data in samples.items():
            write(ends[0] / name, data)
        with open(ends[0] / "holed.db", "r+b"), open(ends[0] / "headless.db", "r+b"):
            pair.flush()
        assert contents(ends[1]) == contents(ends[0]) == samples | {"anchor": b"anchor"} and not pair.engine.skipped


def test_the_box_cannot_put_a_journal_beside_a_database(pair):
    with Connection(pair.laptop / "runs.db") as database:
        database.add(0)
    pair.flush()
    journal = b"\xd9\xd5\x05\xf9" + bytes(600)
    change = Change("runs.db-journal", None, Entry(FILE, digest_of(journal), len(journal)))
    assert pair.local.tree.apply([change], [journal]) == {"runs.db-journal": reasons.PART_OF_DATABASE}


def test_a_reader_that_cannot_write_sees_new_rows_too(pair):
    pair.flush()
    with Connection(pair.box / "runs.db") as writer:
        writer.add(0)
        pair.flush()
        with Connection(":memory:", f"ATTACH '{(pair.laptop / 'runs.db').as_uri()}?mode=ro' AS home") as dashboard:
            for n in (1, 2):
                assert dashboard("SELECT count(*) FROM t") == [(n,)]
                writer.add(n)
                pair.flush()
