"""Which of the files that a box has left in the store may enter the project. The box chose their names."""

from __future__ import annotations

import os
from collections.abc import Collection
from pathlib import Path

from ...protocol.entries import ancestors
from ...sync.disk.ignore import ENVIRONMENT_MARKS, IgnoreFile, is_storable
from ...sync.rounds.planner import Protected


def refusals(paths: Collection[str], folder: Path, left_out: list[str]) -> dict[str, str]:
    """Why the sync would not take each that it would not. It blocks."""
    refused = {path: "it is not a path inside the folder" for path in paths if not _is_plain(path)}
    plain = [path for path in paths if path not in refused]
    parents = {parent for path in plain for parent in ancestors(path)}
    environments = {one for one in parents if any(os.path.lexists(folder / one / mark) for mark in ENVIRONMENT_MARKS)}
    ignore_file = IgnoreFile(folder, left_out)
    ignore_file.add(parents)
    rules = ignore_file.rules()
    settings = Protected(ignore_file.linked_files())
    for path in plain:
        if why := rules.refusal(path, False):
            refused[path] = why
        elif not environments.isdisjoint(ancestors(path)):
            refused[path] = "it is in a Python environment"
        elif path in settings:
            refused[path] = "a box may not change the folder's settings"
    return refused


def _is_plain(path: str) -> bool:
    """Whether this system reads it as the names between its slashes, so that it stays inside a folder."""
    parts = tuple(path.split("/"))
    return is_storable(path) and Path(path).parts == parts and not Path(path).anchor and ".." not in parts
