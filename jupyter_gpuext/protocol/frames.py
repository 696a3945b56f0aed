"""The frame that carries every message: two lengths, a JSON object, and raw bytes."""

from __future__ import annotations

import json
import struct
from collections.abc import Iterable
from typing import Any, BinaryIO, NamedTuple

from ..model.errors import ProtocolError

MAX_HEAD_BYTES = 64 << 20
MAX_BODY_BYTES = 1 << 30
_PREFIX = struct.Struct("!II")
# Unlike msgspec's, Python's JSON keeps lone surrogates, as in a file name that is not UTF-8.
_JSON = json.JSONEncoder(separators=(",", ":"))

Head = dict[str, Any]
Buffer = bytes | bytearray | memoryview


class Frame(NamedTuple):
    """A message whose type has not been checked yet."""

    head: Head
    body: Buffer = b""


def encode_head(head: Head, body_size: int) -> bytes:
    text = _JSON.encode(head).encode()
    _check_sizes(len(text), body_size)
    return _PREFIX.pack(len(text), body_size) + text


def encode(head: Head, body: Buffer = b"") -> bytes:
    return encode_head(head, len(body)) + body


def decode(data: Buffer) -> Frame:
    """Read exactly one frame, without copying its body."""
    if len(data) < _PREFIX.size:
        raise ProtocolError("A message was cut short.")
    head_size, body_size = _read_prefix(data)
    split = _PREFIX.size + head_size
    if len(data) != split + body_size:
        raise ProtocolError("A message's length is not what it announced.")
    return Frame(_parse_head(data[_PREFIX.size : split]), memoryview(data)[split:])


def read_head(start: Buffer) -> Head:
    """Of a frame of which only the start is at hand."""
    if len(start) < _PREFIX.size:
        raise ProtocolError("A message was cut short.")
    return _parse_head(start[_PREFIX.size : _PREFIX.size + _read_prefix(start)[0]])


def read_frame(file: BinaryIO) -> Frame | None:
    """The next frame of a file or a blocking socket, or None where it ends, even in the middle of one."""
    prefix = file.read(_PREFIX.size)
    if len(prefix) < _PREFIX.size:
        return None
    head_size, body_size = _read_prefix(prefix)
    head = file.read(head_size)
    body = file.read(body_size)
    return Frame(_parse_head(head), body) if len(head) + len(body) == head_size + body_size else None


class FrameParser:
    """Turns bytes, however they were cut, back into frames."""

    def __init__(self) -> None:
        self._pieces: list[bytes] = []
        self._size = 0
        self._needed = _PREFIX.size

    def feed(self, data: bytes) -> list[Frame]:
        self._pieces.append(data)
        self._size += len(data)
        if self._size < self._needed:
            return []
        rest = memoryview(b"".join(self._pieces))
        frames = []
        self._needed = _PREFIX.size
        while len(rest) >= _PREFIX.size:
            head_size, body_size = _read_prefix(rest)
            split = _PREFIX.size + head_size
            if len(rest) < split + body_size:
                self._needed = split + body_size
                break
            frames.append(Frame(_parse_head(rest[_PREFIX.size : split]), rest[split : split + body_size]))
            rest = rest[split + body_size :]
        self._pieces = [bytes(rest)]
        self._size = len(rest)
        return frames


def split_body(body: Buffer, sizes: Iterable[int]) -> list[memoryview]:
    view = memoryview(body)
    parts = []
    for size in sizes:
        if not 0 <= size <= len(view):
            raise ProtocolError("A message's parts do not fit its body.")
        parts.append(view[:size])
        view = view[size:]
    return parts


def _read_prefix(data: Buffer) -> tuple[int, int]:
    head_size, body_size = _PREFIX.unpack_from(data)
    _check_sizes(head_size, body_size)
    return head_size, body_size


def _check_sizes(head_size: int, body_size: int) -> None:
    if head_size > MAX_HEAD_BYTES or body_size > MAX_BODY_BYTES:
        raise ProtocolError("A message is over the limit of 1 GiB, or 64 MiB of JSON. Use a file instead.")


def _parse_head(data: Buffer) -> Head:
    try:
        head = json.loads(bytes(data))
    except (ValueError, RecursionError):
        head = None
    if not isinstance(head, dict):
        raise ProtocolError("A message does not start with a JSON object.")
    return head
