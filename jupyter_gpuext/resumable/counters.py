"""The counters that a loader keeps, such as the epoch that seeds its shuffle. Its iterator advances them."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Mapping
from typing import Any

_PARTS = ("sampler", "batch_sampler", "dataset", "base_dataloader")
_DEPTH = 3

#: By the attributes that lead to each.
Counters = dict[tuple[str, ...], int]


def read(iterable: object) -> Counters:
    return {
        (*path, name): value
        for path, attributes in _walk((), without_progress_bars(iterable))
        for name, value in attributes.items()
        if type(value) is int
    }


def write(iterable: object, counters: Counters) -> None:
    for path, attributes in _walk((), without_progress_bars(iterable)):
        attributes.update({key[-1]: value for key, value in counters.items() if key[:-1] == path})


def without_progress_bars(iterable: Any) -> Any:
    while type(iterable).__module__.startswith("tqdm"):
        iterable = getattr(iterable, "iterable", None)
    return iterable


class LoaderCopies:
    """The variables that hold a restored copy of a loader, whose original a resumed loop iterates."""

    def __init__(self, iterable: object, namespace: Mapping[str, Any]) -> None:
        """Before the variables are restored."""
        self._loader = without_progress_bars(iterable)
        self._namespace = namespace
        self._seen = read(iterable)
        self._paths = [(name, None) for name, value in list(namespace.items()) if value is self._loader] + [
            (name, key)
            for name, holder in list(namespace.items())
            if type(holder) is dict and not name.startswith("_")
            for key, value in holder.items()
            if value is self._loader
        ]

    def update(self) -> None:
        """Give the copy what the iterator has changed."""
        before = self._seen
        self._seen = read(self._loader)
        changed = {key: value for key, value in self._seen.items() if before.get(key) != value}
        for name, key in self._paths if changed else ():
            with contextlib.suppress(LookupError, TypeError):
                copy = self._namespace[name] if key is None else self._namespace[name][key]
                if type(copy).__qualname__ == type(self._loader).__qualname__:
                    write(copy, changed)


def _walk(path: tuple[str, ...], value: object) -> Iterator[tuple[tuple[str, ...], dict[str, Any]]]:
    attributes = None
    with contextlib.suppress(Exception):
        attributes = object.__getattribute__(value, "__dict__")
    if type(attributes) is dict:
        yield path, attributes
        for name in _PARTS if len(path) < _DEPTH else ():
            if name in attributes:
                yield from _walk((*path, name), attributes[name])
