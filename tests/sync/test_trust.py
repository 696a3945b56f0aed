"""A box is a stranger's computer."""

import os

import pytest
import zstandard

from jupyter_gpuext.model.errors import ProtocolError
from jupyter_gpuext.protocol.entries import FILE, Change, Entry
from jupyter_gpuext.protocol.frames import Frame
from jupyter_gpuext.sync.disk.stamps import digest_of
from tests.support.pair import files, write


def test_the_box_cannot_change_the_settings_or_the_open_notebook(pair):
    write(pair.laptop / "open.ipynb", "mine")
    pair.flush()
    for name in ("open.ipynb", "gpuext.toml", ".gpuignore"):
        write(pair.box / name, "theirs")
    pair.flush()
    assert files(pair.laptop).keys() == {
        *("anchor", "open.ipynb", "open.conflict-BOX.ipynb", "gpuext.conflict-BOX.toml", ".gpuignore.conflict-BOX")
    }
    assert files(pair.laptop)["open.ipynb"] == files(pair.box)["open.ipynb"] == "mine"


@pytest.mark.parametrize(
    "path",
    [
        "../outside/x",
        "{outside}/x",
        "d/../../outside/x",
        "out/x",
        ".git/hooks/x",
        ".GIT/hooks/x",
        ".env",
        "a\0b",
        "",
        "/x",
        "\ud800",
        "env/lib/x",
    ],
)
def test_a_path_from_the_box_cannot_leave_the_folder(pair, path):
    outside = pair.root / "outside"
    outside.mkdir()
    (pair.laptop / "out").symlink_to(outside)
    (pair.laptop / ".git/hooks").mkdir(parents=True)
    write(pair.laptop / "env/pyvenv.cfg", "")
    (pair.laptop / "env/lib").mkdir()
    (pair.laptop / ".GIT").symlink_to(".git")
    pair.flush()
    path, content = path.format(outside=outside), (digest_of(b"anchor"), 6)

    def lie(method, reply):
        if method == "sync.look":
            reply.head["changes"][path] = [FILE, *content, False]
        return Frame({"sizes": [6]}, b"anchor") if method == "sync.read" else reply

    pair.tamper = lie
    pair.flush()
    assert path in pair.engine.skipped or path in pair.engine.left_behind
    assert path in pair.local.tree.apply([Change(path, None, Entry(FILE, *content))], [b"anchor"])
    assert files(outside) == {} and files(pair.laptop) == {"anchor": "anchor", "env/pyvenv.cfg": ""}


@pytest.mark.parametrize("target", ["/etc", "../outside", "d/../../x", "d/..", "..d/../.."])
def test_a_link_from_the_box_may_not_point_outside(pair, target):
    pair.flush()
    (pair.box / "link").symlink_to(target)
    pair.flush()
    assert not os.path.lexists(pair.laptop / "link") and "link" in pair.engine.skipped and not pair.engine.left_behind


@pytest.mark.parametrize(
    ("method", "head", "body"),
    [
        ("sync.look", {"changes": []}, b""),
        ("sync.look", {"changes": {"x": ["file", "", -1, False]}}, b""),
        ("sync.look", {"changes": {"x": ["device", "", 0, False]}}, b""),
        ("sync.read", {"sizes": ["3"]}, b"new"),
        ("sync.read", {"sizes": [3], "zstd": True}, b"not zstd"),
        ("sync.read", {"sizes": [1 << 40], "zstd": True}, zstandard.compress(bytes(1000))),
        ("sync.recipe", {}, b"\xff" * 20),
    ],
    ids=range(7),
)
def test_nonsense_from_the_box_is_an_error_and_changes_nothing(pair, method, head, body):
    old = "old" * (300_000 if method == "sync.recipe" else 1)
    write(pair.laptop / "file", old)
    pair.flush()
    write(pair.box / "file", old.upper())
    pair.tamper = lambda name, reply: Frame(reply.head | head, body) if name == method else reply
    with pytest.raises(ProtocolError):
        pair.flush()
    assert files(pair.laptop) == {"anchor": "anchor", "file": old}
    pair.tamper = lambda name, reply: reply
    pair.flush()
    assert files(pair.laptop)["file"] == old.upper()


def test_content_that_is_not_what_was_announced_is_refused(pair):
    pair.flush()
    write(pair.box / "anchor", "honest")
    pair.tamper = lambda method, reply: Frame({"sizes": [6]}, b"forged") if method == "sync.read" else reply
    pair.flush()
    assert files(pair.laptop) == {"anchor": "anchor"} and "anchor" in pair.engine.left_behind


@pytest.mark.parametrize("target", [".", "out"])
def test_clearing_bytecode_does_not_follow_a_link_from_the_box(pair, target):
    (pair.laptop / "out").symlink_to(pair.root)
    victims = [pair.laptop / target / name for name in (".env", "gpuext.toml", "gpuext.old.pyc")]
    for victim in victims:
        write(victim, "mine")
    pair.flush()
    (pair.box / "__pycache__").symlink_to(target)
    pair.flush()
    for name in (".py", "gpuext.py"):
        write(pair.box / name, "")
    pair.flush()
    assert (pair.laptop / "gpuext.py").exists() and all(victim.exists() for victim in victims)
