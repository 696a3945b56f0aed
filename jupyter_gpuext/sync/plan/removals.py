"""Tie each deletion to the set that may replace the deleted files, so that it waits for that set. No I/O."""

from __future__ import annotations

from collections.abc import Callable

from ...protocol.entries import DIRECTORY, FILE, Change, logged_by, parent_of
from .generations import by_topmost, series_above, series_of
from .sets import FileSet, top_of


def attach(removals: list[Change], sets: list[FileSet], is_stuck: Callable[[FileSet], bool]) -> list[list[Change]]:
    """Returns the groups of deletions that have nothing to wait for. Sets that only rename may be merged."""
    if not removals:
        return []
    holder = {change.path: one for one in sets for change in one.members}
    renamer = {change.source: one for one in sets for change in one.members if change.source}
    newest: dict[str | None, FileSet] = {}
    for one in sorted(sets, key=lambda one: one.ended):
        newest |= dict.fromkeys(series_above([*(change.path for change in one.members), *one.unfinished]), one)
    candidates = sorted((one for one in sets if not is_stuck(one)), key=lambda one: (bool(one.unfinished), one.weight))
    heaviest = {
        top_of(path): one for one in candidates for path in (*one.unfinished, *(c.path for c in one.members[:1]))
    }
    heaviest |= {"": candidates[-1]} if candidates else {}

    free = []
    merged = dict[FileSet, FileSet]()
    for top, group in by_topmost(removals).items():
        takers = list(dict.fromkeys(renamer[change.path] for change in group if change.path in renamer))
        only_moves = all(change.path in renamer or change.old == DIRECTORY for change in group)
        owner = (
            holder.get(parent_of(top))
            or holder.get(logged_by(top) or "")
            or (None if takers and only_moves else newest.get(series_of(top)))
            or next(iter(takers), None)
            or heaviest.get(top_of(top))
        )
        if not owner:
            free.append(group)
            continue
        owner = _now(owner, merged)
        owner.removals += group
        for taker in {_now(one, merged) for one in takers} - {owner}:
            if taker.unfinished or any(change.content_size is not None for change in taker.members):
                _send_instead_of_renaming(taker, {change.path for change in group})
            else:
                owner.take_in(taker)
                owner.removals += taker.removals
                merged[taker] = owner
    sets[:] = [one for one in sets if one not in merged]
    return free


def take_older(removals: list[Change], one: FileSet) -> list[Change]:
    """Give a set the deletions of its earlier generations, although it is no longer the newest. Returns the others."""
    series = series_above(change.path for change in one.members)
    others = list[Change]()
    written = min(
        (change.new.mtime_ns or 0 for change in one.members if change.new and change.new.kind == FILE), default=0
    )
    for top, group in by_topmost(removals).items():
        is_older = series_of(top) in series and all((c.old.mtime_ns or 0) < written for c in group if c.old)
        (one.removals if is_older else others).extend(group)
    return others


def _now(one: FileSet, merged: dict[FileSet, FileSet]) -> FileSet:
    while one in merged:
        one = merged[one]
    return one


def _send_instead_of_renaming(one: FileSet, sources: set[str]) -> None:
    one.members = [change._replace(source=None) if change.source in sources else change for change in one.members]
