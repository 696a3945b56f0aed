"""Brings a machine in line with the hub's list of the sessions that share it."""

from __future__ import annotations

import contextlib
import json
import shutil
import subprocess
import sys
from pathlib import Path

import msgspec

from ... import sharers
from ...model.box_files import AGENT_LOCK, AGENT_PID, MACHINE_FILE, SHARERS_FILE, UNLINK_SCRIPT
from ...model.guard import GUARD_FOLDER, Sharer, SharerList
from ...system import box_processes, end_processes, write_atomically, write_marker
from ..host.hand_over import hand_over_links
from ..layout import ALLOCATION_SOCKET, CLAIM, REMOVED, Layout

#: What the guard, a job or a pod still needs when the session for which the machine was got has left it.
_NEEDED = frozenset(("state", "env", "conda", "code", "tools"))
_NEEDED_STATE = frozenset(
    (GUARD_FOLDER, "packages", SHARERS_FILE, AGENT_PID, ALLOCATION_SOCKET, CLAIM, "agent.log", REMOVED)
)
LEAVE = b"leave\n"
LEAVING_S = 20


def settle(layout: Layout, wanted: SharerList) -> None:
    """It bears being repeated."""
    before = sharers.listed()
    if before is None:
        before = [Sharer(layout.box_id, str(layout.state.parent), is_awake=True)]
    awake = {one.box for one in wanted.sharers if one.is_awake}
    write_atomically(Path(SHARERS_FILE), msgspec.json.encode(before))
    for one in before:
        if one.is_awake and one.box not in awake:
            _end(layout, one)
    for one in wanted.removed:
        _remove(one)
    stayed = {one.box for one in before if one.is_awake}
    for one in wanted.sharers:
        state = sharers.state_of(one)
        if one.is_new and one.box not in stayed:
            if _box_in(state) not in (None, one.box):  # left by an earlier stay of that session
                _remove(one, is_leaving=False)
            state.mkdir(parents=True, exist_ok=True)
        if one.is_awake and one.box not in stayed and state.is_dir():
            (state / MACHINE_FILE).write_text(json.dumps(str(layout.state)))
    write_atomically(Path(SHARERS_FILE), msgspec.json.encode(wanted.sharers), durable=True)


def _box_in(state: Path) -> str | None:
    with contextlib.suppress(OSError, ValueError):
        return str(json.loads((state.absolute().parent / "code" / "plan.json").read_text())["box"])
    return None


def _end(layout: Layout, sharer: Sharer) -> None:
    state = sharers.state_of(sharer)
    (state / AGENT_LOCK).unlink(missing_ok=True)  # or the guard would start that agent again
    if state == sharers.OWN and layout.own_way:  # the job or the pod would end with that agent
        with contextlib.suppress(OSError), sharers.connect(state, ALLOCATION_SOCKET, LEAVING_S) as holder:
            holder.sendall(LEAVE)
            holder.recv(1)
    end_processes(box_processes(sharer.box))
    hand_over_links(state.absolute().parent)
    subprocess.run(["sh", state / UNLINK_SCRIPT], capture_output=True)


def _remove(sharer: Sharer, *, is_leaving: bool = True) -> None:
    state = sharers.state_of(sharer)
    root = state.absolute().parent
    if state != sharers.OWN:
        paths = [root] if root.name.startswith("gpuext-") else []
    else:
        if is_leaving:
            write_marker(state / REMOVED, sharer.box)
        paths = [one for one in root.iterdir() if one.name not in _NEEDED]
        paths += [one for one in state.iterdir() if one.name not in _NEEDED_STATE]
    for path in paths:
        if path.is_dir() and not path.is_symlink():
            shutil.rmtree(path, ignore_errors=True)
        else:
            path.unlink(missing_ok=True)


if __name__ == "__main__":
    settle(Layout(), msgspec.json.decode(sys.stdin.buffer.read(), type=SharerList))
