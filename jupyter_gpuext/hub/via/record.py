"""What the laptop stores about a run that a host has."""

from __future__ import annotations

from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

import msgspec

from ...model.api import SessionInfo
from ...model.errors import Damaged, newer_format
from ...system import private_dir, write_atomically
from ..state.records import Setup

FORMAT_VERSION = 1
#: Each is stored before what it allows. While `preparing`, the host has no key. Once `home`, its folder may go.
Phase = Literal["preparing", "handed", "home"]


@dataclass
class ViaRecord:
    """A run's row, from before anything is put on the host until that is gone again."""

    #: The session's, on the host and later on the laptop.
    id: str
    name: str
    #: The file and the `--name` that were given. There is one run of each at a time.
    key: str
    host: str
    root: str
    setup: Setup
    notebook: str | None
    output: str
    phase: Phase = "preparing"
    #: As the host last showed it, and when.
    info: SessionInfo | None = None
    seen_at: float | None = None
    has_files: bool = False
    #: About those that are not where the user would look for them.
    remarks: str = ""
    version: int = FORMAT_VERSION

    def save(self, folder: Path) -> None:
        write_atomically(private_dir(folder) / "run.json", msgspec.json.encode(self), durable=True)

    @classmethod
    def read(cls, path: Path) -> ViaRecord:
        try:
            data = msgspec.json.decode(path.read_bytes(), type=dict[str, Any])
            if data.get("version") != FORMAT_VERSION:
                raise newer_format(str(path), data.get("version"), FORMAT_VERSION)
            return msgspec.convert(data, cls)
        except (OSError, ValueError):
            raise Damaged(f"{path} cannot be read.") from None
