"""The hub's calls that make the laptop's paths work on a box, and that copy what `--include` names."""

from __future__ import annotations

from .messages import HubCall, Message
from .packing import Packed


class Place(Message):
    """The project or an included path, and the paths that are to lead to the box's copy of it."""

    #: On the laptop, with the inode that it has there.
    path: str
    inode: int
    #: Each is absolute, or begins with `~/`, or is relative to the project and begins with `../`.
    names: list[str]
    #: Of an included path: where its copy lies among the included files.
    copy: str = ""


class Placed(Message):
    """What came of `SetPlaces`."""

    folder: str
    home: str
    #: The paths of those places that the box sees on the laptop's own disk.
    shared: list[str]
    #: The names at which the box has something else.
    taken: list[str]


class SetPlaces(HubCall[Placed], tag="paths.set"):
    """Has the box keep these links, and no others."""

    places: list[Place]
    #: A file of the hub's, with its inode and time. A box that has it shares the laptop's home folder.
    witness: tuple[str, int, int]
    #: The project's paths on the session's earlier boxes, which variables and files may hold.
    earlier: list[str]


class Item(Message, array_like=True):
    """An included file, folder or link."""

    #: -1 for a folder or a link.
    size: int = -1
    mtime_ns: int = 0
    can_run: bool = False
    link: str = ""


class Included(Message):
    """The included files that the box has as they were sent."""

    items: dict[str, Item]
    #: Where in the project it has put those that were written on the box.
    moved: list[str]


class CheckIncluded(HubCall[Included], tag="included.check"):
    """Has the box compare its included files with what it was sent."""


class StageIncluded(HubCall[None], tag="included.stage"):
    """Pieces of files, each with its file's path and its offset. They take effect with `PutIncluded`."""

    pieces: list[tuple[str, int]]
    contents: Packed


class PutIncluded(HubCall[None], tag="included.put"):
    """Removes included paths, and then puts these in place."""

    removed: list[str]
    items: dict[str, Item]
