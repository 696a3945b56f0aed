"""Read variables back from a store. This unpickles, so only kernels call it."""

from __future__ import annotations

import gc
import pickle
import warnings
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from ..model.errors import Damaged
from . import process_state, shell_hooks, widgets
from .cell_context import cells
from .chunk_reader import ChunkReader
from .collector import collector_paused
from .errors import describe
from .loading import Loading, loading
from .manifest import Manifest, Part
from .salvage import salvage
from .store import Store
from .tensors import OutOfDeviceMemory


@dataclass
class Loaded:
    variables: dict[str, Any]
    #: Why each of the others could not be loaded.
    failed: dict[str, str]
    #: Sentences for the user, such as that tensors went to the CPU.
    notices: list[str] = field(default_factory=list)


def load(manifest: Manifest, store: Store, namespace: dict[str, Any], folder: Path) -> Loaded:
    """Functions get `namespace` as their globals.

    Raises `Damaged` if a chunk fails its check: an older checkpoint is then better than part of this one.
    """
    context = Loading(namespace, folder, ChunkReader(store, manifest.remade), manifest.python)
    loaded = Loaded({}, {}, context.notices)

    # Not `catch_warnings`, which would also undo the filters that libraries add as they are imported.
    shown, warnings.showwarning = warnings.showwarning, _hide_warning
    token = loading.set(context)
    try:
        _load_all(manifest, context, loaded)
    finally:
        loading.reset(token)
        if warnings.showwarning is _hide_warning:
            warnings.showwarning = shown
    return loaded


def _load_all(manifest: Manifest, context: Loading, loaded: Loaded) -> None:
    state = _unpickle(manifest.process, context) if manifest.process else None
    with collector_paused(), process_state.restoring(state, context.folder, context.notice):
        for part in manifest.parts:
            variables, failed = _load_where_it_fits(part, context)
            loaded.variables.update(variables)
            loaded.failed.update(failed)
    hooks = loaded.variables.pop(shell_hooks.NAME, None)
    if state and hooks:
        shell_hooks.restore(hooks)
    if loaded.failed.pop(shell_hooks.NAME, None) or shell_hooks.NAME in manifest.skipped:
        context.notice(shell_hooks.LOST)
    cells.in_a_cell(widgets.open_loaded)


def _hide_warning(*arguments: object, **options: object) -> None:
    """They speak of how objects are rebuilt, which the user can do nothing about."""


def _load_where_it_fits(part: Part, context: Loading) -> tuple[dict[str, Any], dict[str, str]]:
    context.cpu_only = False
    try:
        return _load_part(part, context)
    except OutOfDeviceMemory:
        context.cpu_only = True
    gc.collect()
    context.notice(f"The GPU's memory ran out, so the tensors of {', '.join(sorted(part.names))} are on the CPU.")
    return _load_part(part, context)


def _load_part(part: Part, context: Loading) -> tuple[dict[str, Any], dict[str, str]]:
    try:
        return _unpickle(part, context), {}
    except Damaged:
        raise
    except Exception as error:
        reason = describe(error)
    if len(part.names) > 1:
        gc.collect()  # what the first try made may fill the GPU
        try:
            return salvage(context.reader.open(part.pickle), part.names, _buffers(part, context))
        except Damaged:
            raise
        except Exception:  # the pickles themselves cannot be read
            pass
    return {}, dict.fromkeys(part.names, reason)


def _unpickle(part: Part, context: Loading) -> dict[str, Any]:
    unpickler = pickle.Unpickler(context.reader.open(part.pickle), buffers=_buffers(part, context))
    return {name: unpickler.load() for name in part.names}


def _buffers(part: Part, context: Loading) -> Iterator[bytearray]:
    """The unpickler takes a library's buffers from the same sequence as `next_blob` takes ours."""
    context.buffers = iter(part.buffers)
    return map(context.reader.read, context.buffers)
