"""Checks of the values in the other side's messages, beyond their types."""

from __future__ import annotations

from ..model.errors import ProtocolError
from ..protocol.entries import DIR, DIRECTORY, FILE, LINK, UNKNOWN, Entry

#: So that all entries share one string for each kind.
_KINDS = {kind: kind for kind in (FILE, LINK, UNKNOWN)}
_LATEST_NS = 9 * 10**18


def unreadable_message() -> ProtocolError:
    return ProtocolError("The other side described a file in a way that we cannot read.")


def checked_entry(entry: Entry) -> Entry:
    kind, content, size, executable, mtime_ns = entry
    if kind == DIR:
        return DIRECTORY
    if kind not in _KINDS or not 0 <= size < 1 << 62:
        raise unreadable_message()
    return Entry(_KINDS[kind], content, size, executable, None if mtime_ns is None else clamped(mtime_ns))


def clamped(time_ns: int) -> int:
    """A time that no system stores, such as in the year 3000, becomes the nearest that they do."""
    return time_ns if 0 <= time_ns <= _LATEST_NS else _LATEST_NS * (time_ns > 0)
