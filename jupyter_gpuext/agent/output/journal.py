"""Output on the box's disk, numbered, until a notebook confirms that it showed it."""

from __future__ import annotations

import contextlib
import io
import os
import secrets
import struct
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import BinaryIO, NamedTuple

from ...model.errors import newer_format
from ...protocol.frames import Buffer
from ...protocol.messages import encode
from ...protocol.records import Notice
from ...system import private_dir, read_marker, write_atomically, write_marker

FORMAT_VERSION = 1
LIMIT_BYTES = 256 << 20
SEGMENT_BYTES = 4 << 20
#: Flags. An essential record is never dropped. The end of a cell says whether the folder has news for the laptop.
ESSENTIAL = 1
ENDS_CELL = 2
FILES_CHANGED = 4
_GAP = 8
_PREFIX = struct.Struct("!QQB")
_GAP_NOTICE = encode(Notice("[Some output is left out here: more than the box keeps piled up unread.]"))


class Stored(NamedTuple):
    """A record as it lies in the journal."""

    seq: int
    size: int
    flags: int
    #: Positioned at the record's frame, until the next record is asked for.
    file: BinaryIO


@dataclass(eq=False)
class _Segment:
    path: Path
    last_seq: int
    size: int = 0
    is_gap: bool = False


class Journal:
    """Numbered records in append-only files. Past its limit it keeps the first and the last, and marks the gap."""

    def __init__(self, root: Path, limit_bytes: int = LIMIT_BYTES, segment_bytes: int = SEGMENT_BYTES) -> None:
        self._root = private_dir(root)
        self._limit = limit_bytes
        self._segment_bytes = segment_bytes
        self._segments = [self._reopen(path) for path in sorted(root.glob("*.segment"))]
        self._writer: BinaryIO | None = None
        #: Where the last read ended, so that the next need not search.
        self._bookmark: tuple[int, _Segment, int] | None = None
        #: Records that a full disk refused. They follow the others, from memory.
        self._unwritten: list[tuple[int, int, bytes]] = []
        version, journal_id, acked = read_marker(root / "position") or (FORMAT_VERSION, secrets.token_hex(4), 0)
        if version != FORMAT_VERSION:
            raise newer_format("The output journal", version, FORMAT_VERSION)
        self.id: str = journal_id
        self.acked: int = acked
        self.last_seq = max([self.acked, *(segment.last_seq for segment in self._segments)])
        # A power cut may have taken records that were already sent. Their numbers must not come again.
        self._next_seq = self.last_seq + (1 << 32 if self.last_seq else 1)
        self._save_position()

    def append(self, pieces: Sequence[Buffer], flags: int = 0) -> None:
        """`pieces` together are one encoded record."""
        seq = self._next_seq
        self._next_seq = self._next_seq + 1
        self.last_seq = seq
        if not self._unwritten:
            with contextlib.suppress(OSError):
                self._write(seq, flags, pieces)
                return
        size = sum(map(len, pieces))
        if flags & ESSENTIAL or sum(len(data) for _, _, data in self._unwritten) + size < self._segment_bytes:
            self._unwritten.append((seq, flags, b"".join(pieces)))
        elif self._unwritten and self._unwritten[-1][1] & _GAP:
            self.last_seq = self._unwritten[-1][0]
        else:
            self._unwritten.append((seq, _GAP, _GAP_NOTICE))

    def read(self, after: int) -> Iterator[Stored]:
        """Some of the records after `after`, in order; at least one if `after < last_seq`."""
        segment = next((segment for segment in self._segments if segment.last_seq > after), None)
        if segment is None:
            yield from (Stored(s, len(data), f, io.BytesIO(data)) for s, f, data in list(self._unwritten) if s > after)
            return
        offset = self._bookmark[2] if self._bookmark and self._bookmark[:2] == (after, segment) else 0
        with open(segment.path, "rb") as file:
            for record, end in _records(file, offset, segment.size):
                if record.seq > after:
                    self._bookmark = (record.seq, segment, end)
                    yield record

    def ack(self, seq: int) -> None:
        if seq <= self.acked:
            return
        self.acked = min(seq, self.last_seq)
        self._unwritten = [record for record in self._unwritten if record[0] > seq]
        self._save_position()
        while self._segments and self._segments[0].last_seq <= seq and (len(self._segments) > 1 or not self._writer):
            self._segments.pop(0).path.unlink(missing_ok=True)

    def _write(self, seq: int, flags: int, pieces: Sequence[Buffer]) -> None:
        if self._writer is None:
            path = self._root / f"{seq:020}.segment"
            self._writer = open(path, "wb")  # noqa: SIM115
            self._segments.append(_Segment(path, 0))
        segment = self._segments[-1]
        size = sum(map(len, pieces))
        try:
            self._writer.writelines([_PREFIX.pack(seq, size, flags), *pieces])
            self._writer.flush()
        except OSError:
            self._close_writer()
            raise
        segment.last_seq = seq
        segment.size = segment.size + _PREFIX.size + size
        if segment.size >= self._segment_bytes:
            self._close_writer()
            with contextlib.suppress(OSError):
                self._shed()

    def _close_writer(self) -> None:
        writer = self._writer
        self._writer = None
        with contextlib.suppress(OSError):
            assert writer
            writer.close()

    def _shed(self) -> None:
        while sum(segment.size for segment in self._segments) > self._limit:
            head = 0
            for index, segment in enumerate(self._segments[:-1]):
                if head >= self._limit // 2 and not segment.is_gap:
                    self._drop(index)
                    break
                head += segment.size
            else:
                return

    def _drop(self, index: int) -> None:
        """Cut a segment down to its essential records, behind a notice that one gap shares with the next."""
        victim = self._segments[index]
        before = self._segments[index - 1]
        joins = before.is_gap and not (self._bookmark and self._bookmark[0] >= int(before.path.stem))
        gap = before if joins else _Segment(victim.path, 0, is_gap=True)
        kept = bytearray(before.path.read_bytes() if joins else b"")
        last_seq = gap.last_seq
        with open(victim.path, "rb") as file:
            for record, _ in _records(file, 0, victim.size):
                if record.flags & ESSENTIAL:
                    kept += _PREFIX.pack(record.seq, record.size, record.flags) + file.read(record.size)
                    last_seq = record.seq
                elif not joins:
                    kept += _PREFIX.pack(record.seq, len(_GAP_NOTICE), _GAP) + _GAP_NOTICE
                    last_seq = record.seq
                    joins = True
        write_atomically(gap.path, bytes(kept))
        gap.last_seq = last_seq
        gap.size = len(kept)
        if gap is before:
            self._segments.pop(index).path.unlink()
        else:
            self._segments[index] = gap

    def _save_position(self) -> None:
        write_marker(self._root / "position", [FORMAT_VERSION, self.id, self.acked])

    @staticmethod
    def _reopen(path: Path) -> _Segment:
        segment = _Segment(path, 0)
        with open(path, "rb") as file:
            for record, end in _records(file, 0, os.fstat(file.fileno()).st_size):
                segment.last_seq = record.seq
                segment.size = end
                segment.is_gap |= bool(record.flags & _GAP)
        return segment


def _records(file: BinaryIO, offset: int, limit: int) -> Iterator[tuple[Stored, int]]:
    """Each whole record, with the offset of its end."""
    while offset + _PREFIX.size <= limit:
        file.seek(offset)
        seq, size, flags = _PREFIX.unpack(file.read(_PREFIX.size))
        offset += _PREFIX.size + size
        if offset > limit or not seq:
            return
        yield Stored(seq, size, flags, file), offset
