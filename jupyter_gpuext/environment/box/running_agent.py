"""Checks on, interrupts or stops the agent that runs on a box, whichever release that agent is from.

This runs as a script in the box's root, and imports nothing of ours. It relies only on what every release keeps: the
agent's command line, two of its files, and that SIGTERM makes it save the variables and exit once no cell is cut short.
"""

from __future__ import annotations

import contextlib
import json
import os
import signal
import sys
import time
from pathlib import Path

import psutil

STATE = Path("state")
#: The kernel and its children are at work if they use more of a core than this, for so long.
CPU_SHARE = 0.1
SAMPLE_S = 1
SAVE_S = 900


def find() -> psutil.Process | None:
    for process in psutil.process_iter():
        with contextlib.suppress(psutil.Error, OSError):
            if process.cmdline()[-2:] == ["jupyter_gpuext.agent", "serve"] and STATE.samefile(process.cwd()):
                return process
    return None


def is_busy(agent: psutil.Process) -> bool:
    """A `resumable` loop does not count, since it saves on SIGTERM and goes on under the next agent."""
    with contextlib.suppress(FileNotFoundError, ValueError):
        cell, progress = json.loads((STATE / "cell").read_bytes().partition(b"\n")[0])
        if progress == "running":
            loop = STATE / "loop-request"
            return not (loop.exists() and cell.encode() in loop.read_bytes())
    before_s = _cpu_s(agent)
    time.sleep(SAMPLE_S)
    return _cpu_s(agent) - before_s > CPU_SHARE * SAMPLE_S


def interrupt(agent: psutil.Process) -> None:
    for child in agent.children():
        with contextlib.suppress(psutil.Error, OSError):
            if any(word.startswith("jupyter_gpuext.agent.kernel") for word in child.cmdline()):
                os.killpg(child.pid, signal.SIGINT)


def stop(agent: psutil.Process) -> None:
    """The signal is repeated, since an agent forgets one after a while."""
    deadline = time.monotonic() + SAVE_S
    with contextlib.suppress(psutil.NoSuchProcess):
        while agent.status() != psutil.STATUS_ZOMBIE:
            if time.monotonic() > deadline:
                sys.exit("the earlier release's agent has not saved the variables, and is left running")
            agent.terminate()
            time.sleep(0.2)


def _cpu_s(agent: psutil.Process) -> float:
    """A process that a cell left in the background has lost its parent, but ends with the kernel's process group."""
    descendants = {process.pid for process in agent.children(recursive=True)}
    total_s = 0.0
    for process in psutil.process_iter():
        with contextlib.suppress(psutil.Error, OSError):
            if process.pid in descendants or os.getpgid(process.pid) in descendants:
                total_s += sum(process.cpu_times()[:4])
    return total_s


def main(verb: str) -> None:
    agent = find()
    if not agent:
        return
    if verb == "stop":
        stop(agent)
        return
    if verb == "interrupt":
        interrupt(agent)
    if is_busy(agent):
        print("gpuext:busy=yes")


if __name__ == "__main__":
    main(sys.argv[1])
