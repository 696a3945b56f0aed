"""Write variables to a store."""

from __future__ import annotations

import contextlib
import re
import warnings
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from . import arrays, process_state, shell_hooks
from .buffers import OutOfBand
from .bytecode import PYTHON
from .chunk_writer import ChunkWriter
from .collector import collector_paused
from .errors import NotSaved, describe
from .groups import Groups
from .manifest import Blob, Manifest, Part
from .mapped_files import MappedFiles
from .pickle_file import PickleFile
from .pickler import NamespacePickler
from .store import Store
from .survey import Survey


def save(
    variables: Mapping[str, Any],
    namespace: dict[str, Any],
    store: Store,
    folder: Path,
    *,
    whole: bool = False,
    secrets: Sequence[bytes] = (),
    should_abandon: Callable[[], bool] = lambda: False,
) -> Manifest:
    """Store the chunks and return their manifest, for the caller to commit.

    Each variable is pickled alone, so that one which fails costs no other. Those that turn out to share
    objects or memory are then pickled together, which keeps their identity. Only then are the large buffers
    stored, each once. With `whole`, the process's state goes too.
    """
    writer = ChunkWriter(store, should_abandon)
    # Before the warning filters, which are part of it, are changed.
    process = process_state.capture(folder, namespace, secrets) if whole else None
    if whole:
        variables = {**variables, **shell_hooks.capture(namespace)}
    with collector_paused(), warnings.catch_warnings(), contextlib.closing(writer.workers):
        warnings.simplefilter("ignore")
        saver = _Saver(variables, Survey(namespace, folder, MappedFiles(folder)), writer, secrets)
        manifest = saver.save()
        if process:
            manifest.process = saver.finish(saver.draft(process))
        writer.workers.wait()
    if writer.new_chunks:
        manifest.new_bytes = sum(size for digest, size in manifest.chunks.items() if digest in writer.new_chunks)
    return manifest


@dataclass
class _Draft:
    """A part whose buffers are not stored yet."""

    names: list[str]
    pickle: Blob
    buffers: list[OutOfBand]


class _Saver:
    def __init__(
        self, variables: Mapping[str, Any], survey: Survey, writer: ChunkWriter, secrets: Sequence[bytes]
    ) -> None:
        self._variables, self._survey, self._writer = variables, survey, writer
        self._secret = re.compile(b"|".join(map(re.escape, secrets))) if secrets else None
        self._alone: dict[str, _Draft] = {}
        self._skipped: dict[str, str] = {}

    def save(self) -> Manifest:
        groups = Groups()
        for name, value in self._variables.items():
            try:
                if value is self._survey.namespace:
                    raise NotSaved("it is the namespace itself")
                self._alone[name] = self.draft({name: value}, groups)
            except Exception as error:
                self._skipped[name] = describe(error)
        outdated: set[str] = set()
        for names in self._survey.regions.settle(arrays.overlap):
            groups.join(names)
            outdated |= names
        doubtful = self._survey.files.settle()
        parts = [part for names in groups.members() for part in self._parts(names, names[0] in outdated)]
        doubtful = {name: why for name, why in doubtful.items() if name not in self._skipped}
        return Manifest(PYTHON, parts, self._skipped, doubtful=doubtful)

    def draft(self, variables: Mapping[str, Any], groups: Groups | None = None) -> _Draft:
        file = PickleFile(self._writer, self._secret)
        pickler = NamespacePickler(file, self._survey)
        pickler.dump_variables(variables)
        draft = _Draft(list(variables), file.finish(), file.buffers)
        if groups:
            groups.add(draft.names[0], pickler.memo.copy())
        return draft

    def finish(self, draft: _Draft) -> Part:
        return Part(draft.names, draft.pickle, [buffer.write(self._writer) for buffer in draft.buffers])

    def _parts(self, names: list[str], outdated: bool) -> list[Part]:
        if outdated or len(names) > 1:
            with contextlib.suppress(Exception):  # a thread changed one meanwhile, or a buffer cannot be read
                return [self.finish(self.draft({name: self._variables[name] for name in names}))]
        parts = []
        for name in names:
            try:
                parts.append(self.finish(self._alone[name]))
            except Exception as error:
                self._skipped[name] = describe(error)
        if 1 < len(parts) < len(names):
            return self._parts([name for name in names if name not in self._skipped], outdated)
        return parts
