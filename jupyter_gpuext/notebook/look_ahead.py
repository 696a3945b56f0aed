"""Which of the requests that wait in the laptop's kernel can go to the box ahead of their turn. No I/O."""

from __future__ import annotations

import re
from collections.abc import Callable
from dataclasses import dataclass, field

from ..protocol import jupyter
from ..protocol.from_client import Ending
from .kernel_internals import Message
from .segments import Segment

#: The laptop can answer these, so they hold up no cell.
LOOK_UPS = ("complete_request", "inspect_request", "comm_info_request")
_HARMLESS = (*LOOK_UPS, "kernel_info_request", "history_request", "is_complete_request")
_ENDING = re.compile(r"\s*get_ipython\(\)\.run_line_magic\('gpu', '(sleep|down)( +(--yes|-y))? *'\)\s*")


@dataclass
class Plan:
    """What to do with the requests behind the running cell."""

    #: Each with the code that is the box's.
    for_box: list[tuple[Message, str]] = field(default_factory=list)
    #: The cells that wait on the laptop, for a cell that runs there.
    held: list[Message] = field(default_factory=list)
    #: The verb that comes right after the last of the box's code.
    ending: Ending | None = None


def plan(rest: list[Segment], waiting: list[Message], parts_of: Callable[[str], list[Segment]]) -> Plan:
    """`rest` is what is left of the running cell after its part on the box. A `%%local` cell has no parts."""
    found = Plan(ending=_ending(rest))
    is_held = bool(rest)
    for message in waiting:
        kind = message["header"]["msg_type"]
        if kind != "execute_request" or not jupyter.is_by_user(message["content"]):
            is_held |= kind not in _HARMLESS
            continue
        parts = [] if is_held else parts_of(message["content"]["code"])
        if parts and not parts[0].is_command:
            found.for_box.append((message, parts[0].code))
            found.ending = _ending(parts[1:])
            is_held = len(parts) > 1
            continue
        if ending := _ending(parts):
            found.ending = ending
        else:
            found.held.append(message)
        is_held = True
    return found


def _ending(parts: list[Segment]) -> Ending | None:
    code = re.sub(r"(?m)^\s*#.*$", "", parts[0].code) if parts and parts[0].is_command else ""
    match = _ENDING.fullmatch(code)
    return None if not match else "sleep" if match[1] == "sleep" else "down"
