"""Pickles tqdm's progress bars and their iterators. A bar comes back as a new one, at the same count."""

from __future__ import annotations

import contextlib
import contextvars
import sys
from collections.abc import Iterator
from typing import Any

from ...checkpoint.storage.errors import NotSaved
from .generators import has_started, inner_iterator, locals_of

_MODULES = ("tqdm.std", "tqdm.auto", "tqdm.asyncio", "tqdm.notebook")
_OPTIONS = ("desc", "total", "leave", "unit", "unit_scale", "unit_divisor", "bar_format", "mininterval", "smoothing")
_is_shown = contextvars.ContextVar("is_shown", default=False)


class BarItems:
    """The rest of a loop over a bar."""

    def __init__(self, bar: Any, inner: Iterator[Any], done: int) -> None:
        self.bar = bar
        self.inner = inner
        self.done = done

    def __iter__(self) -> BarItems:
        return self

    def __next__(self) -> Any:
        __tracebackhide__ = True
        self.done += 1
        self.bar.update(self.done - self.bar.n)
        try:
            return next(self.inner)
        except BaseException:
            self.__del__()
            raise

    def __del__(self) -> None:
        with contextlib.suppress(AttributeError):  # its load failed
            self.bar.n = self.done
            self.bar.close()


@contextlib.contextmanager
def shown() -> Iterator[None]:
    """Bars that load outside this stay hidden, as when a box wakes."""
    token = _is_shown.set(True)
    try:
        yield
    finally:
        _is_shown.reset(token)


def is_bar(one: object) -> bool:
    return type(one) in reducers()


def reducers() -> dict[type, Any]:
    base = getattr(sys.modules.get("tqdm.std"), "tqdm", None)
    kinds = [base] if base else []
    for kind in kinds:
        kinds += [one for one in kind.__subclasses__() if one.__module__ in _MODULES]
    return dict.fromkeys(kinds, _reduce_bar)


def parts_of(generator: Any) -> tuple[Any, Any, int] | None:
    """A running bar, its iterator, and how many items are done."""
    if not generator.gi_frame or not _is_a_bars(generator) or not has_started(generator):
        return None
    variables = locals_of(generator)
    inner = inner_iterator(generator)
    if inner is variables.get("it"):  # the notebook's bar hands on to the plain one
        return parts_of(inner)
    return variables["self"], inner, variables.get("n", variables["self"].n)


def reduce_generator(generator: Any) -> tuple[Any, ...] | None:
    if not _is_a_bars(generator):
        return None
    if not has_started(generator):
        return iter, (locals_of(generator)["self"],)
    parts = parts_of(generator)
    return parts and (BarItems, parts)


def _is_a_bars(generator: Any) -> bool:
    return generator.gi_frame.f_globals.get("__name__") in _MODULES and generator.__name__ == "__iter__"


def _reduce_bar(bar: Any) -> tuple[Any, ...]:
    if not hasattr(bar, "iterable"):
        raise NotSaved("it is a progress bar that was never set up")
    options = {name: vars(bar)[name] for name in _OPTIONS if name in vars(bar)}
    options |= {"initial": bar.n, "disable": bar.disable}
    # Not an argument: some bars call `iter` on that, which draws random numbers.
    return revive_bar, (type(bar), options), {"iterable": bar.iterable, "postfix": vars(bar).get("postfix")}


def revive_bar(kind: Any, options: dict[str, Any]) -> Any:
    bar = kind(**{**options, "disable": options["disable"] or not _is_shown.get()})
    vars(bar).update({name: options[name] for name in _OPTIONS if name in options and name not in vars(bar)})
    return bar
