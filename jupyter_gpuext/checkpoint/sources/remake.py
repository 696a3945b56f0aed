"""Make a checkpoint's chunks from its sources. A chunk is stored only if it has the digest that is listed."""

from __future__ import annotations

import contextlib
import functools
import threading
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from blake3 import blake3

from ...link.countdown import Countdown
from ..storage.manifest import Piece, Source
from ..storage.store import Store
from ..storage.workers import BATCH, Workers
from . import caches, datasets, downloads
from .conversions import read_chunk
from .downloads import NeedsToken, NoAnswer, Unavailable

DOWNLOADS_AT_ONCE = 4


def make_from(path: Path, source: Source, store: Store) -> None:
    """Whatever that file gives of the chunks that the store lacks. Raises `OSError` if the store cannot be written."""

    def make(piece: Piece, indexes: list[int]) -> None:
        for index in indexes:
            try:
                with open(path, "rb") as file:
                    data = read_chunk(file, piece.offset, piece.size, piece.formats, index)
            except (OSError, ValueError, ImportError):  # it is shorter than it was, or NumPy is not here
                return
            if blake3(data).hexdigest() == piece.chunks[index]:
                store.put(data)

    if not caches.has_size(path, source.size):
        return
    with contextlib.closing(Workers()) as workers:
        for piece in source.pieces:
            lacking = [index for index, digest in enumerate(piece.chunks) if digest and not store.has(digest)]
            for first in range(0, len(lacking), BATCH):
                workers.submit(functools.partial(make, piece, lacking[first : first + BATCH]))
        workers.wait()


def make_from_own_places(sources: Iterable[Source], store: Store, folder: Path) -> None:
    for source in sources:
        for path in caches.own_places(source, folder):
            make_from(path, source, store)


class Remaker:
    """Fills a store from sources, with the files that this machine has, and else by downloading them."""

    def __init__(self, store: Store, folder: Path, progress: Callable[[str], None]) -> None:
        self._store = store
        self._folder = folder
        self._progress = progress
        self._countdown = Countdown()
        self._counting = threading.Lock()
        self._done = 0
        self._total = 0
        self._is_over = False

    def download(self, sources: list[Source]) -> None:
        """Only into the cache, as a conversion needs a package. `make` reports what fails."""

        def download(source: Source) -> None:
            with contextlib.suppress(Unavailable), downloads.downloaded(source, self._count):
                pass

        places = functools.partial(caches.own_places, folder=self._folder)
        wanted = [one for one in self._lacking(sources) if one.kind in ("hub", "url") and not one.entry]
        self._side_by_side(download, [one for one in wanted if not any(map(Path.exists, places(one)))])

    def make(self, sources: list[Source]) -> list[tuple[Source, Unavailable]]:
        """Returns those that do not give all their chunks, with the cause."""
        failures: dict[int, Unavailable] = {}

        def download(source: Source) -> None:
            try:
                with downloads.downloaded(source, self._count) as path:
                    make_from(path, source, self._store)
            except Unavailable as error:
                failures[id(source)] = error

        if self._lacking(sources):
            self._progress(f"Reading {sources[0].name}{' and more' * (len(sources) > 1)}")
        make_from_own_places(sources, self._store, self._folder)
        if self._lacking(sources):  # the user's way to go on without a source is to put a copy in the project
            for path in caches.weights_under(self._folder):
                for source in sources:
                    make_from(Path(path), source, self._store)
        self._side_by_side(download, [one for one in self._lacking(sources) if one.kind in ("hub", "url")])
        failures |= self._build([one for one in self._lacking(sources) if one.kind == "dataset"])
        changed = Unavailable("it is not there, or is not what it was")
        return [(source, failures.get(id(source), changed)) for source in self._lacking(sources)]

    def _build(self, sources: list[Source]) -> dict[int, Unavailable]:
        failures = {}
        for key in dict.fromkeys(map(datasets.build_key, sources)):
            files = [source for source in sources if datasets.build_key(source) == key]
            self._progress(f"Loading the dataset {files[0].repository}")
            with contextlib.closing(datasets.Build(files[0])) as build:
                for source in files:
                    try:
                        make_from(build.file_of(source, lambda: None), source, self._store)
                    except Unavailable as error:
                        failures[id(source)] = error
        return failures

    def _lacking(self, sources: list[Source]) -> list[Source]:
        return [source for source in sources if not all(map(self._store.has, source.chunks))]

    def _side_by_side(self, work: Callable[[Source], None], sources: list[Source]) -> None:
        self._total += sum(source.size for source in sources)
        with ThreadPoolExecutor(DOWNLOADS_AT_ONCE, "gpuext-download") as pool:
            try:
                list(pool.map(work, sources))
            except BaseException:  # as on Ctrl-C, after which the pool would wait for every download
                self._is_over = True
                raise

    def _count(self, size: int) -> None:
        if self._is_over:
            raise Unavailable("its download was called off")
        with self._counting:
            is_news = (self._done + size) * 100 // self._total > self._done * 100 // self._total
            self._done += size
            self._countdown.note(self._done, self._total)
            if is_news:
                self._progress(f"Downloading the models again: {self._countdown.describe()}")


def explain(source: Source, error: Unavailable) -> str:
    """The cause, and what puts it right."""
    if isinstance(error, NeedsToken):
        way = "Give it a token that may read it, with `--secret HF_TOKEN` or `huggingface_hub.login()` in a cell"
    elif isinstance(error, NoAnswer):
        way = "Wait until it answers"
    elif source.kind == "dataset":
        way = "Load it anew, or put the cause right"
    elif source.kind == "data":
        way = "Point its [data] entry at the version that was used, or put a copy of that anywhere in the project"
    else:
        way = "Put a copy of that file anywhere in the project"
    return f"Cannot fetch {source.name} again: {error}. {way}"
