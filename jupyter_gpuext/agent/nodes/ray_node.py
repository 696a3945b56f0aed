"""Start this node's part of the group's Ray cluster, with the Ray of the box's own environment."""

from __future__ import annotations

import asyncio
import contextlib
import importlib.util
import sys
import tempfile
from pathlib import Path

import psutil

from ...environment.box import box_root
from ...link.tasks import within
from ...model.roster import Roster
from ...model.text import last_lines
from ...system import box_processes, end_processes, private_dir, private_opener
from ..host import cgroup
from ..host.machine import is_of_ray
from ..layout import Layout
from . import calls

START_S = 300


class RayNode:
    """This node's Ray processes."""

    def __init__(self, layout: Layout, roster: Roster) -> None:
        self._layout = layout
        self._roster = roster
        self._rank = roster.rank_of(layout.box_id)
        self._token_file = layout.state / "ray-token"
        self._log = layout.state / "ray.log"
        self._lock = asyncio.Lock()
        with open(self._token_file, "w", opener=private_opener) as file:
            file.write(roster.token)

    @property
    def is_wanted(self) -> bool:
        return "ray" in box_root.recipe().requirements or importlib.util.find_spec("ray") is not None

    def environ(self) -> dict[str, str]:
        """For every process of the box."""
        return {
            "GPUEXT_NODES": str(len(self._roster.members)),
            "GPUEXT_NODE_RANK": str(self._rank),
            "RAY_ADDRESS": self._address,
            "RAY_AUTH_MODE": "token",
            "RAY_AUTH_TOKEN_PATH": str(self._token_file),
            "RAY_USAGE_STATS_ENABLED": "0",
            # Off, Ray takes loopback for its address, and does not probe a public one to learn it.
            "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": str(int(not self._roster.is_on_one_machine)),
        }

    def close(self) -> None:
        end_processes(self._processes(), grace_s=0.5)

    async def start(self) -> str | None:
        """Returns why it does not run, if so."""
        async with self._lock:
            if "raylet" in map(_name, await asyncio.to_thread(self._processes)):
                return None
            if self._rank and await asyncio.to_thread(self._start_head):
                return "the head's Ray does not run"
            await asyncio.to_thread(self.close)
            with open(self._log, "wb") as log:
                argv = [sys.executable, str(Path(__file__).with_name("ray_start.py")), *self._arguments()]
                process = await asyncio.create_subprocess_exec(
                    *argv, stdin=asyncio.subprocess.DEVNULL, stdout=log, stderr=log, cwd=self._layout.folder
                )
            try:
                status = await within(process.wait(), START_S)
            except asyncio.TimeoutError:
                process.kill()
                return f"it did not start within {START_S} seconds"
            return last_lines(self._log.read_text(errors="replace"), 2) or "it ended" if status else None

    @property
    def _address(self) -> str:
        return f"{self._roster.members[0].address}:{self._roster.ray_port}"

    def _start_head(self) -> bool:
        """Returns whether that failed."""
        with contextlib.suppress(Exception):
            return calls.ask(self._roster, self._roster.members[0], "ray")["problem"] is not None
        return True

    def _arguments(self) -> list[str]:
        own = [self._roster.members[self._rank].address, "--min-worker-port=0", "--max-worker-port=0"]
        own.append(f"--temp-dir={self._own_folder()}")
        if self._roster.is_on_one_machine:  # each node would otherwise set aside a third of the memory
            own.append(f"--object-store-memory={cgroup.memory()[1] // 5 // len(self._roster.members)}")
        if self._rank:
            return [*own, f"--address={self._address}"]
        return [*own, "--head", f"--port={self._roster.ray_port}", "--include-dashboard=false"]

    def _own_folder(self) -> Path:
        """In its usual one, Ray would note the cluster for every later `ray.init()` on this machine."""
        link = Path(tempfile.mkdtemp(prefix="gpuext-", dir="/tmp"), "ray")  # its sockets' names take 70 of 100 bytes
        link.symlink_to(private_dir(self._layout.state / "ray"))
        return link

    def _processes(self) -> list[psutil.Process]:
        found = []
        for process in box_processes(self._layout.box_id):
            with contextlib.suppress(psutil.Error):
                found += [process] * is_of_ray(process)
        return found


def _name(process: psutil.Process) -> str:
    with contextlib.suppress(psutil.Error):
        return process.name()
    return ""
