"""The ignore rules, beside git's own reading of the same lines."""

import random
import subprocess

import pytest

from jupyter_gpuext.model.errors import UsageError
from jupyter_gpuext.protocol.entries import ancestors
from jupyter_gpuext.sync.disk import ignore
from jupyter_gpuext.sync.disk.ignore import IgnoreFile, IgnoreRules, literal
from jupyter_gpuext.sync.disk.stamps import unsettled_for_s
from jupyter_gpuext.sync.scan.folder_size import measure_folder
from tests.support.pair import files, write
from tests.support.waiting import until

NAMES = ["a", "ab", "b.log", "c d", "[x]", "#e", "!f"]
GLOBS = ["a", "a*", "*.log", "?b", "*", "**", "[a-b]*", "[!a]", "[^b]b", "c d", "c\\ d", "\\[x\\]", "\\#e", "\\!f"]
PATHS = [f"{top}/{middle}/{name}" for top in NAMES[:3] for middle in NAMES[:4] for name in NAMES]


@pytest.fixture(scope="module")
def repository(tmp_path_factory):
    root = tmp_path_factory.mktemp("repository")
    subprocess.run(["git", "init", "-q", root], check=True)
    for path in PATHS:
        write(root / path, "")
    return root


def a_line(chance):
    glob = "/".join(chance.choices(GLOBS, k=chance.choice([1, 1, 2, 3])))
    return chance.choice(["", "", "!", "/", "!/"]) + glob + chance.choice(["", "", "/", "  "])


def test_the_same_files_are_left_out_as_by_git(repository):
    chance = random.Random(0)
    for _ in range(300):
        lines = [a_line(chance) for _ in range(chance.randint(1, 4))]
        write(repository / ".git/info/exclude", "\n".join(lines))
        listing = ["git", "ls-files", "-z", "--others", "--exclude-from=.git/info/exclude"]
        by_git = subprocess.run(listing, cwd=repository, check=True, capture_output=True, text=True).stdout
        rules = IgnoreRules(lines)
        kept = [
            p for p in PATHS if not rules.ignores(p, False) and not any(rules.ignores(a, True) for a in ancestors(p))
        ]
        assert set(kept) == set(by_git.split("\0")[:-1]), lines


def test_a_line_that_starts_with_a_dot_and_a_slash_means_the_top_of_the_folder():
    rules = IgnoreRules(["./data/", "./*.bin", "!./keep.bin", "./"])
    paths = ["data/x.csv", "src/data/x.csv", "big.bin", "keep.bin", "src/big.bin"]
    assert [path for path in paths if rules.refusal(path, False)] == ["data/x.csv", "big.bin"]


def test_bringing_a_folder_back_leaves_the_secrets_in_it_ignored():
    rules = IgnoreRules(["/*", "!/data/", "!.gpuext-*"])
    paths = ["data/x.csv", "data/.env", "data/.git/config", "other", ".gpuext-box"]
    assert [path for path in paths if not rules.refusal(path, False)] == ["data/x.csv"]


@pytest.mark.parametrize("name", [*NAMES, "star*", "trailing "])
def test_a_literal_matches_only_its_own_path(name):
    rules = IgnoreRules([literal(name)])
    assert [path for path in (name, f"d/{name}", "x", "stars") if rules.ignores(path, False)] == [name]


def test_the_file_is_read_only_when_it_has_changed(tmp_path, monkeypatch):
    rules_file, reads = IgnoreFile(tmp_path), []
    monkeypatch.setattr(ignore, "read_text", lambda path, read=ignore.read_text: reads.append(path) or read(path))
    for name in ("one", "two"):
        write(tmp_path / ".gpuignore", name)
        until(lambda: not unsettled_for_s((tmp_path / ".gpuignore").stat()))
        assert all(rules_file.rules().ignores(name, False) for _ in range(3))
    assert len(reads) == 2


def test_files_in_subfolders_leave_out_the_same_as_in_git(repository):
    chance = random.Random(1)
    write(repository / ".git/info/exclude", "")
    for _ in range(150):
        folders = ["", *chance.sample(["a", "ab", "b.log", "a/a", "a/c d", "ab/b.log"], 2)]
        for folder in folders:
            write(repository / folder / ".gpuignore", "\n".join(a_line(chance) for _ in range(chance.randint(1, 3))))
        listing = ["git", "ls-files", "-z", "--others", "--exclude-per-directory=.gpuignore"]
        by_git = subprocess.run(listing, cwd=repository, check=True, capture_output=True, text=True).stdout
        ignore_file = IgnoreFile(repository)
        measure_folder(repository, ignore_file)
        kept = {path for path in PATHS if not ignore_file.rules().refusal(path, False)}
        assert kept == set(by_git.split("\0")) & set(PATHS), {
            f: (repository / f / ".gpuignore").read_text() for f in folders
        }
        for folder in folders:
            (repository / folder / ".gpuignore").unlink()


def test_a_subfolders_file_holds_before_anything_in_it_leaves(pair):
    for name in ("a*/private", "a*/deep/private", "a*/deep/inner/secret", "a*/deep/public", "ab/private", "own/x"):
        write(pair.laptop / name, "")
    write(pair.laptop / "a*/.gpuignore", "private")
    write(pair.laptop / "a*/deep/inner/.gpuignore", "/secret")
    write(pair.laptop / "own/.gpuignore", "*")
    pair.flush()
    sent = {"anchor", "a*/.gpuignore", "a*/deep/inner/.gpuignore", "a*/deep/public", "ab/private"}
    assert files(pair.box).keys() == sent

    write(pair.laptop / "ab/.gpuignore", "*")
    write(pair.laptop / "ab/later", "")
    pair.before_cell()
    write(pair.box / "a*/deep/private", "theirs")
    pair.after_cell()
    assert files(pair.box).keys() == sent | {"a*/deep/private"} and files(pair.laptop)["a*/deep/private"] == ""

    (pair.laptop / "own/.gpuignore").unlink()
    pair.before_cell()
    assert (pair.box / "own/x").exists()


def test_the_box_cannot_write_a_subfolders_file(pair):
    write(pair.laptop / "d/.env", "secret")
    pair.flush()
    write(pair.box / "d/.gpuignore", "!.env")
    pair.flush()
    assert files(pair.box).keys() == {"anchor", "d/.gpuignore.conflict-BOX"}


def test_a_bad_line_in_a_subfolders_file_is_named(pair):
    write(pair.laptop / "d/.gpuignore", "# fine\nbad\\")
    with pytest.raises(UsageError, match=r"Line 2 of d/\.gpuignore"):
        pair.flush()
    assert not files(pair.box)


@pytest.mark.parametrize("folder", [".", "d"])
def test_one_that_is_a_link_gives_the_box_no_say_and_may_lead_nowhere(pair, folder):
    here, there = pair.laptop / folder, pair.box / folder
    write(here / ".gitignore", "*.tmp")
    write(here / ".env", "secret")
    (here / ".gpuignore").symlink_to(".gitignore")
    pair.flush()
    write(there / ".gitignore", "!.env")
    pair.flush()
    assert (here / ".gitignore").read_text() == "*.tmp" and not (there / ".env").exists()
    (here / ".gitignore").unlink()
    write(here / "a.tmp", "")
    pair.flush()
    assert (there / "a.tmp").exists()
