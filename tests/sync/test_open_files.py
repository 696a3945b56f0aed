"""Files that a program has open for writing, on either side."""

import os
import pickle
import shutil
import subprocess
import sys
import zipfile

import h5py
import numpy
import pytest

from jupyter_gpuext import system
from jupyter_gpuext.sync import reasons
from jupyter_gpuext.sync.scan import reader, writers
from jupyter_gpuext.sync.scan.index import Effort
from tests.support.pair import contents, files, write


@pytest.fixture(params=["asked", "searched"], autouse=True)
def how_writers_are_found(request, monkeypatch):
    """The second is the way of macOS, and of a network disk."""
    if request.param == "searched":
        monkeypatch.setattr(writers, "has_writer", lambda fd, **_: True)


def every_barrier(pair):
    pair.before_cell()
    pair.after_cell()
    pair.flush(Effort.ALL)


@pytest.mark.parametrize("size", [10, 600_000])
@pytest.mark.parametrize("change", ["replace", "delete", "rename", "delete its folder"])
def test_it_is_not_replaced_or_deleted_under_its_writer(pair, ends, change, size):
    changed, held = (side / "d/file" for side in ends)
    write(changed, b"\1" * size)
    pair.flush()
    with open(held, "ab", buffering=0) as file:
        if change == "replace":
            write(changed, b"\2" * size)
        elif change == "rename":
            changed.rename(ends[0] / "other")
        else:
            shutil.rmtree(changed.parent) if "folder" in change else changed.unlink()
        wanted = contents(ends[0])
        every_barrier(pair)
        assert os.path.samestat(held.stat(), os.fstat(file.fileno())) and held.read_bytes() == b"\1" * size
        assert pair.engine.skipped["d/file"] == reasons.HELD_OPEN and contents(ends[0]) == wanted
        assert (ends[1] / "other").exists() == (change == "rename")
    pair.flush()
    assert contents(ends[1]) == contents(ends[0]) == wanted and not pair.engine.skipped


def test_what_waited_arrives_by_itself_once_the_file_is_closed(pair):
    pair.flush()
    with open(pair.laptop / "anchor", "a"):
        write(pair.box / "anchor", "new")
        pair.after_cell()
        assert pair.engine.left_behind == {"anchor": reasons.HELD_OPEN}
    pair.start_background()
    pair.until(pair.is_level)


def test_a_memory_map_counts_as_open(pair):
    write(pair.laptop / "array", bytes(8))
    pair.flush()
    mapped = numpy.memmap(pair.box / "array", "u1", "r+")
    (pair.laptop / "array").unlink()
    pair.flush()
    mapped[:] = 7
    mapped.flush()
    pair.flush(Effort.ALL)
    assert (pair.laptop / "array").read_bytes() == b"\7" * 8


def test_a_reader_holds_nothing_up(pair, ends):
    with open(ends[1] / "anchor"):
        write(ends[0] / "anchor", "new")
        pair.flush()
    assert files(ends[1]) == {"anchor": "new"}


def test_in_a_conflict_a_log_on_the_box_keeps_its_name(pair):
    pair.flush()
    with open(pair.box / "anchor", "a", buffering=1) as log:
        log.write(" 1\n")
        write(pair.laptop / "anchor", "mine")
        every_barrier(pair)
        log.write("2\n")
    pair.flush()
    assert files(pair.laptop) == files(pair.box) == {"anchor": "anchor 1\n2\n", "anchor.conflict-BOX": "mine"}


def append_to_zip(path):
    archive = zipfile.ZipFile(path, "a")
    archive.writestr(str(len(archive.namelist())), os.urandom(100_000))
    return archive


def append_to_hdf5(path):
    file = h5py.File(path, "a")
    file[str(len(file))] = numpy.ones(100_000)
    return file


def rewrite_binary(path):
    file = open(path, "wb", buffering=0)  # noqa: SIM115
    file.write(os.urandom(100_000 + 50_000 * len(os.listdir(path.parent))))
    (path.parent / f"count {len(os.listdir(path.parent))}").touch()
    return file


@pytest.mark.parametrize("begin", [append_to_zip, append_to_hdf5, rewrite_binary])
def test_a_half_written_file_never_replaces_a_valid_one(pair, ends, monkeypatch, begin):
    monkeypatch.setattr(reader, "LONGEST_WAIT_S", -1)
    monkeypatch.setattr(reader, "REST_S", -1)
    begin(ends[0] / "file").close()
    pair.flush()
    valid = (ends[1] / "file").read_bytes()
    with begin(ends[0] / "file"):
        every_barrier(pair)
        assert (ends[1] / "file").read_bytes() == valid and pair.engine.skipped == {"file": reasons.UNCLOSED}
    pair.flush()
    assert pair.is_level() and not pair.engine.skipped


@pytest.mark.parametrize("forgets_by", ["deleting", "restarting"])
def test_nor_does_it_where_its_side_has_forgotten_the_valid_one(pair, forgets_by):
    write(pair.laptop / "array.npy", b"\0" * 1000)
    pair.flush()
    if forgets_by == "deleting":
        (pair.box / "array.npy").unlink()
        pair.run(pair.remote.has_news())
    with open(pair.box / "array.npy", "wb", buffering=0) as file:
        file.write(b"\1" * 10)
        if forgets_by == "restarting":
            pair.restart_box()
        pair.flush(Effort.ALL)
        assert (pair.laptop / "array.npy").stat().st_size == 1000 and "array.npy" in pair.engine.left_behind
    pair.flush(Effort.ALL)
    assert pair.is_level()


def test_one_that_is_never_closed_comes_home_beside_the_valid_one_before_the_box_goes(pair):
    append_to_zip(pair.laptop / "a.zip").close()
    pair.flush()
    with append_to_zip(pair.box / "a.zip"):
        pair.flush(Effort.ALL)
        assert pair.engine.unclosed_on_box == ["a.zip"]
        for _ in range(2):
            assert pair.run(pair.engine.set_aside_open_files()) == {"a.zip": "a.conflict-BOX.zip"}
        assert not pair.engine.left_behind and zipfile.ZipFile(pair.laptop / "a.zip").namelist() == ["0"]
        assert (pair.laptop / "a.conflict-BOX.zip").read_bytes() == (pair.box / "a.zip").read_bytes()
        pair.engine.cell_begins()
        assert pair.engine.left_behind == {"a.zip": reasons.UNCLOSED}


@pytest.mark.parametrize("start", [pickle.dumps(bytes(99))[:50], b'\x50\0\0\0\0\0\0\0{"weight"'])
def test_weights_do_not_arrive_half_written_the_first_time_either(pair, start):
    pair.flush()
    with open(pair.box / "weights", "wb", buffering=0) as file:
        file.write(start)
        every_barrier(pair)
        assert os.listdir(pair.laptop) == ["anchor"]


def test_a_binary_log_arrives_as_it_grows(pair, ends):
    write(ends[0] / "events", b"\0first")
    pair.flush()
    with open(ends[0] / "events", "ab", buffering=0) as log:
        for _ in range(2):
            log.write(b"\0more")
            every_barrier(pair)
            assert pair.is_level()


DUCKDB = """
import duckdb, sys
database = duckdb.connect(sys.argv[1], config={"autoinstall_known_extensions": False})
for line in sys.stdin:
    print(database.execute(line).fetchall(), flush=True)
"""


class DuckDb(subprocess.Popen):
    def __init__(self, path):
        super().__init__([sys.executable, "-c", DUCKDB, path], stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True)

    def __call__(self, statement):
        print(statement, file=self.stdin, flush=True)
        return eval(self.stdout.readline())


def duckdb_count(path, scratch):
    shutil.rmtree(scratch, ignore_errors=True)
    scratch.mkdir()
    for file in path.parent.glob(f"{path.name}*"):
        shutil.copy(file, scratch)
    with DuckDb(scratch / path.name) as database:
        ((count, distinct),) = database("SELECT count(*), count(DISTINCT n) FROM t")
    assert count == distinct
    return count


def test_duckdb_arrives_with_its_log(pair, tmp_path):
    pair.flush()
    with DuckDb(pair.box / "a.duckdb") as database:
        database("CREATE TABLE t AS SELECT range n FROM range(10)")
        for count, then in ((20, "SELECT 1"), (30, "CHECKPOINT"), (40, "SELECT 1")):
            database(f"INSERT INTO t SELECT * FROM range({count - 10}, {count})")
            database(then)
            pair.after_cell()
            assert duckdb_count(pair.laptop / "a.duckdb", tmp_path / "scratch") == count

        # Opening it for writing moves the log into the laptop's copy, where the box's next log does not fit.
        with DuckDb(pair.laptop / "a.duckdb") as here:
            assert here("SELECT count(*) FROM t") == [(40,)]
        database("INSERT INTO t SELECT * FROM range(40, 50)")
        pair.after_cell()
        pair.flush(Effort.ALL)
        assert duckdb_count(pair.laptop / "a.duckdb", tmp_path / "scratch") == 50


def test_a_new_log_of_duckdb_does_not_arrive_ahead_of_its_database(pair, monkeypatch, tmp_path):
    monkeypatch.setattr(reader, "REST_S", 1000)
    monkeypatch.setattr(reader, "LONGEST_WAIT_S", 1000)
    pair.flush()
    with DuckDb(pair.box / "a.duckdb") as database:
        database("CREATE TABLE t AS SELECT range n FROM range(10)")
        pair.after_cell()
        for statement in ("INSERT INTO t VALUES (10)", "CHECKPOINT", "INSERT INTO t VALUES (11)"):
            database(statement)
        pair.run(pair.remote.has_news(Effort.GLANCE))
        pair.remote.tree.index.reader.put_off["a.duckdb.wal"] -= 2000  # only the log has waited long enough
        pair.flush()
        assert duckdb_count(pair.laptop / "a.duckdb", tmp_path / "scratch") == 10


@pytest.mark.skipif(not shutil.which("lsof"), reason="needs lsof")
def test_where_the_system_does_not_give_the_mode_lsof_does(tmp_path):
    class WithoutMode:
        def __init__(self, file):
            self.fd = file.fileno()

    with open(tmp_path / "file", "w") as written, open(tmp_path / "file") as read:
        assert [system._is_for_writing(os.getpid(), WithoutMode(file)) for file in (written, read)] == [True, False]
