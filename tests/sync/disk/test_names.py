"""Names that macOS or Windows cannot hold side by side, or at all. The laptop's disk here only says that it is such."""

import unicodedata

import pytest

from jupyter_gpuext.sync import tree
from jupyter_gpuext.sync.disk.naming import Naming, naming_of, stand_in
from jupyter_gpuext.system import windows_forbids
from tests.support.pair import contents, files, write

WINDOWS = Naming(folds_case=True, folds_unicode=True, forbids=windows_forbids)


@pytest.fixture
def folding(pair, monkeypatch):
    monkeypatch.setattr(tree, "naming_of", lambda root: WINDOWS if root == str(pair.laptop) else naming_of(root))
    pair.engine._rounds.here.naming = WINDOWS

    def check(method):
        paths = contents(pair.laptop)
        assert len(set(map(WINDOWS.fold, paths))) == len(paths)
        assert not any(windows_forbids(name) for path in paths for name in path.split("/"))

    pair.before_call = check
    pair.flush()
    yield pair
    check("at the end")


@pytest.mark.parametrize(
    "names",
    [
        ("A.txt", "a.txt"),
        tuple(unicodedata.normalize(form, "café.csv") for form in ("NFC", "NFD")),
        ("Data/x", "data/x", "data/X", "data/y"),
        ("12:30.log", "12?30.log", "aux.txt", "dot.", "back\\..\\slash", "run:1/a:b"),
    ],
    ids=["case", "unicode", "folders", "forbidden"],
)
def test_every_content_comes_home_and_the_box_keeps_its_names(folding, names):
    for version in ("first", "second"):
        wanted = {name: f"{version} {n}" for n, name in enumerate(names)}
        for name, text in wanted.items():
            write(folding.box / name, text)
        folding.flush()
        assert wanted.items() <= files(folding.box).items()
        assert sorted(files(folding.laptop).values()) == sorted(["anchor", *wanted.values()])
        assert not folding.engine.left_behind and any("comes home as" in why for why in folding.engine.skipped.values())
        folding.restart_hub()
        folding.engine._rounds.here.naming = WINDOWS


def test_a_rename_that_changes_only_the_case(folding):
    write(folding.laptop / "dir/readme", "text")
    folding.flush()
    for side, old, new in ((folding.box, "dir", "Dir"), (folding.laptop, "Dir/readme", "Dir/README")):
        (side / old).rename(side / new)
        folding.flush()
        assert folding.is_level() and (folding.laptop / new).exists() and not folding.engine.skipped


def test_a_stand_in_is_a_name_that_windows_takes():
    names = ["con", "nul.txt", "a" * 255, "...", "x~1", ".GIT", "a.\n", "\udce9"]
    assert not any(windows_forbids(stand_in(name, "b")) or len(stand_in(name, "b").encode()) > 255 for name in names)
    assert len(stand_in("é" * 127, "b").encode()) <= 255


def test_this_disk_folds_nothing(tmp_path):
    assert not naming_of(str(tmp_path)).folds and not list(tmp_path.iterdir())
