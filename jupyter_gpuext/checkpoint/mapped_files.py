"""The files behind memory-mapped arrays and datasets. Those outside the folder travel in the checkpoint."""

from __future__ import annotations

import atexit
import contextlib
import functools
import os
import shutil
import tempfile
from collections import defaultdict
from collections.abc import Collection
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from blake3 import blake3

from ..model.units import format_bytes
from .buffers import OutOfBand
from .pickling.load_context import loading
from .pickling.paths import leads_inside
from .sources.datasets import dataset_source_at
from .storage.chunk_writer import ChunkWriter
from .storage.errors import NotLoaded
from .storage.manifest import CHUNK_BYTES, Blob

#: For each variable. Beyond it, only the paths are saved.
CARRIED_BYTES = 1_000_000_000
#: By path, how a read-only file looked when it was last stored.
_stored: dict[str, tuple[tuple[int, ...], Blob]] = {}
#: The files that a checkpoint brought. The next carries them too, whatever their size.
_brought: set[str] = set()


def stored_paths() -> list[str]:
    return list(_stored)


@dataclass(eq=False)
class MappedFile:
    """A memory-mapped file. It unpickles as the file's path on the machine that loads it."""

    path: str
    size: int
    relative: str | None
    writable: bool = False
    carried: bool = False

    def __reduce__(self) -> tuple[Any, ...]:
        if self.relative:
            return revive_inside, (self.relative,)
        return revive_outside, (self.path, self.size, self.writable, OutOfBand(self._write))

    def _write(self, writer: ChunkWriter) -> Blob:
        if not self.carried:
            return Blob(0, [])
        with open(self.path, "rb") as file:
            status = os.fstat(file.fileno())
            look = (status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns)
            earlier, blob = _stored.get(self.path, (None, Blob(0, [])))
            # A write through a mapping need not change the file's times.
            if self.writable or look != earlier or writer.store.missing(blob.chunks):
                blob = writer.write_pieces(iter(lambda: file.read(CHUNK_BYTES), b""))
                _stored[self.path] = look, blob
        return blob


class MappedFiles:
    """The mapped files that one save has met."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._files: dict[str, MappedFile] = {}
        self._outside: dict[str, dict[str, MappedFile]] = defaultdict(dict)

    @property
    def paths(self) -> Collection[str]:
        return self._files.keys()

    def find(self, path: str, user: str, *, writable: bool = False) -> MappedFile:
        file = self._files.get(path)
        if not file:
            file = self._files[path] = MappedFile(path, os.path.getsize(path), leads_inside(path, self._folder))
        file.writable |= writable
        file.carried |= path in _brought and not file.writable
        if not file.relative:
            self._outside[user][path] = file
        return file

    def settle(self) -> dict[str, str]:
        """Decide which files are carried. Returns the variables that depend on others, each with a reason."""
        # A dataset of the Hub is built again, whatever its size, if there is room to store it and to try that here.
        built = [file for file in self._files.values() if not file.relative and dataset_source_at(file.path)]
        new_bytes = sum(file.size for file in built if file.path not in _stored)
        if built and 3 * new_bytes < min(shutil.disk_usage(one).free for one in (built[0].path, tempfile.gettempdir())):
            for file in built:
                file.carried = True
        sizes = {
            name: sum(file.size for file in files.values() if not file.carried) for name, files in self._outside.items()
        }
        for name, files in self._outside.items():
            for file in files.values():
                file.carried |= sizes[name] <= CARRIED_BYTES
        return {
            name: f"it maps {format_bytes(sizes[name])} of files outside the folder, such as {left[0]}"
            for name, files in self._outside.items()
            if (left := [path for path, file in files.items() if not file.carried])
        }


def revive_inside(relative: str) -> str:
    path = loading.get().folder / relative
    if not path.exists():
        raise NotLoaded(f"its file {relative} is not in the folder")
    return str(path)


def revive_outside(path: str, size: int, writable: bool, content: Blob) -> str:
    """A file that is at `path` already is never written over."""
    if size and not content.size:
        if not os.path.exists(path):
            raise NotLoaded(f"its file {path} is not on this machine")
        return path
    if _holds(path, content):
        _brought.add(path)
        return path
    # Named by its origin, so that variables which mapped one file still do.
    copy = _scratch() / blake3(repr((path, content)).encode()).hexdigest(8) / os.path.basename(path)
    if not _holds(str(copy), content):
        copy.parent.mkdir(parents=True, exist_ok=True)
        copy.unlink(missing_ok=True)  # an earlier load's variable may still map it
        with copy.open("wb") as file:
            file.writelines(loading.get().reader.pieces(content))
    if writable:
        loading.get().notice(f"What mapped {path} now maps a temporary copy of it, {copy}.")
    _brought.add(str(copy))
    return str(copy)


def _holds(path: str, content: Blob) -> bool:
    with contextlib.suppress(OSError):
        if os.path.getsize(path) == content.size:
            with open(path, "rb") as file:
                return all(blake3(file.read(CHUNK_BYTES)).hexdigest() == digest for digest in content.chunks)
    return False


@functools.cache
def _scratch() -> Path:
    folder = tempfile.mkdtemp(prefix="gpuext-mapped-")
    maker = os.getpid()

    @atexit.register
    def remove() -> None:
        if os.getpid() == maker:  # not in a forked worker
            shutil.rmtree(folder, ignore_errors=True)

    return Path(folder).resolve()
