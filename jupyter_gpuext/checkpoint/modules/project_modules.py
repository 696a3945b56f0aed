"""The imported modules whose source is in the synced folder."""

from __future__ import annotations

import functools
import os
import sys
from pathlib import Path

from ..pickling.paths import inside
from .cell_code import attributes_of
from .writes import Writes, of_functions

#: Of their source, from the smallest file up. A checkout of a large library would take seconds to read.
MOST_READ_BYTES = 500_000


@functools.lru_cache(maxsize=1)
def files_in(folder: Path, modules_loaded: int) -> dict[str, str]:
    """By module. `modules_loaded` is only there to expire the cache."""
    # Not `module.__file__`, which would load a lazy module.
    files = {name: attributes_of(module).get("__file__") for name, module in list(sys.modules.items())}
    return {name: file for name, file in files.items() if inside(file, folder)}


def writes_in(folder: Path) -> dict[str, Writes]:
    """By module, what its functions may change."""
    sized = []
    for name, file in files_in(folder, len(sys.modules)).items():
        if file.endswith(".py") and name in sys.modules and (read := _size_and_time(file)):
            sized.append((*read, name, file))
    found = {}
    total = 0
    for size, time, name, file in sorted(sized):
        total += size
        if total <= MOST_READ_BYTES:
            found[name] = _writes_of(file, size, time)
    return found


def version_of(module: str) -> str | None:
    """A digest of the source that it last ran, where edited modules are reloaded."""
    digest: str | None = getattr(_loader_of(module), "source_digest", None)
    return digest


def as_imported(module: str) -> dict[str, object] | None:
    """Its plain globals as its import left them. Only a box's kernel sees the import."""
    values: dict[str, object] | None = getattr(_loader_of(module), "plain_globals", None)
    return values


def plain_globals(owner: object) -> dict[str, object]:
    return {
        name: value
        for name, value in list(attributes_of(owner).items())
        if (is_simple(value) or type(value) in (dict, list, set, tuple)) and not name.startswith("__")
    }


def is_simple(value: object) -> bool:
    kind = type(value)
    is_torchs = kind.__module__ == "torch" and kind.__name__ in ("device", "dtype")
    return is_torchs or issubclass(kind, (str, int, float, type(None), Path))


def _loader_of(module: str) -> object:
    return attributes_of(sys.modules.get(module)).get("__loader__")


def _size_and_time(file: str) -> tuple[int, int] | None:
    try:
        info = os.stat(file)
    except OSError:
        return None
    return info.st_size, info.st_mtime_ns


@functools.lru_cache(maxsize=1024)
def _writes_of(file: str, size: int, time: int) -> Writes:
    try:
        return of_functions(Path(file).read_bytes())
    except OSError:
        return Writes()
