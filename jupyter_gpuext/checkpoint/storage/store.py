"""A folder of chunks, each named by its BLAKE3 digest, and of the manifests that list them."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Collection, Container, Iterable
from pathlib import Path

from blake3 import blake3

from ...model.errors import Damaged, NotFound
from ...model.text import quoted
from ...protocol.frames import Buffer
from ...system import private_dir, write_atomically
from .manifest import Manifest, is_digest, is_id


class Store:
    """A folder of checkpoints. Each manifest is written after its chunks, so a checkpoint is whole or absent."""

    def __init__(self, root: Path, *, durable: bool = False) -> None:
        self._chunks = private_dir(root / "chunks")
        self._manifests = private_dir(root / "manifests")
        self._durable = durable

    def put(self, data: Buffer) -> tuple[str, bool]:
        """Returns the chunk's digest, and whether it was new."""
        digest = blake3(data).hexdigest()
        if is_new := not self.has(digest):
            write_atomically(self._chunks / digest, memoryview(data), durable=self._durable)
        return digest, is_new

    def has(self, digest: str) -> bool:
        return os.access(self._chunk(digest), os.F_OK)

    def get(self, digest: str) -> bytes:
        with contextlib.suppress(FileNotFoundError), open(self._chunk(digest), "rb") as file:
            data = file.read()
            if blake3(data).hexdigest() == digest:
                return data
        raise self._damaged(digest)

    def get_into(self, digest: str, target: memoryview) -> None:
        with contextlib.suppress(FileNotFoundError), open(self._chunk(digest), "rb") as file:
            if file.readinto(target) == len(target) and blake3(target).hexdigest() == digest:
                return
        raise self._damaged(digest)

    def start_of(self, digest: str, size: int) -> bytes:
        with open(self._chunk(digest), "rb", buffering=0) as file:
            return file.read(size)

    def missing(self, digests: Iterable[str]) -> list[str]:
        return [digest for digest in digests if not self.has(digest)]

    def commit(self, manifest: Manifest) -> None:
        """Write a manifest. An identical one is not written again, so that this works on a full disk too."""
        path = self._manifests / manifest.id
        content = manifest.encode()
        if not path.exists() or path.read_bytes() != content:
            write_atomically(path, content, durable=self._durable)

    def manifest(self, checkpoint: str) -> Manifest:
        if is_id(checkpoint):
            with contextlib.suppress(FileNotFoundError):
                return Manifest.decode((self._manifests / checkpoint).read_bytes())
        raise NotFound(f"There is no checkpoint {quoted(checkpoint)}. List them with `checkpoints`.")

    def ids(self) -> list[str]:
        return [path.name for path in self._manifests.iterdir() if is_id(path.name)]

    def keep_only(
        self, checkpoints: Collection[str], also: Iterable[str] = (), among: Container[str] | None = None
    ) -> None:
        """Remove every other checkpoint, and the chunks that only they used. Nothing may write those meanwhile."""
        needed = set(also)
        for checkpoint in self.ids():
            if checkpoint not in checkpoints:
                (self._manifests / checkpoint).unlink()
                continue
            try:
                needed.update(self.manifest(checkpoint).chunks)
            except Damaged:
                return  # perhaps a newer release's: we cannot tell which chunks it needs
        for path in self._chunks.iterdir():
            if path.name not in needed and (among is None or path.name in among):
                path.unlink()

    def _damaged(self, digest: str) -> Damaged:
        Path(self._chunk(digest)).unlink(missing_ok=True)  # so that the next checkpoint with this content writes it
        return Damaged("A piece of the checkpoint is missing or damaged. Restore an earlier one.")

    def _chunk(self, digest: str) -> str:
        """Not a `Path`, which takes longer to make than the file takes to find."""
        if not is_digest(digest):
            raise Damaged("A checkpoint names a piece that cannot exist. Restore an earlier one.")
        return f"{self._chunks}{os.sep}{digest}"
