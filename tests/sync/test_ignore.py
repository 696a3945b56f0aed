"""The ignore rules, beside git's own reading of the same lines."""

import random
import subprocess

import pytest

from jupyter_gpuext.sync import ignore
from jupyter_gpuext.sync.entry import ancestors
from jupyter_gpuext.sync.ignore import IgnoreFile, IgnoreRules, literal
from jupyter_gpuext.sync.stamps import unsettled_for_s
from tests.support.pair import write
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


def test_the_same_files_are_left_out_as_by_git(repository):
    chance = random.Random(0)

    def line():
        glob = "/".join(chance.choices(GLOBS, k=chance.choice([1, 1, 2, 3])))
        return chance.choice(["", "", "!", "/", "!/"]) + glob + chance.choice(["", "", "/", "  "])

    for _ in range(300):
        lines = [line() for _ in range(chance.randint(1, 4))]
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
