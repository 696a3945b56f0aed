"""Have git compare the files that the box lacks, or cannot filter, as it does on the laptop."""

from __future__ import annotations

import contextlib
import fcntl
import os
import re
import stat
import subprocess
from collections.abc import Collection, Iterator

from . import verbs
from .facts import OWN_INDEX, Facts, stamp

_ADDED_OR_DELETED = ("diff", "--cached", "--raw", "--no-abbrev", "--no-renames", "--diff-filter=AD")


@contextlib.contextmanager
def prepared(
    git: list[str], verb: str, words: list[str], git_dir: str, facts: Facts
) -> Iterator[tuple[list[str], dict[str, str]]]:
    """The words and the environment for one command, which gets an index of its own."""
    if verb not in verbs.COMPARING or "GIT_INDEX_FILE" in os.environ:
        yield [verb, *words], dict(os.environ)
        return
    own = f"{git_dir}/{OWN_INDEX}"
    temporary = f"{git_dir}/index-{os.getpid()}"

    def run(index: str, *words: str, paths: Collection[str] = ()) -> str:
        environ = {**os.environ, "GIT_DIR": git_dir, "GIT_WORK_TREE": facts.top, "GIT_INDEX_FILE": index}
        output = b"".join(os.fsencode(path) + b"\0" for path in paths)
        return os.fsdecode(
            subprocess.run([git[0], *words], cwd=facts.top, env=environ, input=output, capture_output=True).stdout
        )

    def compare_again(paths: Collection[str]) -> None:
        if paths:
            run(temporary, "update-index", "--no-skip-worktree", "-z", "--stdin", paths=paths)

    with contextlib.ExitStack() as stack:
        with locked(git_dir):
            run(own, "update-index", "-q", "--unmerged", "--ignore-submodules", "--refresh")
            # Git replaces an index and never writes into it, so a link serves as a copy, also on a full disk.
            _link(own, temporary)
        stack.callback(os.unlink, temporary)
        compare_again([path for path, known in facts.filtered.items() if stamp(f"{facts.top}/{path}") != known])
        options = verbs.options_of(words)
        changed = facts.changed_at_home
        if verb in ("status", "diff") and _lacks_added_or_deleted(git_dir, run(own, *_ADDED_OR_DELETED)):
            words = ["--find-renames=100%", *words]  # for other renames, git would read the content
        if verb in ("status", "ls-files"):
            shown = stack.enter_context(_placeholders(git_dir, facts)) if changed else []
            compare_again(shown)
            changed = {path: mode for path, mode in changed.items() if path not in shown and verb == "status"}
        elif {"--cached", "--staged"}.intersection(options):
            changed = {}
        elif changed and verb in ("diff", "diff-files") and not _names_revision(git, options):
            # The change is about to be staged, so what is staged now becomes a tree to compare with.
            tree = run(temporary, "write-tree", "--missing-ok").strip() or "HEAD"  # a conflict has no tree
            verb = "diff" if verb == "diff" else "diff-index"
            words = [tree, *words]
        if changed:
            unknown = "f" * (len(facts.head) or 40)
            lines = [f"{mode} {unknown} 0\t{path}" for path, mode in changed.items()]
            run(temporary, "update-index", "-z", "--index-info", paths=lines)
            run(temporary, "update-index", "--skip-worktree", "-z", "--stdin", paths=changed)
        yield [verb, *words], {**os.environ, "GIT_INDEX_FILE": temporary}


@contextlib.contextmanager
def locked(git_dir: os.PathLike[str] | str, name: str = "index.lock") -> Iterator[None]:
    with open(f"{git_dir}/{name}", "rb") as file:
        with contextlib.suppress(OSError):  # some network filesystems have no locks
            fcntl.flock(file, fcntl.LOCK_EX)
        yield


def _link(source: str, target: str) -> None:
    with contextlib.suppress(FileNotFoundError):
        os.unlink(target)
    try:
        os.link(source, target)
    except OSError:
        subprocess.run(["cp", "-p", source, target], check=True)


def _lacks_added_or_deleted(git_dir: str, listing: str) -> bool:
    ids = [id for pair in re.findall(r"^:\d+ \d+ (\w+) (\w+)", listing, re.MULTILINE) for id in pair if id.strip("0")]
    return not all(os.path.exists(f"{git_dir}/objects/{id[:2]}/{id[2:]}") for id in ids)


def _names_revision(git: list[str], options: list[str]) -> bool:
    names = [word for word in options if not word.startswith("-")]
    return bool(subprocess.run([*git, "rev-parse", "--revs-only", *names], capture_output=True).stdout)


@contextlib.contextmanager
def _placeholders(git_dir: str, facts: Facts) -> Iterator[list[str]]:
    """A socket in the place of each, for one command. Git calls it modified, and it cannot be read or synced."""
    shown = []
    folders = []
    files: list[str] = []
    with locked(git_dir, "HEAD.lock"):
        try:
            for path, mode in facts.changed_at_home.items():
                with contextlib.suppress(OSError):
                    names = path.split("/")
                    for folder in (os.path.join(facts.top, *names[:count]) for count in range(1, len(names))):
                        if not os.path.lexists(folder):
                            os.mkdir(folder)
                            folders.append(folder)
                    if stat.S_ISREG(int(mode, 8)):
                        file = f"{facts.top}/{path}"
                        if not os.path.lexists(file):
                            os.mknod(file, stat.S_IFSOCK | stat.S_IMODE(int(mode, 8)))
                        files += [file] * stat.S_ISSOCK(os.lstat(file).st_mode)  # also one that a killed command left
                        shown.append(path)
            yield shown
        finally:
            for remove, paths in ((os.unlink, files), (os.rmdir, folders[::-1])):
                for path in paths:
                    with contextlib.suppress(OSError):
                        remove(path)
