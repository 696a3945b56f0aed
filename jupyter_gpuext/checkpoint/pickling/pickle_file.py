"""The file that a pickler writes to. It moves large strings and bytes out of band, which pickle has no hook for.

Inside the pickle, a change before one would shift it across all its chunks. The C pickler ends a write with the
opcode of each, outside any frame, and then writes the content alone. In that opcode's place go calls that read a blob.
"""

from __future__ import annotations

import pickle
import re
from collections.abc import Callable

from ...protocol.frames import Buffer
from .. import buffers
from ..buffers import OutOfBand
from ..storage.chunk_writer import ChunkStream, ChunkWriter
from ..storage.errors import NotSaved
from ..storage.manifest import Blob

#: From this size on, the pickler writes an object's content alone.
LARGE_BYTES = 64 << 10
#: The pickler leaves so few bytes without a frame.
_UNFRAMED = 3


def _reading_with(revive: Callable[[Blob], object]) -> bytes:
    names = (pickle.GLOBAL + f"{one.__module__}\n{one.__name__}\n".encode() for one in (revive, buffers.next_blob))
    return b"".join([*names, pickle.EMPTY_TUPLE, pickle.REDUCE, pickle.TUPLE1, pickle.REDUCE])


#: By opcode and the width of the size that follows it.
_REPLACEMENTS = {
    (pickle.BINBYTES8, 8): _reading_with(buffers.revive_bytes),
    (pickle.BYTEARRAY8, 8): _reading_with(buffers.revive_bytearray),
    (pickle.BINUNICODE8, 8): _reading_with(buffers.revive_text),
    (pickle.BINBYTES, 4): _reading_with(buffers.revive_bytes),
    (pickle.BINUNICODE, 4): _reading_with(buffers.revive_text),
}


class PickleFile:
    """Stores a pickle as a blob, and collects its out-of-band buffers."""

    def __init__(self, writer: ChunkWriter, secret: re.Pattern[bytes] | None) -> None:
        #: In the order in which the pickles ask for them.
        self.buffers: list[OutOfBand] = []
        self._writer = writer
        self._stream = ChunkStream(writer)
        self._secret = secret
        self._content_is_next = False
        #: Held back for `join_to_next`.
        self._last_byte = b""

    def write(self, data: Buffer) -> None:
        view = memoryview(data)
        if self._secret and self._secret.search(view):  # the pickler writes each string in one piece
            raise NotSaved("it holds a secret")
        if self._content_is_next:
            self._content_is_next = False
            # Now, since it may be a copy that was made for this pickle, and all such copies would pile up.
            blob = self._writer.write_memory(view)
            self._writer.workers.wait()
            self.buffers.append(OutOfBand(lambda _: blob))
            return
        rest = _after_frame(view)
        for (opcode, width), replacement in _REPLACEMENTS.items():
            start = len(rest) - width - 1
            if 0 <= start <= _UNFRAMED and rest[start] == opcode[0]:
                self._append(view[: -width - 1])
                view = memoryview(replacement)
                self._content_is_next = True
                break
        self._append(view)

    def join_to_next(self) -> None:
        """The pickle that has just ended loads as the start of the next, and its own result is dropped."""
        self._last_byte = pickle.POP

    def finish(self) -> Blob:
        self._stream.write(memoryview(self._last_byte))
        return self._stream.finish()

    def _append(self, view: memoryview) -> None:
        if view:
            self._stream.write(memoryview(self._last_byte))
            self._stream.write(view[:-1])
            self._last_byte = bytes(view[-1:])


def _after_frame(view: memoryview) -> memoryview:
    if bytes(view[:1]) == pickle.PROTO:
        view = view[2:]
    return view[9 + int.from_bytes(view[1:9], "little") :] if bytes(view[:1]) == pickle.FRAME else view
