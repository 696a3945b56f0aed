"""Order one side's changes, and find the renames and the impossible names among them. No I/O."""

from __future__ import annotations

from collections.abc import Collection, Container, Iterable, Mapping
from typing import NamedTuple

from ...protocol.entries import DIRECTORY, FILE, SMALL_BYTES, Change, ancestors, parent_of
from ..disk.naming import Naming
from ..reasons import FORBIDDEN
from .generations import by_topmost


def with_renames(changes: list[Change], held_open: Container[str] = ()) -> list[Change]:
    """Content that is removed in one place and needed in another is renamed, and does not travel."""
    leaving: dict[object, list[str]] = {}
    for path, old, new, _ in reversed(changes):
        if new is None and old and old.kind == FILE and path not in held_open:
            leaving.setdefault(old[:4], []).append(path)
    if not leaving:
        return changes

    def renamed(change: Change) -> Change:
        may_move = change.content_size is not None and change.old != DIRECTORY
        paths = change.new and may_move and leaving.get(change.new[:4])
        return change._replace(source=paths.pop()) if paths else change

    return list(map(renamed, changes))


def true_deletions(changes: list[Change]) -> list[Change]:
    """Of files and links, and not the first half of a rename."""
    sources = {change.source for change in changes if change.source}
    return [change for change in changes if not change.new and change.old != DIRECTORY and change.path not in sources]


def possible_renames(changes: list[Change], unread_sizes: Iterable[int]) -> list[str]:
    """Deletions that may turn out to be renames, once files of these sizes are read, and the rest of their folders."""
    sizes = set(unread_sizes)
    if not sizes:
        return []
    deletions = {change.path: change.old for change in true_deletions(changes)}
    groups = by_topmost([change for change in changes if not change.new]).values()
    paths = ([change.path for change in group if change.path in deletions] for group in groups)
    return [
        path for group in paths if any((old := deletions[p]) and old.size in sizes for p in group) for path in group
    ]


def without(changes: list[Change], deletions: Collection[str]) -> list[Change]:
    """Leave out these deletions, and whatever would remove the folders that they are in."""
    if not deletions:
        return changes
    folders = {parent for folder in set(map(parent_of, deletions)) for parent in (folder, *ancestors(folder))}
    paths = set(deletions)
    return [c for c in changes if c.path not in paths and not (c.old == DIRECTORY and c.path in folders)]


def in_order(changes: Iterable[Change]) -> tuple[list[Change], list[Change]]:
    """The steps that shape the tree, which depend on each other, and then the small files, which do not."""
    folders, renames, removals, others, small = (list[Change]() for _ in range(5))
    for change in changes:
        size = change.content_size
        if size is not None:
            if size <= SMALL_BYTES:
                small.append(change)
        elif change.new == DIRECTORY:
            folders.append(change)
        elif change.source:
            renames.append(change)
        elif change.new:
            others.append(change)
        else:
            removals.append(change)
    return [*folders, *renames, *reversed(removals), *others], small


class BadName(NamedTuple):
    """Why the target's disk cannot hold a new path."""

    reason: str
    #: The path itself, or the folder above it whose name is the trouble.
    path_at_fault: str


def bad_names(changes: list[Change], naming: Naming, spellings: Mapping[str, str]) -> dict[str, BadName | None]:
    """New paths that the disk cannot take. None stands for one that it can once another spelling has been removed."""
    found: dict[str, BadName | None] = {}
    leaving = {change.path for change in changes if change.new is None} if naming.folds else ()
    claimed: dict[str, str] = {}
    for path, old, _, _ in changes:
        if old:
            continue
        folder, _, name = path.rpartition("/")
        if folder in found:
            found[path] = found[folder]
        elif naming.forbids(name):
            found[path] = BadName(FORBIDDEN, path)
        elif naming.folds:
            folded = naming.fold(path)
            holder = spellings.get(folded) or claimed.setdefault(folded, path)
            if holder != path:
                found[path] = None if holder in leaving else BadName(f"a disk cannot tell it from {holder}", path)
    return found
