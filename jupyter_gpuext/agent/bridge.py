"""What an SSH command runs: it copies bytes to and from the agent, and may die without harming it."""

from __future__ import annotations

import contextlib
import fcntl
import os
import socket
import sys
import time
from collections.abc import Callable

from .. import sharers
from ..environment.box import image_environ
from ..protocol import BULK_SOCKET, EXIT_GONE
from ..system import BOX_VARIABLE, is_alive, read_marker, spawn_detached
from .host import cgroup
from .layout import ALLOCATION_SOCKET, REMOVED, SOCKET, Layout
from .pipe import dial, join

START_TIMEOUT_S = 60


def connect(layout: Layout) -> None:
    if read_marker(layout.state / REMOVED) == layout.box_id:  # a new agent would pass for one with no variables
        sys.exit(EXIT_GONE)
    join(_wait_for(layout, SOCKET, lambda: _ask_job(layout)) if layout.is_job else _reach(layout, SOCKET))


def become_agent(layout: Layout) -> None:
    argv, environ = _agent(layout)
    os.execve(argv[0], argv, environ)


def start(layout: Layout) -> None:
    """It tries the bulk socket, since a connection to the main one takes the place of the hub's."""
    _reach(layout, BULK_SOCKET).close()


def _ask_job(layout: Layout) -> bool:
    """For a session that shares another's job: have that start our agent. It is asked again if it was not ready."""
    if layout.has_joined:
        with contextlib.suppress(OSError), sharers.connect(layout.machine, ALLOCATION_SOCKET, START_TIMEOUT_S) as job:
            job.sendall(os.fsencode(layout.state) + b"\n")
            job.recv(1)
    return True


def _reach(layout: Layout, address: str) -> socket.socket:
    """After a boot, the guard and a hub may both come to start the agent."""
    agent = dial(address)
    if agent:
        return agent
    with open(layout.state / "start.lock", "w") as lock:
        with contextlib.suppress(OSError):  # some network filesystems have no locks
            fcntl.flock(lock, fcntl.LOCK_EX)
        return dial(address) or _spawn(layout, address)


def _agent(layout: Layout) -> tuple[list[str], dict[str, str]]:
    inherited = image_environ.applied() if layout.plan["is_rented"] else os.environ
    path = _with_programs_below(layout, inherited.get("PATH", os.defpath))
    environ = {
        **(cgroup.thread_limits() if layout.plan["is_rented"] else {}),
        **{name: value for name, value in inherited.items() if not name.startswith("SSH_")},
        BOX_VARIABLE: layout.box_id,
        "VIRTUAL_ENV": str(layout.env),
        "PATH": f"{layout.env}/bin:{layout.conda}/bin:{path}",
    }
    # Names must mean the same as on the laptop, whatever the login's locale.
    return [str(layout.env / "bin" / "python"), "-X", "utf8", "-m", "jupyter_gpuext.agent", "serve"], environ


def _with_programs_below(layout: Layout, path: str) -> str:
    """Those of the Python that `--env` names, such as `torchrun`, as if its environment had been activated."""
    try:
        folder = os.fsdecode((layout.env / "programs-below").read_bytes())
    except FileNotFoundError:
        return path
    return path if folder in path.split(":") else f"{folder}:{path}"


def _spawn(layout: Layout, address: str) -> socket.socket:
    argv, environ = _agent(layout)
    pid = spawn_detached(argv, cwd=layout.state, log=layout.log, environ=environ)
    return _wait_for(layout, address, lambda: is_alive(pid))


def _wait_for(layout: Layout, address: str, may_come: Callable[[], bool]) -> socket.socket:
    deadline = time.monotonic() + START_TIMEOUT_S
    while not (agent := dial(address)):
        if not may_come() or time.monotonic() > deadline:
            sys.exit(f"the agent did not start: {layout.log.read_text(errors='replace')[-500:]}")
        time.sleep(0.01)
    return agent
