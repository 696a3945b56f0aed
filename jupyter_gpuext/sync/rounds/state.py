"""The state that the two directions and the engine share."""

from __future__ import annotations

import asyncio
from dataclasses import dataclass, field

from ...link.tasks import Changes, Tasks
from ...link.window import Window
from ..agreed import Agreed


@dataclass
class SyncState:
    """The agreed state, the paths that still differ, and the locks and tasks of one sync."""

    agreed: Agreed
    window: Window
    #: Paths on which the agreed state and the two sides may differ.
    unsettled: set[str] = field(default_factory=set)
    #: The modification time that each folder is to have: the one that a side reported last.
    folder_times: dict[str, int] = field(default_factory=dict)
    #: Held from a look until its plan is made, and while a large set is put in place.
    view_lock: asyncio.Lock = field(default_factory=asyncio.Lock)
    changes: Changes = field(default_factory=Changes)
    tasks: Tasks = field(default_factory=Tasks)
    #: Whether the last plan is known to be out of date.
    needs_plan: bool = False
