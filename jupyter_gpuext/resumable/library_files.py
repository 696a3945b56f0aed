"""Puts a training library's own checkpoint into the store, and takes it out.

Each file's name starts with the number of the training, as a cell may train several times.
"""

from __future__ import annotations

import shutil
from collections.abc import Mapping
from pathlib import Path, PurePosixPath

from ..checkpoint.storage.manifest import CHUNK_BYTES, Blob
from ..checkpoint.storage.store import Store
from ..model.errors import Damaged


def pack(made: Path, training: int, store: Store) -> tuple[dict[str, Blob], int]:
    """`made` is a file or a folder. Also returns how many bytes were new."""
    files = {}
    new_bytes = 0
    for path in sorted(one for one in (made, *made.rglob("*")) if one.is_file()):
        blob = Blob(0, [])
        files[f"{training}/{path.relative_to(made.parent).as_posix()}"] = blob
        with open(path, "rb") as file:
            while data := file.read(CHUNK_BYTES):
                digest, is_new = store.put(data)
                blob.chunks.append(digest)
                blob.size += len(data)
                new_bytes += len(data) * is_new
    return files, new_bytes


def unpack(files: Mapping[str, Blob], store: Store, folder: Path) -> None:
    for name, blob in files.items():
        steps = PurePosixPath(name).parts[1:]
        if not steps or ".." in steps:
            raise Damaged("The checkpoint names a file outside its folder. Restore an earlier one.")
        path = folder.joinpath(*steps)
        path.parent.mkdir(parents=True, exist_ok=True)
        with open(path, "wb") as file:
            file.writelines(map(store.get, blob.chunks))


def training_of(files: Mapping[str, Blob]) -> int:
    """-1 if there are none."""
    return next((int(name.partition("/")[0]) for name in files), -1)


def emptied(folder: Path) -> Path:
    shutil.rmtree(folder, ignore_errors=True)
    folder.mkdir(parents=True)
    return folder
