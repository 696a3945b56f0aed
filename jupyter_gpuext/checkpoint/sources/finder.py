"""Finds which chunks of a checkpoint came from a file that another machine can get, and lists those files in it.

No cell is run again, and nothing is guessed. A chunk counts only once this machine has made it from the file, and a
download only once its server has said that it gives that very file.
"""

from __future__ import annotations

import contextlib
import itertools
import sys
import time
from collections.abc import Callable, Iterable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path

from .. import mapped_files
from ..pickling.paths import inside
from ..storage.errors import Abandoned, describe
from ..storage.manifest import SMALLEST_REMADE_VARIABLE_BYTES, Manifest, Piece, Source, sizes_of
from ..storage.store import Store
from . import caches, datasets, download_notes, downloads
from .downloads import NoAnswer, Unavailable
from .file_index import START_BYTES, FileIndex, hash_all

#: A download is not repeated for less than this share of its bytes.
SMALLEST_SHARE = 0.02
#: A source that was refused is asked about again after this long.
ASK_AGAIN_S = 60.0

_Key = tuple[str, str, str, str]


class SourceFinder:
    """Remembers the sources of one process's variables."""

    def __init__(
        self, store: Store, folder: Path, origin_of: Callable[[str], tuple[str, str, str] | None] = lambda name: None
    ) -> None:
        """`origin_of` tells whether a file of the project is as a `[data]` entry brought it, and from where."""
        self._store = store
        self._folder = folder
        self._origin_of = origin_of
        self._files: dict[str, FileIndex] = {}
        #: The downloads that are known to give their pieces. They need no file here.
        self._confirmed: dict[_Key, Source] = {}
        self._refused: dict[_Key, tuple[float, str]] = {}
        self._builds: dict[tuple[str, str, str], datasets.Build] = {}
        self._searched: set[str] = set()
        self._is_in_doubt = False

    def doubt(self) -> None:
        """The box may be about to go, so the next save asks every server again."""
        self._is_in_doubt = True

    def adopt(self, manifest: Manifest) -> None:
        """A checkpoint that is loaded brings what was confirmed on another machine."""
        for source in manifest.sources:
            if source.is_download:
                self._confirm(source)

    def stamp(self, manifest: Manifest, should_abandon: Callable[[], bool] = lambda: False) -> None:
        """Give the manifest its sources. Raises `Abandoned`."""

        def poll() -> None:
            if should_abandon():
                raise Abandoned

        try:
            self._stamp(manifest, poll)
        except Exception as error:  # the checkpoint is good without them
            manifest.not_fetchable = {"a download": describe(error)}

    def _stamp(self, manifest: Manifest, poll: Callable[[], None]) -> None:
        sizes = _chunks_of_large_variables(manifest)
        if not sizes:
            return
        self._files = {path: file for path, file in self._files.items() if file.is_current}
        if self._is_in_doubt:
            self._ask_again([one for one in self._confirmed.values() if not sizes.keys().isdisjoint(one.chunks)])
            self._is_in_doubt = False
        rest = dict(sizes)
        _take(self._confirmed.values(), rest)
        self._search(manifest, rest, poll)
        found = {path: source for path in sorted(self._files) if (source := self._source_at(path, rest))}
        self._check({path: source for path, source in found.items() if source.is_download}, poll)
        of_the_project = (source for source in found.values() if not source.is_download)
        manifest.sources = _take([*sorted(self._confirmed.values(), key=_key), *of_the_project], sizes)
        refused = (source for source in found.values() if _key(source) in self._refused)
        manifest.not_fetchable = {source.name: self._refused[_key(source)][1] for source in _take(refused, sizes)}

    def _search(self, manifest: Manifest, rest: dict[str, int], poll: Callable[[], None]) -> None:
        """Among the chunks that are new since the last search, once those are worth it."""
        new = rest.keys() - self._searched
        if sum(rest[digest] for digest in new) < SMALLEST_REMADE_VARIABLE_BYTES:
            return
        blobs = (blob for part in manifest.parts for blob in part.buffers)
        sizes = {blob.size for blob in blobs if not new.isdisjoint(blob.chunks)}
        starts: set[bytes] = set()
        for path in dict.fromkeys(self._candidates()):
            poll()
            with contextlib.suppress(OSError, ValueError):  # it has gone, or is being written
                file = self._files.get(path) or self._files.setdefault(path, FileIndex(path))
                if file.may_give(sizes):
                    starts = starts or {self._store.start_of(digest, START_BYTES) for digest in new}
                    file.search(starts, rest, "bitsandbytes" in sys.modules, poll)
        self._searched = set(rest)

    def _candidates(self) -> Iterator[str]:
        yield from caches.hub_files()
        yield from (path for path in list(download_notes.hub_paths) if path.endswith(caches.SUFFIXES))
        yield from download_notes.addresses()
        yield from (str(caches.download_place(one)) for one in self._confirmed.values() if one.kind == "url")
        yield from (path for path in mapped_files.stored_paths() if datasets.dataset_source_at(path))
        yield from caches.weights_under(self._folder)

    def _source_at(self, path: str, rest: Mapping[str, int]) -> Source | None:
        """With all the pieces that the file is known to give, if enough of them are in use."""
        file = self._files[path]
        pieces = file.pieces
        if not pieces:
            return None
        source = caches.hub_source_at(path) or datasets.dataset_source_at(path) or self._url_source_at(path)
        if not source and (name := inside(path, self._folder)):
            source = self._source_in_project(name)
        source = source and replace(source, size=file.size, pieces=pieces)
        return source if source and source.is_valid and _take([source], dict(rest)) else None

    def _source_in_project(self, name: str) -> Source:
        origin = self._origin_of(name)
        if origin and all(origin):
            return Source("hub", origin[1], repository=origin[0], revision=origin[2], entry=name)
        return Source("data" if origin else "project", name)

    def _url_source_at(self, path: str) -> Source | None:
        if source := download_notes.addresses().get(path):
            return source
        return next((one for one in self._confirmed.values() if str(caches.download_place(one)) == path), None)

    def _check(self, found: dict[str, Source], poll: Callable[[], None]) -> None:
        """Confirm or refuse each. The server is asked first, which is quicker than hashing."""
        now = time.monotonic()
        due = {path: one for path, one in found.items() if now >= self._refused.get(_key(one), (now, ""))[0]}
        versions = dict(zip(due, _versions_of(list(due.values())), strict=True))
        hash_all([self._files[path] for path in due if isinstance(versions[path], str)], poll)
        for path, source in due.items():
            version = versions[path]
            try:
                if isinstance(version, Unavailable):
                    raise version
                if source.kind == "url" and source.revision not in ("", version):
                    raise Unavailable("its server has another file at that address now")
                file = self._files[path]
                expected = self._rebuilt_hash(source, poll) if source.kind == "dataset" else source.sha256 or ""
                is_same = file.sha256 == version if source.kind == "hub" else file.sha256.startswith(expected)
                if not (is_same and file.sha256 and file.is_current):
                    raise Unavailable("the file here is not the one that its source gives")
                revision = version if source.kind == "url" else source.revision
                self._confirm(replace(source, sha256=file.sha256, revision=revision))
            except Unavailable as error:
                is_final = source.kind == "dataset" and not isinstance(version, Unavailable)  # a build is costly
                self._refused[_key(source)] = (float("inf") if is_final else now + ASK_AGAIN_S, str(error))
        while self._builds:
            self._builds.popitem()[1].close()

    def _rebuilt_hash(self, source: Source, poll: Callable[[], None]) -> str:
        key = datasets.build_key(source)
        try:
            build = self._builds.get(key) or self._builds.setdefault(key, datasets.Build(source))
            file = FileIndex(str(build.file_of(source, poll)))
        except OSError as error:
            raise Unavailable(f"it cannot be built a second time ({error.strerror})") from None
        hash_all([file], poll)
        return file.sha256 or "unreadable"

    def _confirm(self, source: Source) -> None:
        key = _key(source)
        earlier = self._confirmed.get(key)
        pieces: dict[tuple[int, int, tuple[str, ...]], Piece] = {}
        for piece in [*(earlier.pieces if earlier and earlier.sha256 == source.sha256 else ()), *source.pieces]:
            place = (piece.offset, piece.size, tuple(piece.formats))
            pairs = itertools.zip_longest(piece.chunks, pieces.get(place, piece).chunks)
            pieces[place] = replace(piece, chunks=[one or other for one, other in pairs])
        self._confirmed[key] = replace(source, pieces=[pieces[place] for place in sorted(pieces)])
        self._refused.pop(key, None)

    def _ask_again(self, sources: list[Source]) -> None:
        """A server that is silent for a moment does not undo what it has said."""
        self._refused = {key: (0 if at < float("inf") else at, why) for key, (at, why) in self._refused.items()}
        for source, version in zip(sources, _versions_of(sources), strict=True):
            if version not in (source.sha256, source.revision) and not isinstance(version, NoAnswer):
                del self._confirmed[_key(source)]
                self._searched = set()


def _key(source: Source) -> _Key:
    return source.kind, source.repository, source.path, "" if source.kind == "url" else source.revision


def _versions_of(sources: list[Source]) -> list[str | Unavailable]:
    def ask(source: Source) -> str | Unavailable:
        try:
            return downloads.version_of(source)
        except Unavailable as error:
            return error

    pool = ThreadPoolExecutor(16, "gpuext-ask")
    try:
        return list(pool.map(ask, sources))
    finally:
        pool.shutdown(wait=False, cancel_futures=True)  # a save that is abandoned waits for no server


def _chunks_of_large_variables(manifest: Manifest) -> dict[str, int]:
    """A small variable travels whole, so it is never lost with a source."""
    large = sizes_of(blob for part in manifest.parts if part.is_large for blob in part.buffers)
    if not large:
        return {}
    small = sizes_of(blob for part in manifest.parts for blob in ([part.pickle] if part.is_large else part.blobs()))
    return {digest: size for digest, size in large.items() if digest not in small}


def _take(sources: Iterable[Source], sizes: dict[str, int]) -> list[Source]:
    """Those that are worth fetching for the chunks in `sizes`, with only those chunks, which leave `sizes`."""
    taken = []
    for source in sources:
        size = sum(sizes.get(digest, 0) for digest in source.chunks)
        if size < max(SMALLEST_REMADE_VARIABLE_BYTES / 2, SMALLEST_SHARE * source.size):
            continue
        pieces = (
            replace(piece, chunks=[digest if digest and sizes.pop(digest, 0) else None for digest in piece.chunks])
            for piece in source.pieces
        )
        taken.append(replace(source, pieces=[piece for piece in pieces if any(piece.chunks)]))
    return taken
