"""Copies the project's files to a volume or a bucket, and back on the next box."""

from __future__ import annotations

import contextlib
import os
import shutil
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from ...checkpoint.storage import signed_urls
from ...model.errors import Damaged, GpuextError
from ...protocol import spare_copy
from ...protocol.entries import Entry
from ...sync.disk.stamps import digest_of, hash_file, read_range, set_time
from ..layout import Layout


class SpareCopy:
    """What comes back is only a head start for the sync, and is used only if it has the laptop's digest."""

    def __init__(self, layout: Layout) -> None:
        self._folder = layout.folder
        self._staging = layout.state / "fetched"
        self._pool = ThreadPoolExecutor(signed_urls.AT_ONCE)

    def put(self, call: spare_copy.PutPacks) -> None:
        def store(pack: spare_copy.Pack) -> None:
            data = b"".join(read_range(f"{self._folder}/{path}", offset, size) for path, offset, size in pack.pieces)
            if "://" in pack.place:
                signed_urls.request("PUT", pack.place, data, call.headers)
                return
            (file := Path(pack.place).expanduser()).parent.mkdir(parents=True, exist_ok=True)
            with open(file, "wb") as stored:
                stored.write(data)
                stored.flush()
                os.fsync(stored.fileno())  # the machine is about to be switched off

        with _explained():
            list(self._pool.map(store, call.packs))

    def get(self, call: spare_copy.GetPacks) -> None:
        def fetch(pack: spare_copy.Pack) -> None:
            with contextlib.suppress(Damaged, FileNotFoundError):
                is_url = "://" in pack.place
                data = signed_urls.request("GET", pack.place, None, {}) if is_url else _read(pack.place)
                start = 0
                for path, offset, size in pack.pieces:
                    with open(os.open(self._staged(path), os.O_WRONLY | os.O_CREAT, 0o666), "wb") as file:
                        file.seek(offset)
                        file.write(data[start : start + size])
                    start += size

        with _explained():
            self._staging.mkdir(exist_ok=True)
            list(self._pool.map(fetch, call.packs))

    def copy(self, call: spare_copy.CopyFiles) -> None:
        def fetch(path: str) -> None:
            with contextlib.suppress(FileNotFoundError):
                shutil.copyfile(f"{call.folder}/{path}", self._staged(path))

        with _explained():
            self._staging.mkdir(exist_ok=True)
            list(self._pool.map(fetch, call.paths))

    def place(self, call: spare_copy.PlaceFetched) -> spare_copy.Fetched:
        failed = [path for path, entry in call.files.items() if not self._place(path, entry)]
        for path, mtime_ns in call.folder_times.items():
            set_time(f"{self._folder}/{path}", mtime_ns)
        shutil.rmtree(self._staging, ignore_errors=True)
        return spare_copy.Fetched(failed)

    def prune(self, call: spare_copy.PrunePacks) -> None:
        folder = Path(call.folder).expanduser()
        with contextlib.suppress(OSError):
            for name in set(os.listdir(folder)).difference(call.keep):
                (folder / name).unlink()
            folder.rmdir()
            folder.parent.rmdir()

    def _place(self, path: str, entry: Entry) -> bool:
        staged = self._staged(path)
        target = self._folder / path
        if os.path.lexists(target):
            return True
        with contextlib.suppress(OSError):
            info = staged.stat()
            if info.st_size == entry.size and hash_file(str(staged), entry.size) == entry.content:
                staged.chmod(info.st_mode | (info.st_mode & 0o444) >> 2 if entry.executable else info.st_mode)
                set_time(str(staged), entry.mtime_ns)
                target.parent.mkdir(parents=True, exist_ok=True)
                staged.rename(target)
                return True
        return False

    def _staged(self, path: str) -> Path:
        return self._staging / digest_of(os.fsencode(path))


def _read(place: str) -> bytes:
    return Path(place).expanduser().read_bytes()


@contextlib.contextmanager
def _explained() -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise GpuextError(f"The box reported: {error.strerror}.") from None
