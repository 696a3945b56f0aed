"""Listing the trash, and restoring from it."""

import asyncio
import shutil
from types import SimpleNamespace

import pytest

from jupyter_gpuext.hub.commands.files import list_trash, restore_from_trash
from jupyter_gpuext.model.errors import GpuextError, NotFound, UsageError
from jupyter_gpuext.sync.write.trash import Trash
from tests.support.pair import files, write


@pytest.fixture
def session(pair):
    """The box has overwritten one file twice, and deleted a folder."""
    for name in ("model.py", "data/a.csv", "data/b\x1b.csv"):
        write(pair.laptop / name, "first")
    pair.flush()
    shutil.rmtree(pair.box / "data")
    for text in ("second", "third"):
        write(pair.box / "model.py", text)
        pair.flush()
    folder = SimpleNamespace(path=pair.laptop, require=lambda: asyncio.sleep(0))
    record, home = SimpleNamespace(name="another name"), SimpleNamespace(trash=pair.trash)
    return SimpleNamespace(record=record, folder=folder, home=home, report=SimpleNamespace(log=print))


def test_the_list_is_of_this_folder_and_newest_first(pair, session):
    elsewhere = Trash(pair.trash / pair.name, pair.root / "another folder")
    elsewhere.keep(str(pair.laptop / "anchor"), "foreign")
    text, found = pair.run(list_trash(session))
    listed = [("model.py", 6), ("data/a.csv", 5), ("data/b\\x1b.csv", 5), ("model.py", 5)]
    assert [(one.path, one.bytes) for one in found] == listed and found[0].version in text and "\x1b" not in text
    assert len(pair.run(list_trash(session, ["*.csv"]))[1]) == 2


def test_a_restore_reaches_the_box_and_can_be_undone(pair, session):
    pair.run(restore_from_trash(session, ["data/", str(pair.laptop / "model.py")]))
    pair.flush()
    assert files(pair.box) == {
        "anchor": "anchor",
        "model.py": "second",
        "data/a.csv": "first",
        "data/b\x1b.csv": "first",
    }
    versions = pair.run(list_trash(session, ["model.py"]))[1]
    for chosen, text in ((versions[0], "third"), (versions[-1], "first")):
        pair.run(restore_from_trash(session, ["model.py"], chosen.version))
        assert files(pair.laptop)["model.py"] == text


@pytest.mark.parametrize(
    ("wanted", "version", "error", "words"),
    [
        ([], None, UsageError, "Say what to restore"),
        (["data", "modle.py"], None, NotFound, "Did you mean model.py"),
        (["../model.py"], None, NotFound, "has no"),
        (["model.py"], "nothing", NotFound, "no version 'nothing'"),
        (["data"], None, GpuextError, "behind a symbolic link"),
    ],
)
def test_a_restore_that_cannot_be_done_changes_nothing(pair, session, wanted, version, error, words):
    (pair.root / "outside").mkdir()
    (pair.laptop / "data").symlink_to(pair.root / "outside")
    with pytest.raises(error, match=words):
        pair.run(restore_from_trash(session, wanted, version))
    assert files(pair.laptop) == {"anchor": "anchor", "model.py": "third"} and not files(pair.root / "outside")
