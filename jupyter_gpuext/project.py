"""Which folder is the project of a notebook or a terminal, where `--folder` names none."""

from __future__ import annotations

import itertools
import os
import stat
from pathlib import Path

from .settings import FOLDER_FILE

#: In the order in which they count.
_MARKS = (FOLDER_FILE, ".git", "pyproject.toml")


def project_of(place: Path, users_home: Path, notebook: str | None = None) -> Path:
    """`place` is the notebook's folder, or the terminal's. A notebook in the home folder gets one beside it."""
    if not place.is_absolute() or not os.path.isdir(place):
        return place
    place = Path(os.path.realpath(place))
    users_home = Path(os.path.realpath(users_home))
    if place == users_home and notebook and notebook.endswith(".ipynb"):
        return place / f"{Path(notebook).stem}-files"
    upward = list(itertools.takewhile(lambda one: _may_be_project(one, users_home), (place, *place.parents)))
    return next((one for mark in _MARKS for one in upward if os.path.lexists(one / mark)), place)


def _may_be_project(folder: Path, users_home: Path) -> bool:
    """Anybody can leave a mark in a folder such as /tmp."""
    try:
        is_shared = bool(folder.stat().st_mode & stat.S_ISVTX)
    except OSError:
        return False
    return not (is_shared or users_home.is_relative_to(folder) or folder == folder.parent)
