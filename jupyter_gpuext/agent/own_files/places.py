"""The names by which another box finds the same places."""

from __future__ import annotations

import os
from pathlib import Path

from ...checkpoint.storage.listing import is_within


class Places:
    """Turns a box's paths into names that mean the same on a box with another home and another folder."""

    def __init__(self, folder: Path, root: Path) -> None:
        self.folder = os.path.realpath(folder)
        self.root = os.path.realpath(root)
        self.home = os.path.realpath(Path.home())
        upward = [top for top in (self.folder, *map(str, Path(self.folder).parents)) if is_within(top, self.root)]
        self._anchors = {"." * dots: top for dots, top in enumerate(upward or [self.folder], 1)}
        self._anchors |= {"~": self.home.rstrip("/"), "": ""}
        self._tops = tuple(top for name, top in self._anchors.items() if name)

    def name_of(self, path: str) -> str:
        if not path.startswith(self._tops):  # as most of an image
            return path
        return next(name + path[len(top) :] for name, top in self._anchors.items() if is_within(path, top))

    def path_of(self, name: str) -> str:
        anchor, slash, rest = name.partition("/")
        return self._anchors.get(anchor, self.root) + slash + rest or "/"
