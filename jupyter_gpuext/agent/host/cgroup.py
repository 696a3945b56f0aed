"""A container sees all of its host's cores and memory, and may use only its share."""

from __future__ import annotations

import contextlib
import os
import re
import time
from pathlib import Path

import psutil

ROOT = Path("/sys/fs/cgroup")
#: Each library starts a thread for every core that it sees, unless one of these says otherwise.
_POOLS = (
    *("OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "MKL_NUM_THREADS", "NUMEXPR_NUM_THREADS", "NUMBA_NUM_THREADS"),
    *("RAYON_NUM_THREADS", "POLARS_MAX_THREADS", "TOKIO_WORKER_THREADS", "PYTHON_CPU_COUNT"),
)
#: The file of the limit, that of the use, and the figure for the cache that can be dropped. Version 2, then 1.
_MEMORY = (
    ("memory.max", "memory.current", "memory.stat", "inactive_file"),
    ("memory/memory.limit_in_bytes", "memory/memory.usage_in_bytes", "memory/memory.stat", "total_inactive_file"),
)
_last_use: list[tuple[float, float]] = []


def cpus() -> int:
    seen = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    return min(seen, max(1, round(_quota() or seen)))


def thread_limits() -> dict[str, str]:
    """Variables for a process that is about to start."""
    return dict.fromkeys(_POOLS, str(cpus())) if _quota() else {}


def memory() -> tuple[int, int]:
    """Bytes in use, and in all."""
    hosts = psutil.virtual_memory()
    for of_limit, of_use, of_figures, cached in _MEMORY:
        with contextlib.suppress(ValueError):
            limit = int(_read(of_limit))
            if limit < hosts.total:
                cache = re.search(rf"^{cached} (\d+)", _read(of_figures), re.MULTILINE)
                return max(0, int(_read(of_use)) - (int(cache[1]) if cache else 0)), limit
    return hosts.total - hosts.available, hosts.total


def cpu_percent() -> float:
    """Of its share, since the last call."""
    micro = re.search(r"^usage_usec (\d+)", _read("cpu.stat"), re.MULTILINE)
    nano = _read("cpuacct/cpuacct.usage")
    quota = _quota()
    if not quota or not (micro or nano.isdecimal()):
        return float(psutil.cpu_percent())
    now = time.monotonic()
    used_s = int(micro[1]) / 1e6 if micro else int(nano) / 1e9
    then, before_s = _last_use.pop() if _last_use else (now, used_s)
    _last_use.append((now, used_s))
    return round(min(100, max(0, 100 * (used_s - before_s) / max(now - then, 1e-6) / quota)), 1)


def _quota() -> float | None:
    """In cores, where that is fewer than the host has."""
    for text in (_read("cpu.max"), f"{_read('cpu/cpu.cfs_quota_us')} {_read('cpu/cpu.cfs_period_us')}"):
        found = re.fullmatch(r"([1-9]\d*) ([1-9]\d*)", text)
        if found and (cores := int(found[1]) / int(found[2])):
            return cores if cores < (os.cpu_count() or 1) else None
    return None


def _read(name: str) -> str:
    with contextlib.suppress(OSError, ValueError):
        return (ROOT / name).read_text().strip()
    return ""
