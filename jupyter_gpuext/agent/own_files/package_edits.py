"""Finds the modules of installed packages that a cell has edited, which the next box would lack. It blocks."""

from __future__ import annotations

import base64
import contextlib
import hashlib
import os
import re
from pathlib import Path

from .timeline import Doing, Timeline

_MODULE = re.compile(r"^([^,\n]+\.py),sha256=([\w-]+)", re.MULTILINE)


def edited_modules(environment: Path, timeline: Timeline) -> list[str]:
    """An environment has too many folders to watch, so this goes by its packages' own lists."""
    written = set()
    as_installed = set()
    for record in environment.glob("lib/python*/site-packages/*.dist-info/RECORD"):
        with contextlib.suppress(OSError, UnicodeError):
            site = str(record.parents[1])
            installed_ns = record.stat().st_mtime_ns
            for name, digest in _MODULE.findall(record.read_text("utf-8")):
                as_installed.add(digest)  # two packages may both have a file
                with contextlib.suppress(OSError):
                    info = os.stat(f"{site}/{name}")
                    if info.st_mtime_ns > installed_ns and timeline.at(info.st_ctime_ns) is Doing.WORK:
                        written.add((site, name))
    return sorted(f"site-packages/{name}" for site, name in written if _digest(Path(site, name)) not in as_installed)


def _digest(path: Path) -> str | None:
    with contextlib.suppress(OSError):
        return base64.urlsafe_b64encode(hashlib.sha256(path.read_bytes()).digest()).decode().rstrip("=")
    return None
