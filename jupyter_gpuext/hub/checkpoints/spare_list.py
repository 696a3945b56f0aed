"""The list of the project's files that wait on a volume or in a bucket for the session's next box."""

from __future__ import annotations

import contextlib
from pathlib import Path

import msgspec

from ...protocol.entries import Entry
from ...system import write_atomically

_FILE = "spare-copy"


class Unit(msgspec.Struct, array_like=True):
    """Files that are stored together, with the stamps that they had on the laptop, and the names of their packs."""

    files: dict[str, Entry]
    stamps: dict[str, int]
    packs: list[str]


class SpareList(msgspec.Struct):
    """All units, and where they are."""

    place: str = ""
    units: list[Unit] = []

    @property
    def packs(self) -> set[str]:
        return {name for unit in self.units for name in unit.packs}

    @property
    def bytes(self) -> int:
        return sum(entry.size for unit in self.units for entry in unit.files.values())


def read_spare_list(session_dir: Path) -> SpareList:
    """One that cannot be read is empty, as it only saves time."""
    with contextlib.suppress(OSError, msgspec.DecodeError):
        return msgspec.msgpack.decode((session_dir / _FILE).read_bytes(), type=SpareList)
    return SpareList()


def write_spare_list(session_dir: Path, listed: SpareList) -> None:
    with contextlib.suppress(OSError, UnicodeError):
        write_atomically(session_dir / _FILE, msgspec.msgpack.encode(listed))
