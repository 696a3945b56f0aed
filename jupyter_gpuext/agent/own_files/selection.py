"""Which files a checkpoint leaves out to stay within its limit. No I/O."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Mapping

from .finder import folders_above

#: A folder with more entries than this goes as one, also if the box came with it.
CROWD = 1000


def too_heavy(weights: Mapping[str, int], limit: int) -> dict[str, int]:
    """Few and whole paths without which the rest weighs at most `limit`, each with its weight.

    It takes the deepest path that is enough by itself, so a dataset goes and the results beside it stay.
    """
    excess = sum(weights.values()) - limit
    if excess <= 0:
        return {}
    totals = Counter(weights)
    inside: defaultdict[str, set[str]] = defaultdict(set)
    for path, weight in weights.items():
        for folder in (*folders_above(path), ""):
            totals[folder] += weight
            inside[folder].add(path)
            path = folder
    left: dict[str, int] = {}
    while excess > 0:
        path = ""
        while inside[path]:
            heaviest = max(inside[path], key=lambda one: (totals[one], one))
            is_own_and_needed = path in weights and totals[heaviest] < excess and totals[heaviest] * 4 < totals[path]
            is_a_crowd = (path in weights or len(inside[path]) > CROWD) and totals[heaviest] * 100 < totals[path]
            if is_own_and_needed or is_a_crowd:
                break
            path = heaviest
        weight = totals[path]
        left = {other: its for other, its in left.items() if not other.startswith(path + "/")} | {path: weight}
        excess -= weight
        inside[path.rpartition("/")[0]].discard(path)
        for folder in (*folders_above(path), ""):
            totals[folder] -= weight
    return left
