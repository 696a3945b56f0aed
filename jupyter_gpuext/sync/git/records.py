"""All that the box is told of the repositories, as records, so that only those which changed need travel."""

from __future__ import annotations

import re
from collections.abc import Iterator, Mapping
from itertools import chain
from typing import NamedTuple

from blake3 import blake3

from ...protocol.packing import Packed, pack
from .program import bytes_of, text_of

BATCH_BYTES = 1 << 20
_HEADER = re.compile(rb"([^\0]*)\0" * 4)
#: The repository that holds the folder. One inside it is named by its path in the folder.
OUTER = "."

#: `ABOUT` is a JSON `About`. `FILE` lies in `.git`, and `RULES` is a `.gitignore` or `.gitattributes` above the folder.
ABOUT = "about"
FILE = "file"
RULES = "rules"
#: By id. `OBJECT` is whole, with git's header. Of an `ANCESTOR` there are its time and its parents, and of a `TAG` its
#: time, its name and its commit.
OBJECT = "object"
ANCESTOR = "ancestor"
TAG = "tag"
#: By path. An `ENTRY` has a line of mode, id and stage for each stage. `BLOBS` are the ids whose content the box may
#: have, and empty for just the entry's.
ENTRY = "entry"
MARK = "mark"
BLOBS = "blobs"
#: Marks. The box cannot compare a file that it lacks or cannot filter, so it is told how that is on the laptop.
UNCHANGED = b"unchanged"
CHANGED_AT_HOME = b"changed"
INTENDED = b"intended"
#: With its size. It counts as unchanged until it changes on the box.
FILTERED = b"filtered "


class Key(NamedTuple):
    """The name of one record."""

    repository: str
    kind: str
    name: str = ""


Records = dict[Key, bytes]


class About(NamedTuple):
    """A repository's format and head, and why git may not work in its copy."""

    #: The folder's path in the repository, if that is the outer one.
    prefix: str = ""
    algorithm: str = "sha1"
    head: str = ""
    #: Why it could not be read, or else why `git clean` might remove more on the box than on the laptop.
    unreadable: str = ""
    unsafe_to_clean: str = ""


def digest_of(records: Mapping[Key, bytes]) -> str:
    digest = blake3()
    for key in sorted(records):
        digest.update(_encode(key, records[key]))
    return digest.hexdigest(16)


def batches(old: Mapping[Key, bytes], new: Mapping[Key, bytes]) -> Iterator[Packed]:
    """What makes `new` of `old`, in at least one batch."""
    removed = (_encode(key, None) for key in old if key not in new)
    batch = bytearray()
    for record in chain(removed, (_encode(key, value) for key, value in new.items() if old.get(key) != value)):
        if len(batch) > BATCH_BYTES:
            yield pack([batch])
            batch = bytearray()
        batch += record
    yield pack([batch])


def take_batch(batch: Packed, records: Records) -> None:
    data = bytes(batch.parts()[0])
    start = 0
    while header := _HEADER.match(data, start):
        *names, size = map(text_of, header.groups())
        start = header.end() + int(size or 0)
        if size:
            records[Key(*names)] = data[header.end() : start]
        else:
            records.pop(Key(*names), None)


def _encode(key: Key, value: bytes | None) -> bytes:
    return bytes_of("\0".join((*key, "" if value is None else str(len(value)), ""))) + (value or b"")
