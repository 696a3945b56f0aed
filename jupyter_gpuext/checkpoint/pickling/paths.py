"""Paths that follow the synced folder from machine to machine."""

from __future__ import annotations

import os
from pathlib import Path


def inside(path: object, folder: Path) -> str | None:
    """An absolute path of the synced folder, relative to it."""
    root = str(folder)
    if not isinstance(path, str) or not (path == root or path.startswith(root + os.sep)) or "site-packages" in path:
        return None
    return path[len(root) + 1 :].replace(os.sep, "/") or "."


def leads_inside(path: str, folder: Path) -> str | None:
    """As `inside`, and also through a link, such as the one at the folder's path on the laptop."""
    return inside(path, folder) or inside(os.path.realpath(path), folder)
