"""Why a path is not in sync, in the words that the user reads."""

from __future__ import annotations

CHANGED = "it is still changing"
UNREAD = "it is being read"
BEING_WRITTEN = "it is still being written"
UNCLOSED = "a program has it open, and it is whole only once that has closed it"
HELD_OPEN = "a program has the other copy open for writing"
ON_ITS_WAY = "it is on its way home"
NOT_EMPTY = "the folder holds other files"
ENVIRONMENT = "it is a Python environment"
SPECIAL = "it is a socket, pipe or device"
OUTSIDE = "it is a link to a place outside the folder"
BEHIND_LINK = "it lies behind a symbolic link"
IN_THE_WAY = "something that is ignored has its name"
PART_OF_DATABASE = "a database has side files of that name"
FORBIDDEN = "this system does not allow the name"
DISK_FULL = "the disk is too full"
DELETION_PAUSED = "the box deleted it with many others, and `sync` asks whether to follow"

#: These pass by themselves.
PASSING = (CHANGED, UNREAD, BEING_WRITTEN)
#: These leave no content behind on the box.
HARMLESS = (ENVIRONMENT, SPECIAL, OUTSIDE)


class Skip(OSError):
    """The error that leaves one path as it is, with one of the reasons above."""

    def __init__(self, reason: str) -> None:
        super().__init__(0, reason)


def reason_for(error: OSError) -> str:
    return str(error.strerror or error)
