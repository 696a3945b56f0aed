"""The project on its way to a `--via` host, and what the run made on its way back. All of it blocks."""

from __future__ import annotations

import os
import tarfile
from collections.abc import Container, Iterable
from dataclasses import dataclass, field
from pathlib import Path

from ...model.errors import ProtocolError
from ...sync.disk.ignore import IgnoreFile, IgnoreRules
from ...sync.disk.sqlite_files import pending_logs
from ...sync.plan.reconcile import conflict_name
from ...sync.reasons import Skip, reason_for
from ...sync.rounds.planner import Protected
from ...sync.scan.folder_size import walk
from ...sync.write.restore import put_back
from ...sync.write.trash import Trash
from ...system import files_open_for_writing
from .archive import add, digest_of, take
from .messages import OUTPUT, PROJECT, SESSION

#: Among the digests of the project's files, for the output, which may lie anywhere.
OUTPUT_KEY = "/output"


def pack_project(archive: tarfile.TarFile, folder: Path, ignore_file: IgnoreFile, output: Path) -> dict[str, str]:
    """Returns the digest of each file as it went, by which a later edit is told."""
    digests = {OUTPUT_KEY: digest_of(output)}
    for prefix, item in walk(folder, ignore_file):
        if item.is_symlink() or os.access(item.path, os.R_OK):
            digests[prefix + item.name] = add(archive, folder / prefix / item.name, prefix + item.name)
    return {path: digest for path, digest in digests.items() if digest}


@dataclass
class Homecoming:
    """Puts a run's results in their places. A file that was edited since the hand-over stays as it is."""

    folder: Path
    output: Path
    #: What the laptop and the host last agreed on. It is brought up to date.
    digests: dict[str, str]
    trash: Path
    #: A file of ours, in which each member waits until it is whole.
    staged: Path
    #: A folder of ours, for what the project cannot take.
    spare: Path
    open_notebooks: Iterable[str]
    rules: IgnoreRules
    #: The copies that were made beside edited files, and why each file in `spare` is there.
    conflicts: list[str] = field(default_factory=list)
    put_aside: dict[str, str] = field(default_factory=dict)

    def unpack(self, archive: tarfile.TarFile) -> None:
        protected = Protected(self.open_notebooks)
        in_use = files_open_for_writing(str(self.folder))
        trashes = {place: Trash(self.trash, place) for place in (self.folder, self.output.parent)}
        try:
            for member in archive:
                top, _, path = member.name.partition("/")
                folder, path, key = (
                    (self.output.parent, self.output.name, OUTPUT_KEY) if top == OUTPUT else (self.folder, path, path)
                )
                if top not in (OUTPUT, PROJECT) or not _is_plain(path):
                    raise ProtocolError("The host sent a file that is not the project's.")
                take(archive, member, self.staged)
                is_free = path not in protected and str(folder / path) not in in_use
                try:
                    if why := top == PROJECT and self.rules.refusal(path, False):
                        raise Skip(why)
                    self._place(folder, path, key, trashes[folder], is_free=is_free)
                except OSError as error:
                    self.put_aside[path] = reason_for(error)
                    put_back(self.staged, self.spare, path, Trash(self.trash, self.spare), keeps_time=True)
        finally:
            self.staged.unlink(missing_ok=True)
            for trash in trashes.values():
                trash.end_batch()

    def _place(self, folder: Path, path: str, key: str, trash: Trash, *, is_free: bool) -> None:
        target = folder / path
        new = digest_of(self.staged)
        agreed = self.digests.get(key)
        if not new or (new == agreed and key != OUTPUT_KEY):
            return
        if (present := digest_of(target)) != new:
            if os.path.lexists(target) and not (present and present == agreed and is_free and not _is_open(target)):
                path = conflict_name(path, "via", _Taken(folder, new))
                self.conflicts.append(path)
            if digest_of(folder / path) != new:
                put_back(self.staged, folder, path, trash, keeps_time=True)
        self.digests[key] = new


def unpack_session(archive: tarfile.TarFile, session_dir: Path) -> None:
    """Its checkpoints, its cells' output and its log."""
    for member in archive:
        top, _, path = member.name.partition("/")
        if top != SESSION or not _is_plain(path) or not member.isfile():
            raise ProtocolError("The host sent a file that is not the session's.")
        take(archive, member, session_dir / path)


def _is_plain(path: str) -> bool:
    return bool(path) and not Path(path).anchor and ".." not in Path(path).parts


def _is_open(path: Path) -> bool:
    return bool(pending_logs(str(path)))


@dataclass
class _Taken(Container[str]):
    """A homecoming that is made again finds its own copy."""

    folder: Path
    digest: str

    def __contains__(self, path: object) -> bool:
        return os.path.lexists(target := self.folder / str(path)) and digest_of(target) != self.digest
