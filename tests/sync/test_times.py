"""Modification times, of files and of folders."""

import importlib.util
import os
import py_compile
import shutil

import pytest

from jupyter_gpuext.sync.disk import stamps
from jupyter_gpuext.sync.scan.index import Effort
from tests.support.pair import contents, files, write

LONG_AGO_NS = 1_500_000_000_123_456_789


def times(root):
    return {path: (root / path).lstat().st_mtime_ns for path in contents(root)}


def set_time(path, mtime_ns):
    os.utime(path, ns=(mtime_ns, mtime_ns))


def test_they_arrive_and_outlast_the_box(pair, ends):
    for n, (name, size) in enumerate([("ck/9/a", 1), ("ck/10/a", 2), ("ck/10/b", 600_000), ("ck/2/deep/a", 3)]):
        write(ends[0] / name, bytes(size))
        set_time(ends[0] / name, LONG_AGO_NS - n)
    for n, name in enumerate(["ck/2", "ck/9", "ck/10"]):
        set_time(ends[0] / name, LONG_AGO_NS + n * 10**9)
    wanted = times(ends[0])
    pair.flush()
    assert times(ends[1]) == times(ends[0]) == wanted

    pair.box_id = "b2"
    pair.restart_hub()
    pair.restart_box()
    shutil.rmtree(pair.box)
    pair.flush()
    assert times(pair.box) == times(pair.laptop) == wanted


@pytest.mark.parametrize("when", [0, LONG_AGO_NS, 4 * 10**18], ids=["1970", "past", "future"])
def test_a_new_time_alone_travels_and_moves_no_content(pair, ends, when):
    write(ends[0] / "d/file", bytes(600_000))
    pair.flush()
    pair.restart_hub()
    pair.flush()
    pair.forget_traffic()
    for name in ("d/file", "d"):
        set_time(ends[0] / name, when)
    pair.flush()
    assert times(ends[1]) == times(ends[0]) and times(ends[1])["d"] == when
    assert not pair.bytes.total() and not pair.trashed()


def test_a_new_time_is_no_edit(pair, ends):
    for name in ("edited", "deleted", "open.ipynb"):
        write(pair.laptop / name, "old")
    pair.flush()
    for name in ("edited", "deleted", "open.ipynb"):
        set_time(ends[0] / name, LONG_AGO_NS)
    write(ends[1] / "edited", "new")
    (ends[1] / "deleted").unlink()
    notebook = times(pair.laptop)["open.ipynb"]
    pair.flush()
    assert files(ends[0]) == files(ends[1]) == {"anchor": "anchor", "edited": "new", "open.ipynb": "old"}
    assert times(pair.laptop)["open.ipynb"] == notebook


def test_a_disk_with_coarser_times_changes_none_on_the_other_side(pair, monkeypatch):
    def utime(path, *, ns, real=os.utime):
        real(path, ns=(ns[0], ns[1] // 10**9 * 10**9))

    pair.flush()
    set_time(pair.laptop / "anchor", LONG_AGO_NS)
    with monkeypatch.context() as patch:
        patch.setattr(stamps.os, "utime", utime)
        pair.flush()
    pair.restart_box()
    pair.flush(Effort.ALL)
    assert times(pair.laptop) == {"anchor": LONG_AGO_NS} != times(pair.box)
    write(pair.laptop / "anchor", "edited")
    pair.flush()
    assert files(pair.box) == {"anchor": "edited"}


def test_a_module_with_the_same_size_and_time_leaves_no_stale_bytecode(pair, ends):
    for value in (1, 2):
        write(ends[0] / "m.py", f"value = {value}")
        set_time(ends[0] / "m.py", LONG_AGO_NS)
        pair.flush()
        spec = importlib.util.spec_from_file_location("m", ends[1] / "m.py")
        spec.loader.exec_module(module := importlib.util.module_from_spec(spec))
        assert module.value == value
        py_compile.compile(ends[1] / "m.py")
