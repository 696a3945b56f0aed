"""On a box: the sessions that share the machine, and the way to their agents. It needs only the standard library.

The list lies in the state folder of the session for which the machine was got, and all of this runs in that folder.
"""

from __future__ import annotations

import contextlib
import json
import os
import socket
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

from .model.box_files import SHARERS_FILE
from .model.guard import AgentReport, Sharer, Terms, merged

SOCKET = "guard.sock"
OWN = Path()

Answer = dict[str, Any] | None


def listed() -> list[Sharer] | None:
    """None for a machine that has never been shared."""
    try:
        return [Sharer(**one) for one in json.loads(Path(SHARERS_FILE).read_text())]
    except FileNotFoundError:
        return None


def state_of(sharer: Sharer) -> Path:
    state = Path(sharer.root, "state").expanduser()
    return OWN if os.path.realpath(state) == os.getcwd() else state


def awake() -> list[Path]:
    """The state folders of the sessions that are on the machine now."""
    sharers = listed()
    return [OWN] if sharers is None else [state_of(one) for one in sharers if one.is_awake]


def ask_each(states: list[Path], ask: Callable[[Path], Answer]) -> dict[Path, Answer]:
    """Side by side, as each may take minutes to save."""
    if len(states) < 2:
        return {state: ask(state) for state in states}
    with ThreadPoolExecutor(len(states)) as pool:
        return dict(zip(states, pool.map(ask, states), strict=True))


def ask_agent(question: dict[str, Any], timeout_s: float, state: Path = OWN) -> Answer:
    with contextlib.suppress(OSError, ValueError), connect(state, SOCKET, timeout_s) as agent:
        agent.sendall(json.dumps(question).encode() + b"\n")
        with agent.makefile("rb") as lines:
            answer: Answer = json.loads(lines.readline())
            return answer
    return None


def connect(state: Path, name: str, timeout_s: float) -> socket.socket:
    """It goes through a descriptor of the folder, because a socket's path may have only about 100 bytes."""
    folder = os.open(state, os.O_RDONLY)
    with contextlib.closing(socket.socket(socket.AF_UNIX)) as unconnected:
        try:
            unconnected.settimeout(timeout_s)
            unconnected.connect(name if state == OWN else f"/proc/self/fd/{folder}/{name}")
            return unconnected.dup()
        finally:
            os.close(folder)


def read_report(answer: Answer) -> AgentReport:
    """An agent that gave no answer may hold any work."""
    return AgentReport(**{**answer, "terms": answer["terms"] and Terms(**answer["terms"])}) if answer else AgentReport()


def of_machine(reports: list[AgentReport]) -> AgentReport:
    """`reports` are those of the sessions that are awake."""
    return merged(reports, listed() or [])
