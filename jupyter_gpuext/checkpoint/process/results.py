"""The cells' results: `Out`, `_7`, `_`, `__` and `___`.

A notebook piles them up, figures among them, and seldom looks at one again. So each is pickled once, by itself.
"""

from __future__ import annotations

import re
import secrets
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass
from typing import Any

from ..storage.contents import OURS
from ..storage.manifest import Manifest, Part, sizes_of
from ..storage.store import Store

PREFIX = OURS + "result"
MOST_BYTES = 4_000_000
#: Of those that are not plain values or variables.
MOST_KEPT = 50
_LATEST = ("_", "__", "___")
_PLAIN = (type(None), bool, int, float, complex)
_MAY_CHANGE_ONE = re.compile(r"(?<![\w.])(_{1,3}|_[0-9]+|Out|_oh)\b\s*[.\[),]")


@dataclass(frozen=True)
class NotKept:
    """Stands for a result that stayed on an earlier machine."""

    why: str

    def __repr__(self) -> str:
        return f"<This result was not kept, as {self.why}. Run its cell again.>"


@dataclass(frozen=True)
class Named:
    """Stands for a result that is saved as this variable."""

    name: str


class Results:
    """Keeps the pickle of each result for the next checkpoint."""

    def __init__(self) -> None:
        #: By id. The object is held, so that no other gets that id.
        self._saved: dict[int, tuple[object, Part | NotKept]] = {}

    def capture(
        self,
        shell: Any,
        variables: Mapping[str, Any],
        left_out: Collection[int],
        store: Store,
        save: Callable[[str, object], Manifest],
    ) -> tuple[dict[str, Any], list[Part]]:
        """Returns a hidden variable that lists them, and their own parts."""
        namespace = shell.user_ns
        results: dict[int | str, Any] = {name: namespace[name] for name in _LATEST if name in namespace}
        results = {name: value for name, value in results.items() if type(value) is not str or value}
        results |= reversed(list(shell.history_manager.output_hist.items()))
        earlier = {} if _MAY_CHANGE_ONE.search(shell.history_manager.input_hist_raw[-1]) else self._saved
        names = {id(value): name for name, value in variables.items()}
        saved: dict[int, tuple[object, Part | NotKept]] = {}

        def stand_in(value: object) -> object:
            if type(value) in (*_PLAIN, NotKept):
                return value
            if id(value) in names:
                return Named(names[id(value)])
            if id(value) in left_out:
                return NotKept("its variable is left out of checkpoints")
            if id(value) not in saved:
                if len(saved) == MOST_KEPT:
                    return NotKept(f"{MOST_KEPT} newer ones were")
                _, part = earlier.get(id(value), (None, None))
                if not part or (isinstance(part, Part) and store.missing(sizes_of(part.blobs()))):
                    manifest = save(f"{PREFIX}_{secrets.token_hex(4)}", value)
                    part = manifest.parts[0] if manifest.parts else NotKept(*manifest.skipped.values())
                saved[id(value)] = self._saved[id(value)] = value, part
            part = saved[id(value)][1]
            return Named(part.names[0]) if isinstance(part, Part) else part

        listed = {key: stand_in(value) for key, value in results.items()}
        self._saved = saved
        by_hand = [name for name in _LATEST if namespace.get(name) is not getattr(shell.displayhook, name)]
        parts = [part for _, part in saved.values() if isinstance(part, Part)]
        return {PREFIX: (listed, by_hand)} if listed else {}, parts

    def restore(self, shell: Any, variables: dict[str, Any], failed: dict[str, str], reusable: list[Part]) -> None:
        """Takes its own out of `variables` and `failed`. The `reusable` parts can go into the next checkpoint."""
        listed, by_hand = variables.get(PREFIX, ({}, []))
        parts = {part.names[0]: part for part in reusable}
        for key, value in reversed(listed.items() if shell else {}.items()):
            if isinstance(value, Named):
                name = value.name
                value = variables.get(name, NotKept("it did not load here"))
                if name.startswith(PREFIX) and name in variables and name in parts:
                    self._saved[id(value)] = value, parts[name]
            if isinstance(key, int):
                if isinstance(value, NotKept):
                    value = shell.history_manager.output_hist.get(key, value)
                shell.history_manager.output_hist[key] = value
                shell.push({f"_{key}": value}, interactive=False)
            else:
                shell.push({key: value}, interactive=key in by_hand)
                if key not in by_hand:
                    setattr(shell.displayhook, key, value)
        for table in (variables, failed):
            for name in [name for name in table if name.startswith(PREFIX)]:
                del table[name]


#: A process has one shell.
saved_results = Results()
