"""The user's processes on the box: what they use, and what they are called."""

from __future__ import annotations

import contextlib
import itertools
import os
import re
from collections.abc import Collection
from dataclasses import dataclass, field

import psutil

from ...environment.box.box_root import BACKGROUND
from ...system import box_processes
from . import traffic
from .machine import is_of_ray

#: Set for whatever is started from `shell`. `shell_jobs.py` gives it its value.
FROM_SHELL = "GPUEXT_FROM_SHELL"
#: A process that does more than one of these is at work: a share of a core, and bytes a second.
CPU_SHARE = 0.1
DISK_RATE = 32_000
NETWORK_RATE = 8_000
_KERNEL = "jupyter_gpuext.agent.kernel.main"
_SCRIPT = "jupyter_gpuext.agent.script"
_OURS = ("jupyter_gpuext.agent", "jupyter_gpuext.guard")
_SHELL = re.compile(r"-?(ba|da|z|k|fi|tc|a)?sh")
_INTERPRETER = re.compile(rf"python[\d.]*|{_SHELL.pattern}|Rscript|julia|node|perl|ruby")
_OF_LIBRARY = re.compile(r"/(site|dist)-packages/|/lib/python|/bin/[^/.]*$|/\.[\w-]+-server/")


@dataclass
class Use:
    """The CPU time and the bytes that processes have used so far."""

    #: By process, with the children that it has reaped.
    cpu_s: dict[int, float] = field(default_factory=dict)
    disk: dict[int, int] = field(default_factory=dict)
    #: By process and socket.
    network: dict[tuple[int, int], int] = field(default_factory=dict)
    #: The kernel, and the time of those of its threads that serve requests.
    kernel: int | None = None
    serving_s: float = 0

    def since(self, before: Use) -> Use:
        return Use(
            {pid: count - before.cpu_s.get(pid, 0) for pid, count in self.cpu_s.items()},
            {pid: count - before.disk.get(pid, 0) for pid, count in self.disk.items()},
            {key: count - before.network.get(key, 0) for key, count in self.network.items()},
            self.kernel,
            self.serving_s - before.serving_s,
        )

    def without_serving(self) -> Use:
        """Without what the kernel spent on an editor's completions, or on our checkpoints."""
        cpu_s = {pid: count - self.serving_s * (pid == self.kernel) for pid, count in self.cpu_s.items()}
        return Use(cpu_s, {pid: count for pid, count in self.disk.items() if pid != self.kernel}, self.network)

    def of(self, pid: int) -> Use:
        network = {key: count for key, count in self.network.items() if key[0] == pid}
        return Use({pid: self.cpu_s.get(pid, 0)}, {pid: self.disk.get(pid, 0)}, network)

    def computes(self, seconds: float) -> bool:
        return sum(self.cpu_s.values()) > CPU_SHARE * seconds

    def moves_data(self, seconds: float) -> bool:
        return sum(self.disk.values()) > DISK_RATE * seconds or sum(self.network.values()) > NETWORK_RATE * seconds


@dataclass
class Running:
    """One of the user's processes."""

    pid: int
    #: Without its arguments, which may hold a secret.
    name: str
    #: A script, or a command of `shell`.
    is_job: bool


def measure(box_id: str, kernel_threads: Collection[int]) -> Use:
    use = Use()
    users, ours = _users_and_ours(box_id)
    for process in users:
        with contextlib.suppress(psutil.Error):
            use.cpu_s[process.pid] = sum(process.cpu_times()[:4])
            use.disk[process.pid] = traffic.disk_bytes(process)
            if process.pid in kernel_threads:
                use.kernel = process.pid
                use.serving_s = sum(t.user_time + t.system_time for t in process.threads() if t.id in kernel_threads)
    use.network = traffic.network_bytes(use.cpu_s, [process.pid for process in ours])
    return use


def running(box_id: str) -> list[Running]:
    """The user's processes, without the kernel."""
    return described(of_user(box_id))


def described(processes: list[psutil.Process]) -> list[Running]:
    found = []
    for process in processes:
        with contextlib.suppress(psutil.Error):
            words = process.cmdline()
            if not words or "resource_tracker" in " ".join(words):
                continue
            program = os.path.basename(words[0].partition(" ")[0])
            script = _script_of(words)
            is_shell = bool(_SHELL.fullmatch(program)) and not script
            if _is_kernel(process):
                continue
            if is_shell and process.children():  # its children are listed instead
                continue
            is_own_script = bool(script) and "-m" not in words[:4] and not _OF_LIBRARY.search(script)
            is_command = FROM_SHELL in process.environ() and (not is_shell or "-c" in words)
            found.append(Running(process.pid, name_of(process), is_own_script or is_command))
    return found


def of_user(box_id: str) -> list[psutil.Process]:
    """With the kernel."""
    return _users_and_ours(box_id)[0]


def name_of(process: psutil.Process) -> str:
    words = process.cmdline() or [process.name()]
    if _script_of(words) == _KERNEL:
        return "kernel" if _is_kernel(process) else "a child of the kernel"
    if _script_of(words) == _SCRIPT and words[-1] != _SCRIPT:
        return name_of_command([words[0], words[words.index(_SCRIPT) + 1]])
    return name_of_command(words)


def name_of_command(words: list[str]) -> str:
    """Its program and its script."""
    return f"{os.path.basename(words[0].partition(' ')[0])} {os.path.basename(_script_of(words))}".strip()[:60]


def _is_kernel(process: psutil.Process) -> bool:
    return _script_of(process.cmdline() or [""]) == _KERNEL and process.ppid() == os.getpid()


def _script_of(words: list[str]) -> str:
    """The file or the module that an interpreter runs."""
    if _INTERPRETER.fullmatch(os.path.basename(words[0])):
        for before, word in itertools.pairwise(words):
            if re.fullmatch("-[a-z]*c|-e", word):
                break
            if not word.startswith("-") and before not in ("-X", "-W"):
                return word
    return ""


def _users_and_ours(box_id: str) -> tuple[list[psutil.Process], list[psutil.Process]]:
    """The user's, and those that serve us or Ray."""
    users: list[psutil.Process] = []
    ours: list[psutil.Process] = []
    found = box_processes(box_id)
    helpers = _helpers(found)
    for process in found:
        with contextlib.suppress(psutil.Error):
            script = _script_of(process.cmdline() or [""])
            is_ours = script in _OURS or process in helpers or BACKGROUND in process.environ()
            (ours if is_ours or is_of_ray(process) else users).append(process)
    return users, ours


def _helpers(processes: list[psutil.Process]) -> set[psutil.Process]:
    """What the agent runs for itself, such as nvidia-smi. What it runs for the user gets a session of its own."""
    helpers = set()
    for process in processes:
        with contextlib.suppress(psutil.Error, OSError):
            if process.ppid() == os.getpid() and os.getsid(process.pid) == os.getsid(0):
                helpers |= {process, *process.children(recursive=True)}
    return helpers
