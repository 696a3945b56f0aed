"""The `.git` file that leads git on the box to our copy of a repository."""

from __future__ import annotations

import contextlib
import os

#: In the agent's state. Git may show this name when a copy is missing.
COPIES = "copies-of-the-laptops-repositories"


def target_of(file: os.PathLike[str] | str) -> str:
    """Empty for any other `.git`."""
    with contextlib.suppress(OSError):
        if os.path.isfile(file):
            with open(file, "rb") as opened:
                text = os.fsdecode(opened.read(5000))
            if f"/{COPIES}/" in text:
                return text.removeprefix("gitdir: ").removesuffix("\n")
    return ""


def remove_pointer(folder: os.PathLike[str] | str) -> None:
    file = f"{folder}/.git"
    if target_of(file):
        os.unlink(file)
