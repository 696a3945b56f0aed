"""How much of the box is in use right now."""

from __future__ import annotations

import contextlib
import json
import os
import re
import shutil
import subprocess
from pathlib import Path
from typing import Any

import psutil

from ...model.api import GpuHolder, GpuUsage, Usage
from . import cgroup, processes, shell_jobs

_NVIDIA = ["nvidia-smi", "--query-gpu=utilization.gpu,memory.used,memory.total", "--format=csv,noheader,nounits"]
_NVIDIA_PROCESSES = ["nvidia-smi", "--query-compute-apps=pid,used_memory", "--format=csv,noheader,nounits"]
_AMD = ["amd-smi", "metric", "--usage", "--mem-usage", "--json"]


def measure(folder: Path, box_id: str) -> Usage:
    memory_used, memory_total = cgroup.memory()
    disk = shutil.disk_usage(folder if folder.is_dir() else ".")
    usage = Usage(gpus(), cgroup.cpu_percent(), memory_used, memory_total, disk.used, disk.used + disk.free)
    own = processes.of_user(box_id)
    usage.jobs = shell_jobs.jobs(own)
    if any(gpu.memory_used for gpu in usage.gpus):
        usage.gpu_holders = _holders(nvidia_processes(_output(_NVIDIA_PROCESSES)), own)
    return usage


def nvidia_processes(text: str) -> dict[int, float | None]:
    """The bytes that each holds, on all GPUs together. Some drivers give `[N/A]`."""
    held: dict[int, float | None] = {}
    for pid, mib in re.findall(r"^ *([0-9]{1,9}), *(?:([0-9]{1,12})\b)?", text, re.MULTILINE):
        held[int(pid)] = (held.get(int(pid)) or 0) + int(mib) * 2**20 if mib else held.get(int(pid))
    return held


def _holders(held: dict[int, float | None], own: list[psutil.Process]) -> list[GpuHolder]:
    names = {}
    for process in own:
        with contextlib.suppress(psutil.Error):
            if process.pid in held:
                names[process.pid] = processes.name_of(process)
    return [
        GpuHolder(pid, size, "own", names[pid])
        if pid in names
        else GpuHolder(pid, size, "other" if pid and psutil.pid_exists(pid) else "unknown")
        for pid, size in held.items()
    ]


def gpus() -> list[GpuUsage]:
    return nvidia_gpus(_output(_NVIDIA)) or amd_gpus(_output(_AMD))


def nvidia_gpus(text: str) -> list[GpuUsage]:
    """A figure that the driver lacks reads `[N/A]`."""
    rows = (
        [float(cell) if cell.isdecimal() and len(cell) < 15 else None for cell in re.split(", *", line.strip())]
        for line in text.splitlines()
    )
    return [_gpu(*row) for row in rows if len(row) == 3]


def amd_gpus(text: str) -> list[GpuUsage]:
    def figure(gpu: Any, group: str, name: str) -> float | None:
        with contextlib.suppress(LookupError, TypeError, ValueError, OverflowError):
            value = float(gpu[group][name]["value"])
            if 0 <= value < 1e15:
                return value
        return None

    with contextlib.suppress(ValueError, KeyError, TypeError, RecursionError):
        parsed = json.loads(text)
        figures = (("usage", "gfx_activity"), ("mem_usage", "used_vram"), ("mem_usage", "total_vram"))
        gpus = parsed["gpu_data"] if isinstance(parsed, dict) else parsed
        return [_gpu(*(figure(gpu, *where) for where in figures)) for gpu in gpus]
    return []


def _gpu(percent: float | None, used_mib: float | None, total_mib: float | None) -> GpuUsage:
    return GpuUsage(percent, used_mib and used_mib * 2**20, total_mib and total_mib * 2**20)


def _output(command: list[str]) -> str:
    program = shutil.which(command[0], path=f"{os.environ.get('PATH', '')}:/opt/rocm/bin")
    if program:
        with contextlib.suppress(OSError, subprocess.SubprocessError):
            return subprocess.run([program, *command[1:]], capture_output=True, text=True, timeout=5, check=True).stdout
    return ""
