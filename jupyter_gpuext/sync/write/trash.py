"""What the box deleted or overwrote, kept on the laptop for a week.

Each batch is a folder `SESSION/TIME/`, with `about.json` and the old content under `files/`.
"""

from __future__ import annotations

import contextlib
import json
import os
import shutil
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from ...system import private_dir, write_atomically

FORMAT_VERSION = 1
KEEP_S = 7 * 86400
#: For each session, of versions that the box itself made. What came from the laptop never goes early.
BOX_MADE_BYTES = 10_000_000_000
BOX_MADE_BATCHES = 2000
#: Of what the box made and has made again, the last version stays, and older ones while all fit in this.
SUPERSEDED_BYTES = 1_000_000


class Batch(NamedTuple):
    """One folder of the trash, with the old versions that one batch of changes replaced."""

    path: Path
    folder: str
    time: float
    box_made: bool

    @property
    def files(self) -> Path:
        return self.path / "files"

    def contents(self) -> Iterator[tuple[str, int]]:
        """Each path and its size."""
        for parent, folders, names in os.walk(self.files):
            for name in (*names, *(name for name in folders if os.path.islink(os.path.join(parent, name)))):
                with contextlib.suppress(OSError):
                    kept = Path(parent, name)
                    yield kept.relative_to(self.files).as_posix(), kept.lstat().st_size


def batches_in(session_trash: Path) -> list[Batch]:
    """Oldest first. One in a format that we do not know is passed over."""
    found = []
    for about_file in session_trash.glob("*/about.json"):
        with contextlib.suppress(OSError, ValueError, KeyError, TypeError):
            about = json.loads(about_file.read_bytes())
            if about["version"] == FORMAT_VERSION:
                found.append(Batch(about_file.parent, str(about["folder"]), float(about["time"]), about["box_made"]))
    return sorted(found, key=lambda batch: batch.time)


class Trash:
    """One session's trash, which saves old versions and limits the space that they take."""

    def __init__(self, root: Path, folder: Path) -> None:
        self._root = root
        self._folder = folder
        self._open: dict[bool, Batch] = {}
        #: The size of each batch that the box made, oldest first.
        self._box_made: dict[Batch, int] | None = None
        #: For each series, the versions that are kept, oldest first: the batch, the paths and their size.
        self._series: dict[str, dict[Batch, dict[str, int]]] = {}
        self._growing: set[str] = set()

    def keep(self, source: str, path: str, *, box_made: bool = False, series: str | None = None) -> None:
        """Save `source`, which is about to be replaced or removed. `series` names all that take each other's place."""
        if box_made not in self._open or not self._open[box_made].path.is_dir():
            self._open[box_made] = self._new_batch(box_made)
        kept = self._open[box_made].files / path
        private_dir(kept.parent)
        try:
            os.link(source, kept, follow_symlinks=False)
        except (OSError, NotImplementedError):
            try:
                shutil.copy2(source, kept, follow_symlinks=False)
            except OSError:
                kept.unlink(missing_ok=True)  # half a file must not pass for an old version
                raise
        if box_made and series:
            self._series.setdefault(series, {}).setdefault(self._open[True], {})[path] = kept.lstat().st_size
            self._growing.add(series)

    def end_batch(self) -> None:
        newest = self._open.get(True)
        self._open = {}
        if not newest:
            return
        if self._box_made is None:
            self._box_made = {batch: _size_of(batch) for batch in batches_in(self._root) if batch.box_made}
        sizes = self._box_made
        sizes[newest] = _size_of(newest)
        while self._growing:
            self._drop_superseded(self._series[self._growing.pop()], sizes)
        total = sum(sizes.values())
        while len(sizes) > 1 and (total > BOX_MADE_BYTES or len(sizes) > BOX_MADE_BATCHES):
            oldest = next(iter(sizes))
            shutil.rmtree(oldest.path, ignore_errors=True)
            total -= sizes.pop(oldest)

    @staticmethod
    def _drop_superseded(versions: dict[Batch, dict[str, int]], sizes: dict[Batch, int]) -> None:
        for batch in versions.keys() - sizes.keys():
            del versions[batch]
        total = sum(size for paths in versions.values() for size in paths.values())
        while len(versions) > 1 and total > SUPERSEDED_BYTES:
            oldest = next(iter(versions))
            for path, size in versions.pop(oldest).items():
                total = total - size
                sizes[oldest] = sizes[oldest] - size
                with contextlib.suppress(OSError):
                    (oldest.files / path).unlink()
                    os.removedirs((oldest.files / path).parent)
            if not oldest.files.exists():
                shutil.rmtree(oldest.path, ignore_errors=True)
                del sizes[oldest]

    def _new_batch(self, box_made: bool) -> Batch:
        path = Path(tempfile.mkdtemp(prefix=time.strftime("%Y-%m-%dT%H%M%S-"), dir=private_dir(self._root)))
        batch = Batch(path, str(self._folder), time.time(), box_made)
        about = {"version": FORMAT_VERSION, "folder": batch.folder, "time": batch.time, "box_made": box_made}
        write_atomically(path / "about.json", json.dumps(about).encode())
        return batch


def _size_of(batch: Batch) -> int:
    return sum(size for _, size in batch.contents())


def empty_old(trash: Path) -> None:
    for batch in trash.glob("*/*"):
        with contextlib.suppress(OSError):
            if time.time() - batch.stat().st_mtime > KEEP_S:
                shutil.rmtree(batch)
