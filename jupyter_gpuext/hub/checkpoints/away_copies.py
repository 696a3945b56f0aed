"""What the hub remembers of the copies that boxes write while it is away, and what it tells a later laptop."""

from __future__ import annotations

import contextlib
import json
from pathlib import Path

import msgspec

from ...model.errors import Damaged, newer_format
from ...protocol import away_copy
from ...protocol.messages import decode
from ...system import write_atomically

FORMAT_VERSION = 1
#: The key of a file in the bucket, and the offset and the size of a chunk in it.
Located = dict[str, tuple[str, int, int]]


class Writer(msgspec.Struct):
    """A box that was allowed to write."""

    #: The bucket's address, or the folder on the volume.
    place: str
    #: Its folder in a bucket. A box that starts again gets another, as checkpoints may need what is in this one.
    folder: str
    #: An index from an earlier round is out of date.
    round: int = 0
    #: The session's checkpoint in that round, or when the box was lost.
    head: str | None = None
    #: It went without handing its work over.
    is_lost: bool = False

    @property
    def is_in_bucket(self) -> bool:
        return "://" in self.place


class AwayCopies(msgspec.Struct):
    """A session's `away.json`."""

    version: int = FORMAT_VERSION
    #: By box, those whose copy has not been looked at.
    writers: dict[str, Writer] = {}
    #: Chunks of its checkpoints that are not under their own name in the session's part of the bucket.
    located: Located = {}

    @classmethod
    def read(cls, session_dir: Path) -> AwayCopies:
        with contextlib.suppress(OSError, msgspec.DecodeError):
            return msgspec.json.decode((session_dir / "away.json").read_bytes(), type=cls)
        return cls()

    def write(self, session_dir: Path) -> None:
        write_atomically(session_dir / "away.json", msgspec.json.encode(self), durable=True)


class Description(msgspec.Struct):
    """`session.json` in the bucket: all that a laptop with no state needs to go on with the session."""

    version: int
    name: str
    time: float
    #: Its last box, that box's folder, and the round from which the copy there counts.
    box: str
    folder: str
    round: int
    #: The newest checkpoint that the hub has stored there.
    manifest: str | None
    located: Located
    #: The packages that cells have installed, as `additions.json` has them.
    additions: str | None

    def encode(self) -> bytes:
        return json.dumps(msgspec.to_builtins(self)).encode()

    @classmethod
    def decode(cls, data: bytes) -> Description:
        try:
            fields = json.loads(data)
            if fields["version"] != FORMAT_VERSION:
                raise newer_format("The session in the bucket", int(fields["version"]), FORMAT_VERSION)
            return msgspec.convert(fields, cls)
        except (ValueError, TypeError, KeyError, RecursionError, msgspec.ValidationError):
            raise Damaged("A session's description in the bucket is damaged. Restore it, or start anew.") from None


def read_index(data: bytes) -> away_copy.Index | None:
    """None where the box has written none."""
    if not data:
        return None
    index: away_copy.Index = decode(data, away_copy.Index)
    if index.version != away_copy.FORMAT_VERSION:
        raise newer_format("The box's copy", index.version, away_copy.FORMAT_VERSION)
    return index


def locate(index: away_copy.Index, folder: str) -> Located:
    found = {}
    for number, chunks in index.packs.items():
        offset = 0
        for digest, size in chunks:
            found[digest] = (f"{folder}/{number}", offset, size)
            offset += size
    return found
