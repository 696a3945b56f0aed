"""The list of the files in one pack of a checkpoint. It may come from a stranger's box, so reading checks it."""

from __future__ import annotations

import json
from collections.abc import Iterable, Iterator
from typing import Annotated, Literal, NamedTuple

import msgspec

from ...model.errors import Damaged
from .manifest import CHUNK_BYTES, Blob, Pack
from .store import Store

MOST_LISTING_BYTES = 64 << 20


class Entry(msgspec.Struct, frozen=True, array_like=True):
    """One of the box's own files, or something that the box came with and a cell removed."""

    name: str
    kind: Literal["file", "folder", "link", "removed"]
    mode: Annotated[int, msgspec.Meta(ge=0, le=0o7777)] = 0
    mtime_ns: Annotated[int, msgspec.Meta(ge=-(2**63), le=2**63 - 1)] = 0
    size: Annotated[int, msgspec.Meta(ge=0)] = 0
    #: Of a link. One that is absolute is written as a name is.
    target: str = ""
    is_absolute: bool = False
    #: The box came with something of this name.
    replaces: bool = False


class Packed(NamedTuple):
    """An entry, and where its content is: all of a blob if it fills a chunk, and otherwise a part of one."""

    entry: Entry
    blob: Blob
    offset: int


def encode(entries: Iterable[Entry]) -> bytes:
    return json.dumps(msgspec.to_builtins(list(entries)), separators=(",", ":")).encode()


def read(pack: Pack, store: Store) -> list[Packed]:
    found = []
    large = iter(pack.large)
    offset = 0
    try:
        if pack.listing.size > MOST_LISTING_BYTES:
            raise ValueError
        # msgspec's parser refuses the lone surrogates that a name may hold.
        for entry in msgspec.convert(json.loads(b"".join(map(store.get, pack.listing.chunks))), list[Entry]):
            is_large = entry.size >= CHUNK_BYTES
            one = Packed(entry, next(large), 0) if is_large else Packed(entry, pack.small, offset)
            offset += 0 if is_large else entry.size
            leads_somewhere = "\0" not in entry.target and (is_anchored(entry.target) or not entry.is_absolute)
            if not is_name(entry.name) or not leads_somewhere or one.offset + entry.size > one.blob.size:
                raise ValueError
            found.append(one)
    except (msgspec.ValidationError, ValueError, StopIteration, RecursionError):
        raise Damaged("The checkpoint's list of files is damaged. Restore an earlier one.") from None
    return found


def is_anchored(text: str) -> bool:
    """A name starts at the root, at `~`, or at a dot for the synced folder and another for each folder above that."""
    anchor = text.partition("/")[0]
    return anchor == "~" or not anchor.strip(".")


def is_name(text: str) -> bool:
    names = text.split("/")[1:]
    return is_anchored(text) and bool(names) and "\0" not in text and {"", ".", ".."}.isdisjoint(names)


def is_within(name: str, top: str) -> bool:
    return name == top or name.startswith(top + "/")


def shown(name: str) -> str:
    """As a user would write it in the synced folder."""
    anchor, _, rest = name.partition("/")
    return "../" * (len(anchor) - 1) + rest if rest and set(anchor) == {"."} else name


def name_from(path: str) -> str:
    """The reverse of `shown`, for a path in its normal form."""
    names = path.split("/")
    ups = names.count("..")
    return path if names[0] in ("~", "") else "/".join(["." * (ups + 1), *names[ups:]])


class ContentReader:
    """Reads the content of entries, and each chunk once if they come in order."""

    def __init__(self, store: Store) -> None:
        self._store = store
        self._last = ("", b"")

    def pieces(self, one: Packed) -> Iterator[bytes]:
        start = one.offset
        end = start + one.entry.size
        while start < end:
            index, inside = divmod(start, CHUNK_BYTES)
            digest = one.blob.chunks[index]
            if digest != self._last[0]:
                self._last = (digest, self._store.get(digest))
            piece = self._last[1][inside : inside + end - start]
            if not piece:
                raise Damaged("A file of the checkpoint is shorter than its list says. Restore an earlier one.")
            start += len(piece)
            yield piece
