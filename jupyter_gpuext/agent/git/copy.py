"""The box's copy of one repository, built from the laptop's records and from the synced files."""

from __future__ import annotations

import contextlib
import json
import os
import shutil
import stat
import zlib
from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping
from pathlib import Path

from ...sync.disk.ignore import OWN_PREFIX
from ...sync.git import records as r
from ...sync.git.pointer import target_of
from ...sync.git.program import Git, bytes_of, c_quoted, joined, text_of
from ...system import write_atomically
from .facts import FACTS_FILE, OWN_INDEX, Facts, stamp
from .history import replacements
from .indexes import locked

#: A cell waits while this much of the tracked files is stored. The largest are stored beside it.
AT_ONCE_BYTES = 64_000_000
#: While they exist, a git that is run past our command cannot commit, stash or check out either.
_LOCKS = ("index.lock", "HEAD.lock")
_USERS_FILES = {"excludesFile": "users-exclude", "attributesFile": "users-attributes"}

Kinds = defaultdict[str, dict[str, bytes]]


class Copy:
    """One repository's read-only copy on the box."""

    def __init__(self, git_dir: Path, top: Path, program: str) -> None:
        self.git_dir = git_dir
        self.top = top
        self._environ = {"GIT_DIR": str(git_dir), "GIT_WORK_TREE": str(top)}
        self._program = program
        self._kinds: Kinds = defaultdict(dict)
        #: For each large file that was read, its stamp and the blobs that it might have given.
        self._tried: dict[str, object] = {}
        self._filtered: dict[str, list[int]] = {}
        #: The files that are yet to be stored, and the blobs that they should give.
        self.put_off: dict[str, list[str]] = {}

    def install(self, kinds: Kinds, about: r.About) -> set[str]:
        """Returns the blobs that it lacks."""
        before = self._kinds
        self._kinds = kinds
        if not before:
            self._begin()
        self.top.mkdir(parents=True, exist_ok=True)
        present = self._loose_objects()
        self.add_objects({id: data for id, data in kinds[r.OBJECT].items() if not present.get(id)})
        self._write_files(before[r.FILE])
        for path in before[r.RULES].keys() - kinds[r.RULES].keys():
            (self.top / path).unlink(missing_ok=True)
        self.write_rules()
        if any(before[kind] != kinds[kind] for kind in (r.ANCESTOR, r.TAG)):
            self._write_history(about.algorithm)
        # Git lists a ref only if its object exists, although it then reads the replacement.
        tips = {text_of(id).strip() for name, id in kinds[r.FILE].items() if name.startswith("refs/")}
        tips.update(text_of(record).split()[1] for record in kinds[r.TAG].values())
        for id in tips - present.keys() - kinds[r.OBJECT].keys():
            _write(self._object_file(id), b"")
        blobs = {path: text_of(ids or kinds[r.ENTRY][path].split()[1]).split() for path, ids in kinds[r.BLOBS].items()}
        wanted = {id for ids in blobs.values() for id in ids}
        self._store({path: ids for path, ids in blobs.items() if not present.keys() >= set(ids)})
        with locked(self.git_dir):
            self._write_index(before)
        present = self._loose_objects()
        for id in present.keys() - wanted - tips - kinds[r.OBJECT].keys():
            self._object_file(id).unlink(missing_ok=True)
        self._write_facts(before, about)
        return wanted - present.keys() - {ids[0] for ids in self.put_off.values()}

    def _begin(self) -> None:
        """What an earlier agent stored is kept: the files may have changed since."""
        (self.git_dir / "objects" / "pack").mkdir(parents=True, exist_ok=True)
        if not (self.git_dir / "index").exists():
            _write(self.git_dir / "index", b"unfinished")  # without any, git would take each file for untracked
        for entry in self.git_dir.iterdir():
            if entry.name in ("refs", "logs"):
                shutil.rmtree(entry)
            elif entry.is_file() and entry.name not in ("index", "config", "HEAD", *_LOCKS):
                entry.unlink()

    def remove_rules(self) -> None:
        for path in self._kinds[r.RULES]:
            (self.top / path).unlink(missing_ok=True)

    def add_objects(self, objects: Mapping[str, bytes]) -> None:
        for id, data in objects.items():
            _write(self._object_file(id), zlib.compress(data, 1))

    def store_put_off(self) -> None:
        """They are left out where they would take over half of the free disk."""
        paths = self.put_off
        self.put_off = {}
        room = shutil.disk_usage(self.git_dir).free // 2
        self._tried |= {path: self._attempt(path) for path in paths}
        self._hash([path for path in paths if (room := room - stamp(self.top / path)[0]) > 0])

    def _attempt(self, path: str) -> object:
        return stamp(self.top / path), self._kinds[r.ENTRY].get(path), self._kinds[r.BLOBS].get(path)

    def _git(self, index: str = OWN_INDEX) -> Git:
        git = Git(self.top, {**self._environ, "GIT_INDEX_FILE": str(self.git_dir / index)}, self._program)
        for setting in ("core.looseCompression=0", "core.bigFileThreshold=1000g", "core.safecrlf=false"):
            git.override(setting)
        return git

    def _object_file(self, id: str) -> Path:
        return self.git_dir / "objects" / id[:2] / id[2:]

    def _loose_objects(self) -> dict[str, bool]:
        """Whether each has content."""
        folders = (entry for entry in os.scandir(self.git_dir / "objects") if len(entry.name) == 2)
        files = ((folder.name + file.name, file) for folder in folders for file in os.scandir(folder))
        return {id: id not in self._kinds[r.OBJECT] or file.stat().st_size > 0 for id, file in files if "_" not in id}

    def _write_files(self, before: Mapping[str, bytes]) -> None:
        files = self._kinds[r.FILE]
        own = {key: self.git_dir / "info" / name for key, name in _USERS_FILES.items()}
        config = "[core]\nsplitIndex = false\nsparseCheckout = false\n"
        config += "".join(f"{key} = {c_quoted(str(file))}\n" for key, file in own.items())
        additions = {"config": bytes_of(config), "info/users-exclude": f"{OWN_PREFIX}*\n".encode()}
        for name in before.keys() - files.keys():
            (self.git_dir / name).unlink(missing_ok=True)
            with contextlib.suppress(OSError):
                os.removedirs((self.git_dir / name).parent)  # `a/b` may be in the way of `a`
        (self.git_dir / "refs").mkdir(exist_ok=True)
        for name, data in files.items():
            if data != before.get(name):
                _write(self.git_dir / name, data + additions.get(name, b""))
        for name in _LOCKS:
            (self.git_dir / name).touch()

    def write_rules(self) -> None:
        for path, data in self._kinds[r.RULES].items():
            if not (self.top / path).is_file() or (self.top / path).read_bytes() != data:
                _write(self.top / path, data)

    def _write_history(self, algorithm: str) -> None:
        pack, ids = replacements(self._kinds[r.ANCESTOR], self._kinds[r.TAG], algorithm)
        name = text_of(self._git().run("index-pack", "--stdin", feed=pack)).split()[1]
        lines = (f"{ids[id]} refs/replace/{id}" for id in sorted(ids))
        _write(self.git_dir / "packed-refs", b"# pack-refs with: peeled fully-peeled sorted \n" + joined(lines))
        for file in (self.git_dir / "objects" / "pack").iterdir():
            if name not in file.name:
                file.unlink()

    def _store(self, blobs: Mapping[str, list[str]]) -> None:
        """The synced files are the content, for all but those that have changed or need a filter."""
        sizes = {}
        for path in blobs:
            with contextlib.suppress(OSError):
                info = os.lstat(self.top / path)
                is_filtered = self._kinds[r.MARK].get(path, b"").startswith(r.FILTERED)
                if stat.S_ISREG(info.st_mode) and not is_filtered and self._tried.get(path) != self._attempt(path):
                    sizes[path] = info.st_size
        room = AT_ONCE_BYTES
        now = [path for path in sorted(sizes, key=sizes.__getitem__) if (room := room - sizes[path]) >= 0]
        self.put_off = {path: blobs[path] for path in sizes.keys() - now}
        self._hash(now)

    def _hash(self, paths: Collection[str]) -> None:
        """Git stops at a file that has gone meanwhile, so the rest are tried again."""
        for may_fail in (True, False):
            feed = joined(c_quoted(path) for path in paths if os.access(self.top / path, os.R_OK))
            if not feed or self._git().run("hash-object", "-w", "--stdin-paths", feed=feed, may_fail=may_fail):
                break

    def _write_index(self, before: Kinds) -> None:
        """Only what has changed is entered, so that git need not read the other files again."""
        git = self._git()
        entries = self._kinds[r.ENTRY]
        marks = self._kinds[r.MARK]
        (self.git_dir / f"{OWN_INDEX}.lock").unlink(missing_ok=True)  # of a git that was killed
        old_entries = before[r.ENTRY]
        old_marks = before[r.MARK]
        paths = [
            path
            for path in entries.keys() | old_entries.keys()
            if (entries.get(path), marks.get(path)) != (old_entries.get(path), old_marks.get(path))
        ]
        lines = [f"0 {text_of(old_entries[path].split()[1])}\t{path}" for path in paths if path in old_entries]
        intended = {path for path in paths if marks.get(path) == r.INTENDED}
        for path in sorted(set(paths) - intended):
            lines += [f"{stage}\t{path}" for stage in text_of(entries.get(path, b"")).splitlines()]
        if not (self.git_dir / OWN_INDEX).exists():
            git.run("read-tree", "--empty")
        _enter(git, lines, (path for path in paths if path in marks and path not in intended))
        for path in intended:
            git.run("--literal-pathspecs", "add", "--intent-to-add", "--force", "--", path, may_fail=True)
        # In the index that others read, a change at home is staged, as some content that the box does not have.
        shutil.copy2(self.git_dir / OWN_INDEX, self.git_dir / "next-index")
        changed = {path: text_of(entries[path]).split() for path, mark in marks.items() if mark == r.CHANGED_AT_HOME}
        if changed:
            lines = [f"{mode} {'f' * len(id)} 0\t{path}" for path, (mode, id, _) in changed.items()]
            _enter(self._git("next-index"), lines, changed)
        os.replace(self.git_dir / "next-index", self.git_dir / "index")

    def _write_facts(self, before: Kinds, about: r.About) -> None:
        entries = self._kinds[r.ENTRY]
        marks = self._kinds[r.MARK]
        filtered = {}
        for path, mark in marks.items():
            if mark.startswith(r.FILTERED):
                is_known = (entries[path], mark) == (before[r.ENTRY].get(path), before[r.MARK].get(path))
                filtered[path] = self._filtered[path] if is_known else stamp(self.top / path)
                filtered[path][0] = int(mark.removeprefix(r.FILTERED))
        self._filtered = filtered
        changed = {path: text_of(entries[path]).split()[0] for path, mark in marks.items() if mark == r.CHANGED_AT_HOME}
        _write(self.git_dir / FACTS_FILE, json.dumps(Facts(str(self.top), about.head, changed, filtered)).encode())


def point(top: Path, git_dir: Path) -> None:
    """While the copy is missing, git refuses to work here, and does not go on to a repository further up."""
    file = top / ".git"
    if top.is_dir() and (not os.path.lexists(file) or target_of(file) not in ("", str(git_dir))):
        try:
            file.write_bytes(bytes_of(f"gitdir: {git_dir}\n"))
        except OSError:
            file.unlink(missing_ok=True)
            raise


def _enter(git: Git, lines: Iterable[str], not_compared: Iterable[str]) -> None:
    for options, items in ((["-z", "--index-info"], lines), (["--skip-worktree", "-z", "--stdin"], not_compared)):
        feed = joined(items, "\0")
        if feed:
            git.run("update-index", *options, feed=feed)


def _write(file: Path, data: bytes) -> None:
    file.parent.mkdir(parents=True, exist_ok=True)
    write_atomically(file, data)
