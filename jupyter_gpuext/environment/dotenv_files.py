"""The project's `.env` files, which the sync leaves at home."""

from __future__ import annotations

import codecs
import contextlib
import io
import os
import re
from collections.abc import Iterable
from dataclasses import dataclass, field
from pathlib import Path

from dotenv.parser import parse_stream

from ..model.secrets import MAX_BYTES, STAND_IN, looks_secret
from .declared import folders_down_to

MAX_FILES = 20
_NAME = re.compile(r"\.env(\.(?!.*(example|sample|template|dist|bak|swp)$)[\w.-]+)?")


@dataclass
class DotenvFile:
    """One file, by its path in the folder."""

    path: str
    content: bytes = field(repr=False)

    @property
    def values(self) -> list[tuple[str, str]]:
        is_wide = self.content[:2] in (codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)
        text = io.StringIO(self.content.decode("utf-16" if is_wide else "utf-8-sig", "replace"), newline=None)
        return [(one.key, one.value) for one in parse_stream(text) if one.key and one.value and "\0" not in one.value]


def find(folder: Path, start: str) -> list[Path]:
    """Where `load_dotenv()` looks, from the project's top down to the notebook."""
    found = (path for place in folders_down_to(folder, start) for path in sorted(place.glob(".env*")))
    return [path for path in found if _NAME.fullmatch(path.name) and os.path.isfile(path)][:MAX_FILES]


def why_not(path: Path, folder: Path) -> str | None:
    if not path.resolve().is_relative_to(folder.resolve()):
        return "it is a link that leads out of the project"
    if not os.access(path, os.R_OK):
        return "it cannot be read"
    return f"it is over {MAX_BYTES >> 10} KiB" if os.path.getsize(path) > MAX_BYTES else None


def read(folder: Path, start: str) -> list[DotenvFile]:
    files = []
    for path in find(folder, start):
        with contextlib.suppress(OSError):
            if not why_not(path, folder):
                files.append(DotenvFile(path.relative_to(folder).as_posix(), path.read_bytes()))
    return files


def secrets_in(files: Iterable[DotenvFile]) -> dict[str, str]:
    """Under names of ours, so that a cell sees none until it loads the file.

    The other values are settings, such as a model's name, which must stay free to be printed and checkpointed.
    """
    return {
        f"{STAND_IN}{re.sub('[^A-Za-z0-9]', '_', f'{file.path}__{name}')}": value
        for file in files
        for name, value in file.values
        if looks_secret(name, value)
    }
