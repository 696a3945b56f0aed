"""What the agent and the `git` command share. The command starts often, so this imports little."""

from __future__ import annotations

import os
from typing import NamedTuple

#: In the agent's state. A command sends its verb, and gets JSON once the laptop has confirmed the copies or cannot.
SOCKET = "git.sock"
UNCONFIRMED = "the laptop has not confirmed which files are tracked"
#: In a copy. `index` is locked, so that only our command writes an index: this one, which is the laptop's as it is.
FACTS_FILE = "facts.json"
OWN_INDEX = "own-index"


class Facts(NamedTuple):
    """What the `git` command must know of a copy."""

    top: str
    head: str
    #: The mode of each file that stays on the laptop, and has a change there that is not staged.
    changed_at_home: dict[str, str]
    #: The stamp with which each file that needs a filter is unchanged.
    filtered: dict[str, list[int]]


def stamp(file: os.PathLike[str] | str) -> list[int]:
    try:
        info = os.lstat(file)
    except OSError:
        return [0, 0]
    return [info.st_size, info.st_mtime_ns]


def find_git(own: str) -> str | None:
    """The real one, behind our own on the PATH."""
    for folder in os.get_exec_path():
        file = os.path.join(folder, "git")
        if os.path.isfile(file) and os.access(file, os.X_OK) and os.path.realpath(file) != os.path.realpath(own):
            return os.path.abspath(file)
    return None
