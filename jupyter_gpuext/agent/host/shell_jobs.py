"""What was started from `shell`. It is known by a variable that it inherits, so also once its terminal has gone."""

from __future__ import annotations

import contextlib
import itertools
import re
import secrets
import shlex
import signal
from pathlib import Path

import psutil

from ...model.api import Job
from . import processes
from .processes import FROM_SHELL

_IN_TERMINAL = "1"


def mark(command: str | None) -> str:
    """The variable's value: for a command, an id and its name."""
    return f"{secrets.token_hex(4)} {_name(command)}" if command else _IN_TERMINAL


def jobs(own: list[psutil.Process]) -> list[Job]:
    marked = _by_mark(own)
    in_terminals = processes.described(marked.pop(_IN_TERMINAL, []))
    commands = [Job("shell", mark.partition(" ")[2], group[0].pid) for mark, group in marked.items()]
    return commands + [Job("terminal", one.name, one.pid) for one in in_terminals if one.is_job]


def interrupt(box_id: str) -> list[str]:
    """Every process of every command, as Ctrl+C would. Returns the commands' names."""
    marked = _by_mark(processes.of_user(box_id))
    marked.pop(_IN_TERMINAL, None)
    for group in marked.values():
        # A shell has what follows `&` ignore SIGINT. So do some pools' workers, which are left to their parent.
        is_deaf = all(map(_ignores_interrupts, group))
        for process in group:
            with contextlib.suppress(psutil.Error):
                process.send_signal(signal.SIGTERM if is_deaf else signal.SIGINT)
    return [mark.partition(" ")[2] for mark in marked]


def _name(command: str) -> str:
    try:
        words = shlex.split(command)
    except ValueError:
        words = command.split()
    # A variable's value may be a secret, and a wrapper says nothing.
    words = list(itertools.dropwhile(re.compile(r"\w+=|(env|nohup|exec|time|setsid)$").match, words))
    return processes.name_of_command([word.strip("(;&") for word in words] or ["sh"])


def _by_mark(own: list[psutil.Process]) -> dict[str, list[psutil.Process]]:
    marked: dict[str, list[psutil.Process]] = {}
    for process in own:
        with contextlib.suppress(psutil.Error, OSError):
            if found := process.environ().get(FROM_SHELL):
                marked.setdefault(found, []).append(process)
    return marked


def _ignores_interrupts(process: psutil.Process) -> bool:
    with contextlib.suppress(OSError):
        if ignored := re.search(rb"^SigIgn:\s*(\w+)", Path(f"/proc/{process.pid}/status").read_bytes(), re.MULTILINE):
            return bool(int(ignored[1], 16) >> (signal.SIGINT - 1) & 1)
    return False
