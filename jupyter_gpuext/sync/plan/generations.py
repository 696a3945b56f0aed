"""Names that differ only by a number, such as `checkpoint-500`, are taken for generations of one thing. No I/O."""

from __future__ import annotations

import re
from collections import Counter, defaultdict
from collections.abc import Container, Iterable

from ...protocol.entries import Change, ancestors

#: A program that keeps its last few checkpoints deletes no more than this many at once.
MOST_SUPERSEDED = 8
_NUMBER = re.compile(r"[0-9]+(\.[0-9]+)?")


def series_of(path: str) -> str | None:
    """`out/step-12` gives `out/step-#`. None if its name has no number."""
    folder, slash, name = path.rpartition("/")
    pattern, count = _NUMBER.subn("#", name)
    return folder + slash + pattern if count else None


def series_above(paths: Iterable[str]) -> set[str]:
    """Those of these paths, and of the folders that they are in."""
    places = set(paths)
    places.update(
        parent for folder in {path.rpartition("/")[0] for path in places} for parent in (folder, *ancestors(folder))
    )
    return set(filter(None, map(series_of, places)))


def by_topmost(removals: list[Change]) -> dict[str, list[Change]]:
    """Each deleted folder with all that was in it, and each other deletion by itself."""
    gone = {change.path for change in removals}
    groups = defaultdict(list)
    for change in removals:
        top = change.path
        while (parent := top.rpartition("/")[0]) in gone:
            top = parent
        groups[top].append(change)
    return groups


def superseded(removals: list[Change], arrivals: Iterable[str], box_made: Container[str]) -> dict[str, str]:
    """The deletions of what the box made and has a newer generation of, each with its series."""
    if not any(change.path in box_made for change in removals):
        return {}
    groups = by_topmost(removals)
    renewed = series_above(arrivals)
    counts = Counter(map(series_of, groups))
    return {
        change.path: series
        for top, group in groups.items()
        if (series := series_of(top)) in renewed and series and counts[series] <= MOST_SUPERSEDED
        for change in group
        if change.path in box_made
    }
