"""The box's read-only copies of the laptop paths that `--include` names."""

from __future__ import annotations

import contextlib
import os
import shutil
import stat
import threading
from collections.abc import Iterator
from pathlib import Path

import msgspec

from ...model.errors import GpuextError
from ...protocol import paths
from ...sync.disk.stamps import digest_of
from ...system import write_atomically
from ..layout import Layout

#: In the project. Root can write to a read-only file, and what it wrote must not go with the box.
WRITTEN_FOLDER = "written-to-included"


class IncludedFiles:
    """Takes the hub's files, and keeps a list of them by which it knows any that were written here."""

    def __init__(self, layout: Layout) -> None:
        self._layout = layout
        self._root = layout.included
        self._staging = layout.state / "included-staging"
        self._list = layout.state / "included.list"
        self._lock = threading.Lock()
        self._items: dict[str, paths.Item] = {}
        with contextlib.suppress(OSError, msgspec.DecodeError):
            self._items = msgspec.msgpack.decode(self._list.read_bytes(), type=dict[str, paths.Item])

    def check(self, call: paths.CheckIncluded) -> paths.Included:
        with self._lock, _explained():
            found = dict(self._walk(""))
            known = self._items
            written = [path for path, item in found.items() if item.size >= 0 and not _is_as(item, known.get(path))]
            moved = [self._move_to_project(path) for path in written]
            self._items = {path: item for path, item in known.items() if _is_as(found.get(path), item)}
            return paths.Included(self._items, moved)

    def stage(self, call: paths.StageIncluded) -> None:
        with _explained():
            self._staging.mkdir(exist_ok=True)
            for (path, offset), data in zip(call.pieces, call.contents.parts(), strict=True):
                with open(os.open(self._staged(path), os.O_WRONLY | os.O_CREAT, 0o600), "wb") as file:
                    file.seek(offset)
                    file.write(data)

    def put(self, call: paths.PutIncluded) -> None:
        with self._lock, _explained():
            try:
                for path in sorted(call.removed, reverse=True):
                    self._remove(path)
                for path, item in sorted(call.items.items()):
                    self._put(path, item)
            finally:
                write_atomically(self._list, msgspec.msgpack.encode(self._items))

    def _put(self, path: str, item: paths.Item) -> None:
        target = self._root / path
        staged = self._staged(path)
        if self._items.get(path) == item and not staged.exists():  # the call was repeated
            return
        target.parent.mkdir(parents=True, exist_ok=True)
        if item.size >= 0:
            os.truncate(staged, item.size)
            os.utime(staged, ns=(item.mtime_ns, item.mtime_ns))
            staged.chmod(0o555 if item.can_run else 0o444)
            self._rescue(path)
            staged.replace(target)
        elif item.link:
            self._remove(path)
            target.symlink_to(item.link)
        else:
            target.mkdir(exist_ok=True)
        self._items[path] = item

    def _remove(self, path: str) -> None:
        target = self._root / path
        self._rescue(path)
        if target.is_dir() and not target.is_symlink():
            for inner, _ in list(self._walk(f"{path}/")):
                self._rescue(inner)
            shutil.rmtree(target)
        else:
            target.unlink(missing_ok=True)
        self._items.pop(path, None)

    def _rescue(self, path: str) -> None:
        with contextlib.suppress(FileNotFoundError):
            item = _describe(self._root / path)
            if item.size >= 0 and not _is_as(item, self._items.get(path)):
                self._move_to_project(path)

    def _move_to_project(self, path: str) -> str:
        name = f"{WRITTEN_FOLDER}/{path.partition('/')[2]}"
        (target := self._layout.folder / name).parent.mkdir(parents=True, exist_ok=True)
        (self._root / path).replace(target)
        target.chmod(target.stat().st_mode | stat.S_IWUSR)
        return name

    def _walk(self, prefix: str) -> Iterator[tuple[str, paths.Item]]:
        with contextlib.suppress(FileNotFoundError):
            for entry in list(os.scandir(self._root / prefix)):
                if entry.name != "__pycache__":
                    yield prefix + entry.name, _describe(entry.path)
                    yield from self._walk(f"{prefix}{entry.name}/") if entry.is_dir(follow_symlinks=False) else ()

    def _staged(self, path: str) -> Path:
        return self._staging / digest_of(path.encode())


def _describe(path: str | Path) -> paths.Item:
    info = os.lstat(path)
    if stat.S_ISREG(info.st_mode):
        return paths.Item(info.st_size, info.st_mtime_ns)
    return paths.Item(link=os.readlink(path) if stat.S_ISLNK(info.st_mode) else "")


def _is_as(found: paths.Item | None, sent: paths.Item | None) -> bool:
    """Some disks keep only whole seconds."""
    if not found or not sent:
        return False
    return (found.size, found.mtime_ns // 10**9, found.link) == (sent.size, sent.mtime_ns // 10**9, sent.link)


@contextlib.contextmanager
def _explained() -> Iterator[None]:
    try:
        yield
    except OSError as error:
        next_step = "Rent a larger --disk, or go without them with `attach --include ''`."
        raise GpuextError(f"The box cannot store the included files: {error.strerror}. {next_step}") from None
