"""The commits and tags of which the box knows only the id, the time and the place in the history.

Git reads each through a replacement that holds no more than that, and names a tree that does not exist.
"""

from __future__ import annotations

import hashlib
import struct
import zlib
from collections.abc import Mapping

from .verbs import NEXT_STEP

_PACKED_AS = {"commit": 1, "tag": 4}


def replacements(
    ancestors: Mapping[str, bytes], tags: Mapping[str, bytes], algorithm: str
) -> tuple[bytes, dict[str, str]]:
    """A pack of them, and each one's id by the id that it replaces."""
    ids: dict[str, str] = {}
    packed: list[bytes] = []

    def add(id: str, kind: str, header: bytes) -> None:
        data = header + f"\nThis {kind} is on the laptop. {NEXT_STEP}\n\n{id}\n".encode()
        ids[id] = hashlib.new(algorithm, b"%s %d\0%s" % (kind.encode(), len(data), data)).hexdigest()
        packed.append(_pack_header(_PACKED_AS[kind], len(data)) + zlib.compress(data, 0))

    for id, record in ancestors.items():
        time, *parents = record.split()
        lines = [b"tree " + id[::-1].encode(), *(b"parent " + parent for parent in parents)]
        lines += [b"%s on the laptop <> %s +0000" % (role, time) for role in (b"author", b"committer")]
        add(id, "commit", b"\n".join(lines) + b"\n")
    for id, record in tags.items():
        time, commit, name = record.split(b" ", 2)
        add(id, "tag", b"object %s\ntype commit\ntag %s\ntagger on the laptop <> %s +0000\n" % (commit, name, time))
    pack = struct.pack("!4sII", b"PACK", 2, len(packed)) + b"".join(packed)
    return pack + hashlib.new(algorithm, pack).digest(), ids


def _pack_header(kind: int, size: int) -> bytes:
    header = [kind << 4 | size & 15]
    size = size >> 4
    while size:
        header[-1] |= 128
        header.append(size & 127)
        size >>= 7
    return bytes(header)
