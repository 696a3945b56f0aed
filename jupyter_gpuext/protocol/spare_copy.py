"""The hub's calls that leave a copy of the project's files on a volume or in a bucket, for the next box."""

from __future__ import annotations

from .entries import Entry
from .messages import HubCall, Message


class Pack(Message, array_like=True):
    """Pieces of files, one after the other, each as its path, offset and size."""

    #: A signed URL, or a path on the box.
    place: str
    pieces: list[tuple[str, int, int]]


class PutPacks(HubCall[None], tag="spare.put"):
    """Has the box store these packs of its own files."""

    packs: list[Pack]
    headers: dict[str, str]


class GetPacks(HubCall[None], tag="spare.get"):
    """Has the box fetch these packs. One that is missing is passed over."""

    packs: list[Pack]


class CopyFiles(HubCall[None], tag="spare.copy"):
    """Has the box fetch these files from another session's folder on the same machine."""

    folder: str
    paths: list[str]


class Fetched(Message):
    """The files that did not come back as they were."""

    failed: list[str]


class PlaceFetched(HubCall[Fetched], tag="spare.place"):
    """Puts fetched files in the folder, if they have these entries and nothing is there yet."""

    files: dict[str, Entry]
    #: The laptop's times of their folders.
    folder_times: dict[str, int]


class PrunePacks(HubCall[None], tag="spare.prune"):
    """Removes all other packs from this folder of a volume, and the folder if none is to stay."""

    folder: str
    keep: list[str]
