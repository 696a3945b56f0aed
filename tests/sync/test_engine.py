"""What the two sides end up with."""

import contextlib
import os
import shutil
import socket
import subprocess
import time

import psutil
import pytest

from jupyter_gpuext.link.peer import LinkLost
from jupyter_gpuext.model.errors import Damaged, GpuextError, Refused, UsageError
from jupyter_gpuext.sync import agreed, reasons
from jupyter_gpuext.sync.disk.ignore import IgnoreFile
from jupyter_gpuext.sync.scan import index
from jupyter_gpuext.sync.scan.folder_size import measure_folder
from tests.support.pair import Pair, contents, files, write


def test_names_links_modes_and_empty_things(pair):
    names = ["sp ace", "new\nline", "-dash", "é☃", os.fsdecode(b"latin\xe9"), "deep/er/file"]
    for name in names:
        write(pair.laptop / name, ascii(name))
    write(pair.laptop / "empty", "")
    (pair.laptop / "anchor").chmod(0o700)
    (pair.laptop / "nothing").mkdir()
    (pair.laptop / "link").symlink_to("deep/er")
    (pair.laptop / "data").symlink_to("../elsewhere")
    os.mkfifo(pair.laptop / "fifo")
    pair.flush()
    assert files(pair.box) == files(pair.laptop) and len(files(pair.box)) == 8
    assert os.access(pair.box / "anchor", os.X_OK) and (pair.box / "nothing").is_dir()
    assert os.readlink(pair.box / "link") == "deep/er" and sorted(pair.engine.skipped) == ["data", "fifo"]

    pair.restart_hub()
    (pair.box / names[4]).unlink()
    write(pair.box / "anchor", "edited")
    pair.flush()
    assert not (pair.laptop / names[4]).exists()
    assert (pair.laptop / "anchor").stat().st_mode & 0o777 == 0o700


def test_what_is_ignored(pair):
    stay = [".git/config", ".env", "sub/.env", "id_rsa", "myenv/pyvenv.cfg", "logs/a.log", "big/x"]
    go = ["data/x.csv", ".gitignore", "logs/keep.log", "env/module.py", "server.key"]
    for name in stay + go:
        write(pair.laptop / name, "data/")
    (pair.laptop / ".gpuignore").write_bytes(b"\xef\xbb\xbf*.log\r\n!keep.log\r\n/big\r\n!server.key\r\n")
    pair.flush()
    assert files(pair.box).keys() == {*go, "anchor", ".gpuignore"}

    write(pair.laptop / ".gpuignore", "data/\n*.log\n/big\n")
    pair.flush()
    assert (pair.box / "data/x.csv").exists() and (pair.laptop / "data/x.csv").exists()
    write(pair.laptop / ".gpuignore", "ok\nbad\\")
    with pytest.raises(UsageError, match="Line 2"):
        pair.flush()


@pytest.mark.parametrize("same_box", [True, False])
def test_an_emptied_box_is_filled_again(pair, same_box):
    write(pair.laptop / "d/a", "mine")
    pair.flush()
    shutil.rmtree(pair.box)
    if not same_box:
        write(pair.box / "stray", "theirs")
        pair.box_id = "b2"
        pair.restart_hub()
    pair.flush()
    assert files(pair.box) == files(pair.laptop) and files(pair.laptop)["d/a"] == "mine"


def test_a_missing_folder_on_the_laptop_deletes_nothing(pair):
    pair.flush()
    pair.laptop.rename(pair.root / "moved")
    with pytest.raises(GpuextError, match="Cannot read the folder"):
        pair.flush()
    assert files(pair.box) == {"anchor": "anchor"}


def test_a_save_in_the_middle_of_a_download_survives(pair):
    pair.flush()
    write(pair.box / "anchor", "theirs")

    def save(method):
        if method == "sync.read":
            write(pair.laptop / "anchor", "mine")
            pair.before_call = lambda method: None

    pair.before_call = save
    pair.flush()
    assert files(pair.laptop) == files(pair.box) == {"anchor": "mine", "anchor.conflict-BOX": "theirs"}


def test_a_folder_deleted_on_the_laptop_goes_despite_its_bytecode(pair):
    write(pair.laptop / "package/m.py", "")
    pair.flush()
    write(pair.box / "package/__pycache__/m.pyc", "")
    shutil.rmtree(pair.laptop / "package")
    pair.flush()
    assert os.listdir(pair.laptop) == os.listdir(pair.box) == ["anchor"]


def test_too_many_files_are_refused(pair, monkeypatch):
    monkeypatch.setattr(index, "MAX_PATHS", 3)
    for n in range(3):
        write(pair.laptop / str(n), "")
    with pytest.raises(Refused, match=r"\.gpuignore"):
        pair.flush()
    write(pair.laptop / "data/more", "")
    with pytest.raises(Refused, match=r"more than 3 files.* in \.gpuignore"):
        measure_folder(pair.laptop, IgnoreFile(pair.laptop))
    write(pair.laptop / ".gpuignore", "/[0-9]\ndata")
    pair.flush()
    assert files(pair.box).keys() == {"anchor", ".gpuignore"}


@pytest.mark.parametrize("side", ["laptop", "box"])
def test_things_change_their_kind(pair, side):
    path = getattr(pair, side) / "thing"
    pair.flush()
    for undo, make in (
        (lambda: None, lambda: write(path, "file")),
        (path.unlink, lambda: write(path / "deep/inner", "folder")),
        (lambda: shutil.rmtree(path), lambda: path.symlink_to("anchor")),
        (path.unlink, lambda: write(path / "inner", "folder again")),
        (lambda: shutil.rmtree(path), lambda: write(path, "file again")),
    ):
        undo()
        make()
        wanted = contents(path.parent)
        pair.flush()
        assert contents(pair.laptop) == contents(pair.box) == wanted and not pair.engine.skipped


def test_the_run_bit_alone_moves_no_content(pair):
    pair.flush()
    pair.forget_traffic()
    (pair.laptop / "anchor").chmod(0o755)
    pair.flush()
    assert os.access(pair.box / "anchor", os.X_OK)
    (pair.box / "anchor").chmod(0o644)
    pair.flush()
    assert not os.access(pair.laptop / "anchor", os.X_OK) and not pair.bytes.total()


def test_a_laptop_without_a_run_bit_leaves_the_boxs_alone(pair, monkeypatch):
    monkeypatch.setattr("jupyter_gpuext.sync.rounds.side.POSIX", False)
    pair.flush()
    (pair.box / "anchor").chmod(0o755)
    write(pair.laptop / "anchor", "edited")
    pair.flush()
    assert files(pair.box) == {"anchor": "edited"} and os.access(pair.box / "anchor", os.X_OK)


def test_a_box_file_in_place_of_a_folder_with_ignored_files_is_not_lost(pair):
    write(pair.laptop / "out/.env", "secret")
    pair.flush()
    (pair.box / "out").rmdir()
    write(pair.box / "out", "result")
    pair.flush()
    assert files(pair.laptop) == {"anchor": "anchor", "out/.env": "secret", "out.conflict-BOX": "result"}


def test_sockets_and_environments_made_on_the_box_stay_there(pair, monkeypatch):
    pair.flush()
    write(pair.box / "tools/lib/early.py", "")
    pair.run(pair.remote.has_news())
    write(pair.box / "tools/pyvenv.cfg", "")
    monkeypatch.chdir(pair.box)
    with socket.socket(socket.AF_UNIX) as server:
        server.bind("server.sock")
    pair.flush()
    assert pair.engine.skipped == {"tools": reasons.ENVIRONMENT, "server.sock": reasons.SPECIAL}
    assert os.listdir(pair.laptop) == ["anchor"] and not pair.engine.left_behind


@pytest.mark.parametrize("size", [10, 40_000_000])
def test_an_unreadable_file_is_named_and_is_not_a_deletion(pair, monkeypatch, size):
    write(pair.laptop / "private", "readable")
    pair.flush()
    real_open = os.open

    def refuse(path, *arguments, **options):  # the tests may run as root, whom no mode stops
        if str(path) == str(pair.box / "private"):
            raise PermissionError(13, "Permission denied")
        return real_open(path, *arguments, **options)

    write(pair.box / "private", "x" * size)
    with monkeypatch.context() as patch:
        patch.setattr(os, "open", refuse)
        pair.flush()
    assert pair.engine.left_behind == {"private": "Permission denied"} and files(pair.laptop)["private"] == "readable"
    (pair.box / "private").chmod(0o600)
    pair.flush()
    assert pair.is_level() and not pair.engine.left_behind


@pytest.mark.parametrize("editor", ["rename over", "backup first"])
def test_a_save_by_rename(pair, editor):
    pair.flush()
    file, other = pair.laptop / "anchor", pair.laptop / "anchor~"
    if editor == "rename over":
        write(other, "saved")
        pair.flush()
        other.replace(file)
    else:
        file.rename(other)
        pair.flush()
        write(file, "saved")
        other.unlink()
    pair.before_cell()
    assert files(pair.box) == {"anchor": "saved"} and not pair.conflicts


def test_a_git_checkout_of_thousands_of_files(pair):
    def git(*words):
        identity = ["-c", "user.name=n", "-c", "user.email=n@example.org", "-c", "gc.auto=0"]
        subprocess.run(["git", *identity, *words], cwd=pair.laptop, check=True, capture_output=True)

    git("init", "-b", "start")
    for branch, numbers in (("old", range(2000)), ("new", range(1000, 3000))):
        git("checkout", "-b", branch)
        shutil.rmtree(pair.laptop / "src", ignore_errors=True)
        for n in numbers:
            write(pair.laptop / f"src/{n // 100}/{n}.py", f"{branch * (n % 2)} {n}")
        git("add", "-A")
        git("commit", "-m", branch)
    pair.flush()
    pair.start_background()
    with subprocess.Popen(["git", "checkout", "-q", "old"], cwd=pair.laptop) as checkout:
        pair.until(lambda: checkout.poll() is not None)
    pair.before_cell()
    assert contents(pair.box / "src") == contents(pair.laptop / "src") and len(files(pair.box)) == 2001
    assert not pair.conflicts and not pair.trashed()


def test_an_answer_that_is_lost_causes_no_conflict_with_the_next_save(pair):
    pair.flush()

    def lose(method, reply):
        if method == "sync.apply":
            raise LinkLost
        return reply

    write(pair.laptop / "anchor", "second")
    pair.tamper = lose
    with pytest.raises(LinkLost):
        pair.before_cell()
    assert files(pair.box) == {"anchor": "second"}
    write(pair.laptop / "anchor", "third")
    pair.tamper = lambda method, reply: reply
    pair.flush()
    assert files(pair.laptop) == files(pair.box) == {"anchor": "third"}


def test_a_save_does_not_turn_an_emptied_box_into_a_deletion(pair):
    pair.flush()
    (pair.box / "anchor").unlink()
    write(pair.laptop / "new", "new")
    pair.before_cell()
    pair.flush()
    assert files(pair.laptop) == files(pair.box) == {"anchor": "anchor", "new": "new"}


def test_two_sessions_share_one_folder(pair, tmp_path):
    with contextlib.closing(Pair(tmp_path / "other", pair.laptop, "other")) as other:
        for one in (pair, other):
            one.flush()
        for one in (pair, other):
            write(one.box / f"from {one.name}", one.name)
            write(one.box / "anchor", one.name)
        for one in (pair, other, pair):
            one.flush()
        assert pair.is_level() and other.is_level()
    wanted = {"anchor": "session", "anchor.conflict-BOX": "other", "from session": "session", "from other": "other"}
    assert files(pair.laptop) == wanted


def test_a_damaged_state_file_is_named_and_nothing_is_touched(pair):
    pair.flush()
    pair.restart_hub()
    write(pair.root / "agreed", "not a database" * 100)
    (pair.box / "anchor").unlink()
    with pytest.raises(Damaged, match="Move it aside"):
        pair.flush()
    (pair.root / "agreed").unlink()
    pair.flush()
    assert files(pair.laptop) == files(pair.box) == {"anchor": "anchor"}


@pytest.mark.parametrize("emptied", ["laptop", "box"])
@pytest.mark.parametrize("size", [600_000, 40_000_000], ids=["read at once", "read later"])
def test_a_side_that_is_half_filled_again_has_not_deleted_the_rest(pair, emptied, size):
    def drop(method):
        if method in ("sync.write", "sync.read") and (getattr(pair, emptied) / "anchor").exists():
            raise LinkLost

    write(pair.laptop / "weights", bytes(size))
    pair.flush()
    for name in ("anchor", "weights"):
        (getattr(pair, emptied) / name).unlink()
    pair.restart_hub()
    pair.restart_box()
    pair.before_call = drop
    with contextlib.suppress(LinkLost):
        pair.flush()
    pair.before_call = lambda method: None
    pair.restart_hub()
    pair.flush()
    assert pair.is_level() and contents(pair.laptop).keys() == {"anchor", "weights"}


@pytest.mark.parametrize("since", ["a power cut", "a killed hub", "a release and a reboot"])
def test_files_that_came_home_just_before_a_power_cut(pair, monkeypatch, since):
    monkeypatch.setattr(agreed, "WRITEBACK_S", 10_000)
    pair.flush()
    made = {"emptied": "result", "d/missing": "result", "cut short": "result", "whole": "result"}
    for name, text in made.items():
        write(pair.box / name.replace("emptied", "unfinished"), text)
    pair.flush()
    (pair.box / "unfinished").rename(pair.box / "emptied")
    pair.flush()
    if since == "a release and a reboot":
        pair.run(pair.engine.make_durable())
    pair.restart_hub()
    monkeypatch.setattr(psutil, "boot_time", lambda: 1 if since == "a killed hub" else time.time() + 1000)
    write(pair.laptop / "emptied", "")
    write(pair.laptop / "cut short", "res")
    shutil.rmtree(pair.laptop / "d")
    wanted = files(pair.laptop)
    if since == "a power cut":
        wanted |= made | {"cut short": "res", "cut short.conflict-BOX": "result"}
    pair.flush()
    assert files(pair.laptop) == files(pair.box) == wanted

    write(pair.laptop / "whole", "")
    pair.flush()
    assert files(pair.box) == wanted | {"whole": ""}


def test_a_file_that_is_ignored_in_the_middle_of_a_round_stays_home(pair):
    def ignore_and_save(method):
        write(pair.laptop / ".gpuignore", "private")
        write(pair.laptop / "private", "private")
        pair.before_call = lambda method: None

    pair.flush()
    for side in (pair.laptop, pair.box):  # a conflict takes several looks
        write(side / "anchor", side.name)
    pair.before_call = ignore_and_save
    pair.before_cell()
    assert files(pair.box).keys() == {".gpuignore", "anchor", "anchor.conflict-BOX"}


@pytest.mark.parametrize("name", ["answers.key", "d/.env", "n" * 250], ids=["key", "env", "long"])
def test_a_conflict_whose_usual_copy_would_be_ignored_or_too_long(pair, name):
    write(pair.laptop / ".gpuignore", "!answers.key\n!.env")
    pair.flush()
    for side in (pair.laptop, pair.box):
        write(side / name, side.name)
    pair.flush()
    (copy,) = pair.engine.conflicts
    assert pair.is_level() and (files(pair.box)[name], files(pair.box)[copy]) == ("laptop", "box")
