"""Output that no notebook had shown when its box was released. It waits on the laptop's disk."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO

from msgspec.structs import replace

from ...model.api import Backlog
from ...model.errors import newer_format
from ...protocol.frames import read_frame
from ...protocol.messages import Message, encode, from_frame
from ...protocol.to_client import Piece
from ...system import private_dir, private_opener

FORMAT_VERSION = 1


class _FileStart(Message):
    version: int


class UnseenOutput:
    """Keeps one file for each stretch of a journal, named `RELAY.JOURNAL.LAST_SEQ` for the relay that is to show it."""

    def __init__(self, root: Path) -> None:
        self._root = private_dir(root)
        self._waiting = self._list()

    @contextlib.contextmanager
    def writing(self, relay: str, journal: str, last_seq: int) -> Iterator[BinaryIO]:
        partial = self._root / "partial"
        with open(partial, "wb", opener=private_opener) as file:
            file.write(encode(_FileStart(FORMAT_VERSION)))
            yield file
            file.flush()
            os.fsync(file.fileno())
        partial.replace(self._root / f"{relay}.{journal}.{last_seq}")
        self._waiting = self._list()

    def pieces(self, relay: str) -> Iterator[Piece]:
        for path, owner, backlog in list(self._waiting):
            if owner != relay:
                continue
            with contextlib.suppress(FileNotFoundError), open(path, "rb") as file:
                first = read_frame(file)
                version = from_frame(first, _FileStart).version if first else FORMAT_VERSION
                if version != FORMAT_VERSION:
                    raise newer_format("The saved output", version, FORMAT_VERSION)
                while frame := read_frame(file):
                    yield replace(from_frame(frame, Piece), journal=backlog.journal)

    def hand_to(self, relay: str) -> list[Backlog]:
        """Each stretch becomes a journal of its own, since the relay may be past it in the box's."""
        for path, owner, backlog in self._waiting:
            if owner != relay:
                journal = f"{backlog.journal.partition('-')[0]}-{backlog.last_seq}"
                path.rename(self._root / f"{relay}.{journal}.{backlog.last_seq}")
        self._waiting = self._list()
        return [backlog for _, _, backlog in self._waiting]

    def ack(self, journal: str, seq: int) -> None:
        for path, _, backlog in self._waiting:
            if backlog.journal == journal and backlog.last_seq <= seq:
                path.unlink(missing_ok=True)
                self._waiting = self._list()

    def keep_newest(self) -> None:
        for path, _, _ in self._waiting[:-1]:
            path.unlink(missing_ok=True)
        self._waiting = self._list()

    def _list(self) -> list[tuple[Path, str, Backlog]]:
        paths = sorted(self._root.glob("*.*.*"), key=lambda path: path.stat().st_mtime_ns)
        names = [path.name.split(".") for path in paths]
        return [
            (path, relay, Backlog(journal, int(seq))) for path, (relay, journal, seq) in zip(paths, names, strict=True)
        ]
