"""The laptop's repositories that have files in the folder, read again when they may have changed."""

from __future__ import annotations

import os
from collections.abc import Collection
from pathlib import Path

from ...protocol.entries import parent_of
from ..disk.ignore import IgnoreRules
from . import records as r
from .program import Git, GitFailed
from .reader import Reader
from .synced import Synced

#: Of committed content that the box cannot take from the synced files, for one update.
MOST_BLOB_BYTES = 16_000_000


def outer_top(folder: Path) -> str | None:
    return next((str(place) for place in (folder, *folder.parents) if os.path.lexists(f"{place}/.git")), None)


def path_in_repository(folder: Path) -> str:
    """Git on the box can answer only if the folder has this path below the top there too."""
    top = outer_top(folder)
    return "/".join(folder.relative_to(top).parts) if top else ""


class Repositories:
    """The records of all repositories that have files in the folder."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._rules: IgnoreRules | None = None
        self._outer: str | None = None
        self._tops: dict[str, Path] = {}
        self._readers: dict[str, Reader] = {}
        self.records: r.Records = {}
        self.digest = r.digest_of({})
        #: A `.gitignore` that is not synced, beside files that are.
        self.ignore_file_at_home = ""

    def may_have_moved(self, rules: IgnoreRules | None) -> bool:
        """Costs a few `stat` calls. It misses tags, settings, new inner repositories, and files that stay home."""
        if rules is not self._rules or outer_top(self._folder) != self._outer:
            return True
        return any(reader.signs.have_moved() for reader in self._readers.values())

    def refresh(self, synced: Synced) -> None:
        """Read again each repository that has changed in any way."""
        outer = outer_top(self._folder)
        folders = synced.folders
        tops = {r.OUTER: Path(outer)} if outer else {}
        tops |= {path: self._folder / path for path in folders if os.path.lexists(f"{self._folder}/{path}/.git")}
        is_same = synced.rules is self._rules and tops == self._tops
        current = {name: reader for name, reader in self._readers.items() if is_same and not reader.is_stale(synced)}
        if not is_same or len(current) < len(self._readers):
            self._read(tops, synced, current)
        self._rules = synced.rules
        self._outer = outer
        self._tops = tops
        files = (f"{path}/.gitignore".lstrip("/") for path in ("", *folders)) if tops else ()
        at_home = (path for path in files if path not in synced.entries and os.path.isfile(f"{self._folder}/{path}"))
        matters = (path for path in at_home if parent_of(path) in map(parent_of, synced.entries))
        self.ignore_file_at_home = next(matters, "")

    def read_blobs(self, ids: Collection[str]) -> r.Records:
        """Only those that the box may have, whatever it asks for."""
        blobs: r.Records = {}
        for reader in self._readers.values():
            if not reader.blobs.isdisjoint(ids):
                blobs |= reader.read_blobs(ids, MOST_BLOB_BYTES - sum(map(len, blobs.values())))
        return blobs

    def _read(self, tops: dict[str, Path], synced: Synced, current: dict[str, Reader]) -> None:
        readers: dict[str, Reader] = {}
        for name in sorted(tops, key=lambda name: len(tops[name].parts), reverse=True):
            inner = [other for other in readers if tops[name] in tops[other].parents]
            if name in current and all(other in current for other in inner):
                readers[name] = current[name]
            # With `!.git` in `.gpuignore`, the box has the repository itself.
            elif not synced.box_can_write(tops[name] / ".git") and _is_repository(tops[name]):
                reader = Reader(name, tops[name], synced)
                reader.read([other for other in inner if readers[other].is_readable])
                readers[name] = reader
        records = {key: value for reader in readers.values() for key, value in reader.records.items()}
        self._readers = readers
        self.records = records
        self.digest = r.digest_of(records)


def _is_repository(top: Path) -> bool:
    try:
        return bool(Git(top.parent).line("rev-parse", "--resolve-git-dir", str(top / ".git")))
    except GitFailed:
        return True  # its reader meets the error, and reports it
