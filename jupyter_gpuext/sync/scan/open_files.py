"""Whether a file is of any use as it is, while its writer still has it open."""

from __future__ import annotations

import re

from ...protocol.entries import Entry
from ..disk.stamps import hash_file

#: Zip, which `torch.save` and `.npz` are too, HDF5, Parquet and Arrow: their table of contents is written on closing.
_VALID_ONLY_WHEN_CLOSED = (b"PK\x03\x04", b"PK\x05\x06", b"\x89HDF", b"PAR1", b"ARROW1")
#: Pickle and safetensors, which cannot be read before their end is there.
_WRITTEN_AT_ONCE = re.compile(rb'\x80[\x02-\x05]|.{4}\0{4}\{"', re.DOTALL)
_LOG_NAMES = (".log", ".out", ".txt", ".jsonl")
#: A larger file that has grown is taken to have been added to, since a cell may be waiting.
COMPARED_BYTES = 32_000_000
_CONTROL_BYTES = bytes(set(range(32)) - set(b"\a\b\t\n\f\r\x1b"))


def is_text(file: str, head: bytes) -> bool:
    """An empty one is known only by its name."""
    return len(head.translate(None, _CONTROL_BYTES)) == len(head) if head else file.endswith(_LOG_NAMES)


def is_duckdb(head: bytes) -> bool:
    """It is made to survive a crash, so it is valid at any one instant, together with its log."""
    return head[8:12] == b"DUCK"


def is_valid_only_when_closed(head: bytes) -> bool:
    return head.startswith(_VALID_ONLY_WHEN_CLOSED) or bool(_WRITTEN_AT_ONCE.match(head))


def may_replace(before: Entry | None, file: str, size: int, head: bytes) -> bool:
    """Whether it is a log or a memory map, and not a new version of `before` that is half written."""
    if not before or is_text(file, head) or is_duckdb(head) or size == before.size:
        return True
    return size > before.size and (before.size > COMPARED_BYTES or hash_file(file, before.size) == before.content)
