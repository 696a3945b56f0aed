"""A small file for each session in use, from which a ledger that was lost takes it up again."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import msgspec

from ...system import private_dir, write_atomically

FORMAT_VERSION = 1


class LedgerCopies:
    """The folder of copies. The ledger is the truth, so one that cannot be written or read is passed over."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder

    def keep(self, session: str, content: object) -> None:
        with contextlib.suppress(OSError):
            data = msgspec.json.encode({"version": FORMAT_VERSION, "content": content})
            write_atomically(private_dir(self._folder) / f"{session}.json", data)

    def forget(self, session: str) -> None:
        with contextlib.suppress(OSError):
            (self._folder / f"{session}.json").unlink()

    def besides(self, sessions: set[str]) -> Iterator[Any]:
        for path in sorted(self._folder.glob("[!.]*.json")):
            if path.stem not in sessions:
                with contextlib.suppress(OSError, ValueError, KeyError):
                    data = msgspec.json.decode(path.read_bytes(), type=dict[str, Any])
                    if data["version"] == FORMAT_VERSION:
                        yield data["content"]
