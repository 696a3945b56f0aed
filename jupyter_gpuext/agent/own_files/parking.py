"""Keeps the files that no checkpoint holds through a stop that keeps only our own folder. It blocks."""

from __future__ import annotations

import os
import shutil
from collections.abc import Iterable
from functools import partial
from pathlib import Path

from .borrower import Borrower


def park(paths: Iterable[str], lot: Path) -> None:
    """`paths` has each folder before what it holds. A hard link takes no room, where the two share a disk."""
    staged = lot.with_suffix(".new")
    for old in (lot, staged):
        shutil.rmtree(old, ignore_errors=True)
    staged.mkdir()
    try:
        for path in paths:
            if os.path.lexists(path):
                _link_or_copy(path, f"{staged}{path}")
        staged.rename(lot)
    finally:
        shutil.rmtree(staged, ignore_errors=True)


def bring_back(lot: Path, borrower: Borrower) -> None:
    """Those that the system lacks. The lot stays if any fails."""
    for folder, folders, files in os.walk(lot):
        for parked in (os.path.join(folder, name) for name in (*folders, *files)):
            path = parked.removeprefix(str(lot))
            if not os.path.lexists(path):
                borrower.write(path, partial(_link_or_copy, parked, path))
    shutil.rmtree(lot, ignore_errors=True)


def _link_or_copy(source: str, target: str) -> None:
    os.makedirs(os.path.dirname(target), exist_ok=True)
    if os.path.isdir(source) and not os.path.islink(source):
        os.makedirs(target, exist_ok=True)
        return
    try:
        os.link(source, target, follow_symlinks=False)
    except OSError:
        staged = os.path.join(os.path.dirname(target), ".gpuext-parked")
        shutil.copy2(source, staged, follow_symlinks=False)
        os.replace(staged, target)
