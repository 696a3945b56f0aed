"""The output of a command on a box: whole lines as they come, and its end for an error message."""

from __future__ import annotations

from collections.abc import Callable

TAIL_BYTES = 16 << 10


class OutputTail:
    """Passes on each whole line, with secrets masked, and keeps the last 16 KiB."""

    def __init__(self, mask: Callable[[str], str], on_lines: Callable[[str], None]) -> None:
        self._mask = mask
        self._on_lines = on_lines
        self._tail = b""
        self._partial = b""

    @property
    def text(self) -> str:
        return self._mask(self._tail.decode(errors="replace"))

    def add(self, data: bytes) -> None:
        self._tail = (self._tail + data)[-TAIL_BYTES:]
        lines, _, self._partial = (self._partial[-TAIL_BYTES:] + data).rpartition(b"\n")
        self._on_lines(self._mask(lines.decode(errors="replace")))
