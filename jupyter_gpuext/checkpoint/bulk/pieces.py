"""A stored piece of a large collection."""

from __future__ import annotations

from ..buffers import OutOfBand
from ..storage.manifest import Blob


class PickledBlob(Blob):
    """It always travels, as a pickle does: a set-up cell may make the same objects in another order, as from a set."""

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Blob) and (self.size, self.chunks) == (other.size, other.chunks)


def stand_in(blob: Blob) -> OutOfBand:
    """For a blob that is complete."""
    piece = PickledBlob(blob.size, blob.chunks)
    return OutOfBand(lambda _: piece)
