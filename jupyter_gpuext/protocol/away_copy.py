"""The copy of its work that a box writes to a bucket or a volume while the hub is away.

It is a few numbered files. File 0 is the `Index`, and the others are packs: chunks, one after the other.
"""

from __future__ import annotations

from typing import Annotated

from msgspec import Meta

from .checkpoints import EncodedManifest
from .messages import Body, HubCall, Message
from .notes import State

FORMAT_VERSION = 1
PACKS = 63
MAX_INDEX_BYTES = 256 << 20

Size = Annotated[int, Meta(ge=0)]
#: Chunks, as the digest and the size of each.
Chunks = list[tuple[Annotated[str, Meta(pattern=r"^[0-9a-f]{64}\Z")], Annotated[int, Meta(gt=0, le=1 << 20)]]]


class StoredFile(Message):
    """A file of the project."""

    chunks: Chunks
    mtime_ns: Annotated[int, Meta(ge=0, lt=1 << 62)]
    executable: bool


class Index(Message):
    """What the packs hold. It is written after them, and its body is the checkpoint's manifest, if there is one."""

    version: int
    #: That of the last `WorkIsStored`. An index from before a later one is out of date.
    round: int
    state: State
    files: dict[str, StoredFile]
    #: The files that have changed, and are not in it.
    left_out: list[str]
    journal: Annotated[str, Meta(pattern=r"^[0-9a-f]{1,32}\Z")]
    #: The records that no notebook has shown, as one `Piece` each.
    output: Chunks
    packs: dict[Annotated[str, Meta(pattern=r"^[1-9][0-9]?\Z")], Chunks]
    body: Body = b""


class AllowCopy(HubCall[None], tag="away.allow"):
    """Where the box may write each file: signed URLs, or paths on a volume."""

    places: list[str]
    headers: dict[str, str]


class WorkIsStored(HubCall[None], tag="away.stored"):
    """The hub has the box's work, so an earlier copy can go. A later one needs no chunk of `checkpoint`."""

    round: int
    checkpoint: str | None


class ReadIndex(HubCall[EncodedManifest], tag="away.read"):
    """Asks for the index that another box has left in this folder of the volume. Its body is empty if there is none."""

    folder: str


class RemoveCopy(HubCall[None], tag="away.remove"):
    """Removes such a folder."""

    folder: str
