"""Make the changes of a batch, and those that belong together all at once or not at all."""

from __future__ import annotations

import contextlib
import os
import shutil
from collections.abc import Iterator, Sequence

from ...protocol.entries import DIRECTORY, FILE, LINK, SMALL_BYTES, Change, ancestors, parent_of
from ...protocol.frames import Buffer
from ..disk import placing, sqlite_files
from ..reasons import CHANGED, PART_OF_DATABASE, Skip, reason_for
from .apply import Applier, Step
from .staging import ALWAYS_FITS_BYTES

Contents = dict[str, Buffer]


class _Failure(Exception):
    """Its arguments are the path that failed, and why."""


def apply_batch(
    applier: Applier, changes: Sequence[Change], contents: Sequence[Buffer] | None, set_sizes: Sequence[int]
) -> dict[str, str]:
    """Returns why each change that was not made failed.

    The changes begin with sets of these sizes. `contents` has those of the small files in order, unless all are staged.
    """
    small = [
        c.path for c in changes if contents is not None and (size := c.content_size) is not None and size <= SMALL_BYTES
    ]
    data: Contents = dict.fromkeys(small, b"") | dict(zip(small, contents or (), strict=False))
    total = sum(map(len, data.values()))
    applier.takes_new_files = total <= ALWAYS_FITS_BYTES or applier.staging.has_room_for(total)
    failed: dict[str, str] = {}
    start = 0
    for size in set_sizes:
        failed |= _apply_set(applier, changes[start : start + size], data)
        start += size
    return failed | _apply_each(applier, changes[start:], data)


def reason_of(error: OSError) -> str:
    has_moved = isinstance(error, (FileNotFoundError, FileExistsError, NotADirectoryError))
    return CHANGED if has_moved else reason_for(error)


def _apply_each(applier: Applier, changes: Sequence[Change], data: Contents) -> dict[str, str]:
    failed = {}
    for change in changes:
        try:
            applier.apply(change, data.get(change.path))
        except OSError as error:
            failed[change.path] = reason_of(error)
    return failed


def _apply_set(applier: Applier, changes: Sequence[Change], data: Contents) -> dict[str, str]:
    """Prepare all of a set, put it in place within a moment, and only then make its deletions."""
    arrivals = sorted((change for change in changes if change.new), key=lambda change: change.path)
    removals = sorted((change for change in changes if not change.new), key=lambda change: change.path, reverse=True)
    replaced = {change.path for change in arrivals if change.old == DIRECTORY}
    in_the_way = [change for change in removals if not replaced.isdisjoint(ancestors(change.path))]
    left = {change.path for change in changes}
    try:
        with contextlib.ExitStack() as cleaning:
            for paths, step in _prepare(applier, arrivals, in_the_way, data, left, cleaning):
                with _failing_as(paths[0]):
                    step()
                left.difference_update(paths)
    except _Failure as failure:
        return dict.fromkeys(left, CHANGED) | dict([failure.args])
    return _apply_each(applier, [change for change in removals if change.path in left], data)


def _prepare(
    applier: Applier,
    arrivals: list[Change],
    in_the_way: list[Change],
    data: Contents,
    left: set[str],
    cleaning: contextlib.ExitStack,
) -> list[tuple[list[str], Step]]:
    #: What is in each new folder, itself included, and the new folder that each of those paths is in.
    folders: dict[str, list[Change]] = {}
    tops: dict[str, str] = {}
    databases = {change.path for change in arrivals if change.new and change.new.is_database}
    targets = {}
    for change in arrivals:
        path, _, new, _ = change
        with _failing_as(path):
            content = data.get(path)
            applier.check_content(change, content)
            if sqlite_files.main_of(path) in databases and (content is None or sqlite_files.is_side_content(content)):
                raise Skip(PART_OF_DATABASE)
            top = tops.get(parent_of(path))
            if not top:
                targets[path] = target = applier.inspect(change)
                top = path if new == DIRECTORY != target.found else None
            if top:
                applier.path_check.check_name(path, new == DIRECTORY)
                folders.setdefault(top, []).append(change)
                tops |= {path: top} if new == DIRECTORY else {}
    steps: list[tuple[list[str], Step]] = []
    for change in arrivals:
        with _failing_as(path := change.path):
            if path in folders:
                steps.append(([one.path for one in folders[path]], _build(applier, folders[path], data, cleaning)))
            elif path in targets:
                steps.append(([path], applier.prepare(change, data.get(path), targets[path])))
    for change in in_the_way:
        with _failing_as(change.path):
            applier.apply(change, None)
        left.discard(change.path)
    return steps


def _build(applier: Applier, changes: list[Change], data: Contents, cleaning: contextlib.ExitStack) -> Step:
    """A new folder is filled out of sight, and appears whole."""
    top = changes[0]
    folder = applier.staging.new_folder()
    cleaning.callback(shutil.rmtree, folder, ignore_errors=True)
    moves: dict[str, tuple[str, str]] = {}
    for change in changes[1:]:
        path, _, new, _ = change
        place = folder + path[len(top.path) :]
        with _failing_as(path):
            if change.source:
                moves[path] = applier.locate_source(change), place
            elif new and new.kind == FILE:
                placing.rename(applier.stage(change, data.get(path), None).file, place, None)
            elif new and new.kind == LINK:
                os.symlink(new.content, place)
            else:
                os.mkdir(place)

    def appear() -> None:
        if top.old:
            applier.apply(top._replace(new=None), None)
        target = applier.path_check.locate(top.path, is_dir=True)
        with contextlib.ExitStack() as undoing:
            for file, place in moves.values():
                placing.rename(file, place, None)
                undoing.callback(placing.rename, place, file, None)
            placing.rename(folder, target, None)
            undoing.pop_all()
        for change in changes:
            path, _, new, _ = change
            if path in moves:
                applier.note_move(change, moves[path][0])
            elif new and new.kind == FILE:
                applier.note_file(path, new)
            else:
                applier.index.record(path, new)

    return appear


@contextlib.contextmanager
def _failing_as(path: str) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise _Failure(path, reason_of(error)) from None
