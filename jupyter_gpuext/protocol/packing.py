"""Several parts in one message's body, compressed where that pays."""

from __future__ import annotations

from collections.abc import Sequence

import zstandard

from ..model.errors import ProtocolError
from .frames import Buffer, split_body
from .messages import Body, Message

MAX_UNPACKED_BYTES = 64 << 20
_SAMPLES = 4
_SAMPLE_BYTES = 4096
#: Images, archives and most weights shrink by less, and would only cost time.
_WORTH_IT = 0.85


class Packed(Message):
    """Parts of these sizes, one after the other. With `zstd`, the body is compressed as a whole."""

    sizes: list[int]
    zstd: bool = False
    body: Body = b""

    def parts(self) -> list[memoryview]:
        body = self.body
        if self.zstd:
            if not 0 <= sum(self.sizes) <= MAX_UNPACKED_BYTES:
                raise ProtocolError("A compressed message is larger than any that we send.")
            try:
                # Unlike `decompress`, this does not believe the size that the data claims for itself.
                body = zstandard.ZstdDecompressor().stream_reader(bytes(body)).read(sum(self.sizes))
            except zstandard.ZstdError:
                raise ProtocolError("A compressed message is damaged.") from None
        return split_body(body, self.sizes)


def join(parts: Sequence[Buffer]) -> Packed:
    """Without compression."""
    return Packed([len(part) for part in parts], body=b"".join(parts))


def pack(parts: Sequence[Buffer]) -> Packed:
    body = parts[0] if len(parts) == 1 else b"".join(parts)
    compressor = zstandard.ZstdCompressor(level=1)
    step = max(len(body) // _SAMPLES, _SAMPLE_BYTES)
    sample = b"".join(body[start : start + _SAMPLE_BYTES] for start in range(0, len(body), step))
    pays = len(compressor.compress(sample)) < _WORTH_IT * len(sample)
    return Packed([len(part) for part in parts], pays, compressor.compress(body) if pays else body)
