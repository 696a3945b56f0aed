"""Read one of the laptop's repositories into records.

The box writes the files that git looks at here. So git is kept from running any program, such as a filter, and no file
that the box could have chosen is read.
"""

from __future__ import annotations

import json
import os
import re
from collections.abc import Collection, Iterator
from pathlib import Path

from ...protocol.entries import ancestors
from ...system import SAFE_READ
from ..disk.naming import fully_folded
from ..disk.stamps import stamp_of, unsettled_for_s
from . import records as r
from .config import config_for_box
from .program import Git, GitFailed, bytes_of, c_quoted, joined, text_of
from .synced import Synced

SUBMODULE = "160000"
_IN_PROGRESS = ("MERGE_HEAD", "CHERRY_PICK_HEAD", "REVERT_HEAD")
#: One of these changes with each commit, checkout or `git add`, also in a linked work tree or with reftable.
_SIGNS = (".", "HEAD", "index", "logs/HEAD", "reftable", "config")
_TAG_FIELDS = "%(refname) %(objectname) %(*objectname) %(*objecttype) %(taggerdate:unix) %(tag)"
_STAT = re.compile(r"([^\0]*)\0 +ctime: .*\n +mtime: (\d+):(\d+)\n.*\n.*\n +size: (\d+).*\n")


class Stamps(dict[str, int | None]):
    """The stamps of files by path, each taken before the file is read."""

    def add(self, path: Path | str) -> None:
        self[str(path)] = _stamp(str(path))

    def have_moved(self) -> bool:
        return any(stamp is None or stamp != _stamp(path) for path, stamp in self.items())


class Reader:
    """Reads one repository, and tells when its records are out of date."""

    def __init__(self, name: str, top: Path, synced: Synced) -> None:
        self._name = name
        self._top = top
        self._synced = synced
        self._prefix = "".join(f"{part}/" for part in synced.folder.relative_to(top).parts) if name == r.OUTER else ""
        self._unsafe_to_clean = ""
        self._settings: list[tuple[str, str]] = []
        self.records: r.Records = {}
        #: The few that are looked at before each cell, and the rest of what the records depend on.
        self.signs = Stamps()
        self.sources = Stamps()
        #: The blobs that the box may be sent.
        self.blobs: set[str] = set()
        #: Tracked files that are not synced although no rule ignores them, such as one that is still being written.
        self._left_out: list[str] = []

    def read(self, inner: Collection[str]) -> None:
        """`inner` are the repositories in the folder that the box gets too."""
        try:
            about = self._read(inner)
        except (GitFailed, OSError, ValueError) as error:
            self.records = {}
            self.blobs = set()
            about = r.About(self._prefix, unreadable=f"the laptop could not read it ({error})")
        self._put(r.ABOUT, "", json.dumps(about))

    @property
    def is_readable(self) -> bool:
        return len(self.records) > 1

    def is_stale(self, synced: Synced) -> bool:
        is_now_synced = any(place in synced.entries for place in self._left_out)
        return not self.is_readable or is_now_synced or self.signs.have_moved() or self.sources.have_moved()

    def read_blobs(self, ids: Collection[str], most_bytes: int) -> r.Records:
        """The smallest of them, up to `most_bytes` in all."""
        listing = self._git.run("cat-file", "--batch-check", feed=joined(self.blobs.intersection(ids)), may_fail=True)
        chosen = []
        for size, id in sorted((int(size), id) for id, size in re.findall(r"(\w+) blob (\d+)", text_of(listing))):
            most_bytes -= size
            if most_bytes >= 0:
                chosen.append(id)
        return dict(self._objects(chosen))

    def _put(self, kind: str, name: str, value: str | bytes) -> None:
        self.records[r.Key(self._name, kind, name)] = bytes_of(value) if isinstance(value, str) else value

    def _read(self, inner: Collection[str]) -> r.About:
        git = self._git = Git(self._top)
        places = text_of(git.run("rev-parse", "--absolute-git-dir", "--git-common-dir", "--show-toplevel")).split("\n")
        own, common, top = (self._top / place for place in [*places, "", ""][:3])
        if len(places) != 4 or not top.samefile(self._top):
            raise GitFailed("its work tree is elsewhere")
        for sign in _SIGNS:
            self.signs.add(f"{own}/{sign}")
        self._read_settings([own / "config", common / "config"])
        algorithm = "sha256" if self._setting("extensions.objectformat") == "sha256" else "sha1"
        head = git.line("rev-parse", "--verify", "-q", "HEAD")
        branch = git.line("symbolic-ref", "-q", "HEAD")
        # Git's own choice depends on how many objects there are.
        abbrev = len(git.line("rev-parse", "--short", "f" * (40 if algorithm == "sha1" else 64)))
        self._put(r.FILE, "config", config_for_box(self._settings, branch[len("refs/heads/") :], algorithm, abbrev))
        self._put(r.FILE, "HEAD", f"ref: {branch}\n" if branch else f"{head}\n")
        for name in _IN_PROGRESS:
            if (own / name).is_file():
                self._put(r.FILE, name, (own / name).read_bytes())
        if head:
            self._read_history(head, branch, common)
        self._read_rules(common)
        self._read_index(self._read_commit(head) if head else {}, inner)
        self._synced = self._synced._replace(entries={})  # a large copy, which is no longer needed
        return r.About(self._prefix, algorithm, head, unsafe_to_clean=self._unsafe_to_clean)

    def _read_settings(self, files: list[Path]) -> None:
        fields = self._git.fields("config", "--list", "--show-origin", "-z")
        files += {self._top / origin[len("file:") :] for origin in fields[::2] if origin.startswith("file:")}
        for file in (*files, Path.home() / ".gitconfig", _users_file("config")):
            if self._synced.box_can_write(file):
                raise GitFailed(f"it takes settings from {file.name}, which a box can change")
            self.sources.add(file)
        for field in fields[1::2]:
            key, has_value, value = field.partition("\n")
            self._settings.append((key, value if has_value else "true"))
        keys = (key for key, _ in self._settings if key.startswith("filter."))
        self._filters = {key[len("filter.") :].rpartition(".")[0] for key in keys}
        for name in self._filters:
            if "=" in name:
                raise GitFailed("the name of a filter holds `=`")
            for setting in ("clean=", "process=", "required=false"):
                self._git.override(f"filter.{name}.{setting}")

    def _setting(self, key: str) -> str | None:
        return dict(self._settings).get(key)

    def _read_history(self, head: str, branch: str, common: Path) -> None:
        """What `describe` needs, and what `status` needs to say how far the branch is from its upstream."""
        git = self._git
        refs = {branch: head} if branch else {}
        upstream = branch and git.line("rev-parse", "--symbolic-full-name", "@{upstream}")
        for name in ("packed-refs", "reftable", "shallow", "refs/tags", upstream or "refs/remotes"):
            self.sources.add(common / name)
        for folder, _, _ in os.walk(common / "refs" / "tags"):
            self.sources.add(folder)
        if upstream and (id := git.line("rev-parse", "--verify", "-q", upstream)):
            refs[upstream] = id
        commits = self._read_ancestors(head)
        del self.records[r.Key(self._name, r.ANCESTOR, head)]
        only_upstream = self._read_ancestors(f"{head}..{refs[upstream]}") if upstream in refs else set()
        for line in text_of(git.run("for-each-ref", f"--format={_TAG_FIELDS}", "refs/tags")).split("\n")[:-1]:
            ref, id, target, kind, time, name = line.split(" ", 5)
            target = git.line("rev-parse", f"{id}^{{}}") if kind == "tag" else target or id
            if target in commits:
                refs[ref] = id
                if target != id:
                    self._put(r.TAG, id, f"{time or 0} {target} {name}")
        for ref, id in refs.items():
            self._put(r.FILE, ref, f"{id}\n")
        if (common / "shallow").is_file():
            ends = (commits | only_upstream).intersection((common / "shallow").read_text().split())
            self._put(r.FILE, "shallow", joined(sorted(ends)))
        if not branch:
            self._read_detachment()

    def _read_ancestors(self, revisions: str) -> set[str]:
        commits = set()
        for line in text_of(self._git.run("rev-list", "--timestamp", "--parents", revisions, "--")).splitlines():
            time, id, *parents = line.split()
            commits.add(id)
            self._put(r.ANCESTOR, id, " ".join((time, *parents)))
        return commits

    def _read_detachment(self) -> None:
        """`status` reads "HEAD detached at v1" from the log of checkouts."""
        words = ("log", "-g", "-1", "--no-show-signature", "--grep-reflog=^checkout: moving from ", "--format=%H %gs")
        if found := re.fullmatch(r"(\w+) checkout: moving from .* to (.*)", self._git.line(*words, "HEAD", "--")):
            line = f"{'0' * len(found[1])} {found[1]} laptop <> 1 +0000\tcheckout: moving from HEAD to {found[2]}\n"
            self._put(r.FILE, "logs/HEAD", line)

    def _read_commit(self, head: str) -> dict[str, list[str]]:
        """Returns the mode and the id of each of its files."""
        files = {}
        ids = {head, self._git.line("rev-parse", f"{head}^{{tree}}")}
        for field in self._git.fields("ls-tree", "-r", "-t", "-z", head):
            about, _, path = field.partition("\t")
            mode, kind, id = about.split()
            if kind == "tree":
                ids.add(id)
            else:
                files[path] = [mode, id]
        self.records.update(self._objects(sorted(ids)))
        return files

    def _objects(self, ids: Collection[str]) -> Iterator[tuple[r.Key, bytes]]:
        output = self._git.run("cat-file", "--batch", feed=joined(ids))
        start = 0
        for id in ids:
            end = output.index(b"\n", start)
            header = output[start:end].split()
            if len(header) != 3:
                raise GitFailed(f"it lacks the object {id}")
            start = end + 1 + int(header[2]) + 1
            yield r.Key(self._name, r.OBJECT, id), b"%s %s\0" % (header[1], header[2]) + output[end + 1 : start - 1]

    def _read_rules(self, common: Path) -> None:
        for name, key, default in (
            ("exclude", "excludesfile", "ignore"),
            ("attributes", "attributesfile", "attributes"),
        ):
            users = _users_file(default)
            if self._setting(f"core.{key}") is not None:
                users = self._top / self._git.line("config", "--path", f"core.{key}")
            self._put(r.FILE, f"info/users-{name}", self._patterns(users))
            self._put(r.FILE, f"info/{name}", self._patterns(common / "info" / name))
        for folder in (*ancestors(self._prefix[:-1]), "") if self._prefix else ():
            for file in (self._top / folder / name for name in (".gitignore", ".gitattributes")):
                if not file.is_symlink() and (patterns := self._patterns(file)):
                    self._put(r.RULES, file.relative_to(self._top).as_posix(), patterns)

    def _patterns(self, file: Path) -> bytes:
        self.sources.add(file)
        if not file.is_file():
            return b""
        real = os.path.realpath(file)
        if self._synced.box_can_write(file) and real != os.path.abspath(file) and self._synced.folder in file.parents:
            raise GitFailed(f"it takes patterns through the link {file.name}, which a box can change")
        with open(os.open(real, SAFE_READ), "rb") as opened:
            lines = opened.read().removeprefix(b"\xef\xbb\xbf").split(b"\n")
        return b"".join(line + b"\n" for line in lines if line.strip(b"\r") and not line.startswith(b"#"))

    def _in_folder(self, path: str) -> str | None:
        if self._name != r.OUTER:
            return f"{self._name}/{path}"
        return path[len(self._prefix) :] if path.startswith(self._prefix) else None

    def _read_index(self, committed: dict[str, list[str]], inner: Collection[str]) -> None:
        index: dict[str, list[list[str]]] = {}
        not_compared = set()
        for field in self._git.fields("ls-files", "--stage", "-v", "-z"):
            about, _, path = field.partition("\t")
            tag, *stage = about.split()
            index.setdefault(path, []).append(stage)
            if tag == "S" or tag.islower():
                not_compared.add(path)
        at_home = set()
        for path in index.keys() | committed.keys():
            mode = (index[path][0] if path in index else committed[path])[0]
            place = self._in_folder(path)
            if place is None or not (place in inner if mode == SUBMODULE else self._synced.carries(place)):
                at_home.add(path)
        filtered = self._filtered(index.keys() - at_home)
        for path in at_home | filtered:
            self.sources.add(f"{self._top}/{path}")
        fields = self._git.fields("status", "--porcelain", "-z", "-uno", "--no-renames", "--ignore-submodules=dirty")
        unstaged = {field[3:]: field[1] for field in fields if field[1] != " "}
        sizes = self._unchanged_sizes(filtered)
        for path, stages in index.items():
            self._put(r.ENTRY, path, joined(map(" ".join, stages)))
            if unstaged.get(path) == "A" and stages[0][2] == "0":
                self._put(r.MARK, path, r.CHANGED_AT_HOME if path in at_home else r.INTENDED)
            elif stages[0][2] != "0" or unstaged.get(path) == "D":
                continue
            elif path in not_compared or (path in at_home and path not in unstaged):
                self._put(r.MARK, path, r.UNCHANGED)
            elif path in at_home:
                self._put(r.MARK, path, r.CHANGED_AT_HOME)
            elif path in sizes:
                self._put(r.MARK, path, r.FILTERED + b"%d" % sizes[path])
        absent = {path for path in not_compared if self._in_folder(path) not in self._synced.entries}
        self._choose_blobs(committed, index, at_home | absent, filtered)
        self._check_spelling(at_home)

    def _filtered(self, paths: Collection[str]) -> set[str]:
        if not self._filters:
            return set()
        fields = self._git.fields("check-attr", "--stdin", "-z", "filter", feed=joined(paths, "\0"))
        return {path for path, name in zip(fields[::3], fields[2::3], strict=True) if name in self._filters}

    def _unchanged_sizes(self, filtered: Collection[str]) -> dict[str, int]:
        """Without its filter, a file is known to be unchanged only by the size and time that git noted."""
        sizes = {}
        listing = text_of(self._git.run("ls-files", "--debug", "-z")) if filtered else ""
        for path, seconds, nanoseconds, size in _STAT.findall(listing):
            if path in filtered and os.path.lexists(file := f"{self._top}/{path}"):
                info = os.lstat(file)
                whole, part = divmod(info.st_mtime_ns, 10**9)
                if (whole, info.st_size % 2**32) == (int(seconds), int(size)) and int(nanoseconds) in (0, part):
                    sizes[path] = info.st_size
        return sizes

    def _choose_blobs(
        self, committed: dict[str, list[str]], index: dict[str, list[list[str]]], at_home: set[str], filtered: set[str]
    ) -> None:
        """The committed and the staged content of what is synced. The other sides of a conflict are other commits'."""
        ignored: set[str] = set()
        not_comparable = []
        for path in sorted(index.keys() | committed.keys()):
            staged = [stage[:2] for stage in index.get(path, ()) if stage[2] == "0"]
            versions = [*staged, committed[path]] if path in committed else staged
            ids = dict.fromkeys(id for mode, id in versions if mode != SUBMODULE)
            if path not in at_home:
                self.blobs.update(ids)
                self._put(r.BLOBS, path, " ".join(ids) if list(ids) != [id for _, id in staged] else "")
            elif self._in_folder(path) is not None:
                ignored.update(ids)
            is_changed = len(ids) > 1 or self.records.get(r.Key(self._name, r.MARK, path)) == r.CHANGED_AT_HOME
            if path in filtered or (path in at_home and is_changed):
                not_comparable.append(path)
        self.blobs -= ignored
        # Git then says that such a file differs, and does not read it.
        lines = (c_quoted("/" + re.sub(r"[*?\[\\]", r"\\\g<0>", path)) + " -diff" for path in not_comparable)
        self.records[r.Key(self._name, r.FILE, "info/attributes")] += joined(lines)

    def _check_spelling(self, at_home: Collection[str]) -> None:
        """Where the laptop's disk takes two spellings for one name, the box would take a tracked file for untracked."""
        places = [place for path in at_home if (place := self._in_folder(path)) and place not in self._synced.entries]
        self._left_out = [place for place in places if not self._synced.rules.refusal(place, False)]
        if self._left_out:
            known = set(map(fully_folded, self._synced.entries))
            if odd := next((place for place in self._left_out if fully_folded(place) in known), None):
                self._unsafe_to_clean = f"the laptop's disk and git spell {odd} differently"


def _users_file(name: str) -> Path:
    return Path(os.environ.get("XDG_CONFIG_HOME") or Path.home() / ".config", "git", name)


def _stamp(path: str) -> int | None:
    """None if the file could still change without a sign."""
    try:
        info = os.stat(path)
    except OSError:
        return 0
    return None if unsettled_for_s(info) else stamp_of(info)
