"""Which functions may have run, judged by the names that the code mentions."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Mapping

from .writes import ANY, AT_IMPORT, OUTLIVES, TOP, Writes


class Reach:
    """Functions of one name count as one, so it errs towards too many."""

    def __init__(self, all_code: Iterable[Writes]) -> None:
        mentions: dict[str, set[str]] = defaultdict(set)
        for writes in all_code:
            for within, names in writes.mentions.items():
                mentions[within] |= names
        #: What these set, the next machine's import sets for itself.
        self.at_import = _closure({AT_IMPORT}, mentions)
        #: The names in the code that may have run since.
        self.mentioned = _closure({TOP, *(self.at_import & mentions[OUTLIVES])}, mentions)

    def may_have_run(self, name: str) -> bool:
        """Other than as part of an import."""
        return name in self.mentioned or ANY in self.mentioned


def _closure(names: set[str], mentions: Mapping[str, set[str]]) -> set[str]:
    news = names
    while news := set().union(*(mentions.get(name, ()) for name in news)) - names:
        names = names | news
    return names
