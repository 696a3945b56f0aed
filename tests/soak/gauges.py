"""What is measured, and how much it may rise between the settled start and the end."""

import contextlib
import os
import statistics
from pathlib import Path

MB = 1e6
#: Allocators and thread pools settle in steps. A leak of 4 kB a cell, or of a descriptor for each cut, is above these.
ALLOWED = {"MB": 8, "descriptors": 4, "threads": 4, "MB on disk": 2}


def of_process(process):
    return {"MB": process.memory_info().rss / MB, "descriptors": process.num_fds(), "threads": process.num_threads()}


def of_folder(folder, but=()):
    size = 0
    for parent, folders, files in os.walk(folder):
        folders[:] = [name for name in folders if name not in but]
        for name in files:
            with contextlib.suppress(OSError):
                size += Path(parent, name).lstat().st_size
    return {"MB on disk": size / MB}


def take(laptop, kernel, host):
    on_box = laptop.box_kernel()
    return {
        "hub": of_process(laptop.hub) | of_folder(laptop.home.state, but=["trash"]),  # which keeps a week, by design
        "relay": of_process(kernel.process),
        "agent": of_process(on_box.parent()) | of_folder(host.path(laptop.box_folder()).parents[1] / "state"),
        "box's kernel": of_process(on_box),
    }


def _ends(values, gauge):
    """Medians, as a sample may catch work in progress. Journals fill and start anew, so a disk goes by its peaks."""
    if gauge == "MB on disk":
        return max(values[: len(values) // 2]), max(values[len(values) // 2 :])
    window = max(1, len(values) // 8)
    return statistics.median(values[:window]), statistics.median(values[-window:])


def report(samples):
    """Prints a row for each gauge, and returns those that rose."""
    risen = []
    for part, gauges in samples[0].items():
        # The box's processes are new after each sleep, and all sleeps are in the first half.
        settled = samples[len(samples) // 10 if part in ("hub", "relay") else len(samples) * 11 // 20 :]
        for gauge in gauges:
            values = [sample[part][gauge] for sample in settled]
            first, last = _ends(values, gauge)
            risen += [f"{part} {gauge}"] * (last - first > ALLOWED[gauge])
            print(f"{part:13} {gauge:12} {first:7.1f} -> {last:7.1f}   at most {max(values):7.1f}")
    return risen
