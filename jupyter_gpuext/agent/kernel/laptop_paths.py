"""Translates between the project's paths on the laptop and on the box."""

from __future__ import annotations

import contextlib
import os
from pathlib import Path, PurePath, PurePosixPath, PureWindowsPath

from ...system import read_marker
from ..layout import Layout


class LaptopPaths:
    """It needs no link at the laptop's path, which a host may not allow and a Windows path cannot have."""

    def __init__(self, layout: Layout) -> None:
        self._layout = layout

    def on_box(self, path: str) -> str:
        """One outside the project stays as it is."""
        if folder := self._laptops_folder():
            with contextlib.suppress(ValueError):
                return str(self._layout.folder.joinpath(*type(folder)(path).relative_to(folder).parts))
        return path

    def on_laptop(self, path: str) -> str | None:
        """None for one outside the project."""
        folder = self._laptops_folder()
        for spelled in (os.path.abspath(path), os.path.realpath(path)) if folder and os.path.isabs(path) else ():
            with contextlib.suppress(ValueError):
                return str(folder and folder.joinpath(*Path(spelled).relative_to(self._layout.folder).parts))
        return None

    def _laptops_folder(self) -> PurePath | None:
        folder = read_marker(self._layout.laptop_folder)
        return (PurePosixPath if folder.startswith("/") else PureWindowsPath)(folder) if folder else None
