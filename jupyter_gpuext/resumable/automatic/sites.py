"""The objects that a rewritten cell calls: one for each loop, and one for each `with` expression around a loop."""

from __future__ import annotations

import contextlib
import copy
import functools
import gc
import itertools
import sys
import weakref
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from ...checkpoint.storage.errors import NotSaved
from ..host import Halted, Run
from . import bars, iterators, trackers

#: Entering a copy of one of these does the same again, and nothing else.
_REPEATABLE = ("torch.autograd.grad_mode", "torch.amp.autocast_mode", "torch.cuda.amp.autocast_mode")


class Point:
    """A place in a running cell where it may save."""

    __slots__ = ("is_due", "is_hopeless", "look_at", "was_blocked", "was_refused")

    def __init__(self, *, is_hopeless: bool = False) -> None:
        #: No cell can ever go on from it.
        self.is_hopeless = is_hopeless
        #: Set by another thread. The cell reads it for each item.
        self.is_due = False
        #: Whether the last look found that the cell could not go on from here, and whether only a save showed that.
        self.was_blocked = False
        self.was_refused = False
        self.look_at = 0.0


class _Given:
    """An iterator's own `__iter__` may start it again."""

    def __init__(self, iterator: Iterator[Any]) -> None:
        self._iterator = iterator

    def __iter__(self) -> Iterator[Any]:
        return self._iterator


class LoopSite(Point):
    """One `for` or `while` statement.

    A `for` goes over `compress(its items, counter)`, which hands on all items and counts them. No Python code of ours
    runs for that, so it is quick and the debugger meets none. Only the running loop holds the iterator, which so ends
    when it usually does. A look at the loop finds it by way of the counter.
    """

    __slots__ = (
        *("compress", "counter", "count_left", "left_at_start"),
        *("restored", "found", "key", "line", "reached", "resume", "run"),
    )
    Halted = Halted

    def __init__(
        self, key: str, run: Run, reached: Callable[[LoopSite], None], resume: Callable[[LoopSite], None]
    ) -> None:
        super().__init__()
        self.key = key
        self.line = key.partition(":")[0]
        self.run = run
        self.reached = functools.partial(reached, self)
        self.resume = functools.partial(resume, self)
        self.compress = itertools.compress
        self.counter = itertools.repeat(True, sys.maxsize)
        self.count_left = self.counter.__length_hint__
        self.left_at_start = sys.maxsize
        #: What the running loop goes over, during a look.
        self.found: Iterator[Any] | None = None
        self.restored: Iterator[Any] | None = None

    @property
    def items(self) -> Iterator[Any] | None:
        return self.found or self.restored

    def take(self) -> Iterator[Any] | None:
        """Once the item that the cell went on in is done."""
        items = self.restored
        self.restored = None
        return items

    def state(self) -> tuple[Iterator[Any], int]:
        """The iterator, and how many items it has given."""
        if self.items is None:
            raise NotSaved("an iterator that `gc.freeze()` has hidden")
        (iterator,) = (
            one for one in gc.get_referents(self.items) if one is not self.counter and one is not self.compress
        )
        return iterator, self.given

    @property
    def given(self) -> int:
        return self.left_at_start - self.count_left()

    def check(self) -> None:
        try:
            iterators.check(self.state()[0])
        except NotSaved as error:
            raise NotSaved(f"the loop in line {self.line} goes over {error}") from None

    def restore(self, state: tuple[Iterator[Any], int]) -> None:
        iterator, given = state
        self.left_at_start = self.count_left() + given
        self.restored = itertools.compress(_Given(iterator), self.counter)

    def describe(self) -> str:
        left = None
        with contextlib.suppress(NotSaved):
            left = iterators.remaining(self.state()[0])
        return f"item {self.given - 1:,}" + ("" if left is None else f" of {self.given + left:,}")


class _Flag(list[bool]):
    """Code is hashed with its constants."""

    __hash__ = object.__hash__  # type: ignore[assignment]


class WhileSite(LoopSite):
    """Python 3.11 does not speed up a lone `while` loop's code, where a test of a list is then quicker than a slot."""

    __slots__ = ("flag",)

    def __init__(self, *arguments: Any) -> None:
        self.flag = _Flag()
        super().__init__(*arguments)

    @property
    def is_due(self) -> bool:
        return bool(self.flag)

    @is_due.setter
    def is_due(self, is_due: bool) -> None:
        self.flag[:] = [True] * is_due


def find_items(loops: Sequence[LoopSite]) -> None:
    """Of these running `for` loops, in one pass over the collector's objects."""
    for holder in gc.get_referrers(*(loop.counter for loop in loops)) if loops else ():
        for loop in loops if type(holder) is itertools.compress else ():
            # After a `break` in the item that the cell went on in, the restored ones are never taken.
            if holder is not loop.restored and any(one is loop.counter for one in gc.get_referents(holder)):
                loop.found = holder


class WithSite:
    """One expression of a `with` statement."""

    def __init__(self, key: str, optimizer_steps: Callable[[], int]) -> None:
        self.key = key
        self.line = key.partition(":")[0]
        self._manager: Callable[[], Any] = lambda: None
        self._restored: Any = None
        self._optimizer_steps = optimizer_steps
        self._steps_at_entry = 0
        #: Whether PyTorch recorded gradients outside it, if it is one of PyTorch's.
        self.gradients_outside: bool | None = None

    def note(self, manager: Any) -> Any:
        kind = type(manager)
        self._steps_at_entry = self._optimizer_steps()
        self._manager = lambda: None
        self.gradients_outside = None
        if kind.__module__ in _REPEATABLE:  # `set_grad_enabled` acts as soon as it is made
            is_set = kind.__name__ == "set_grad_enabled"
            self.gradients_outside = manager.prev if is_set else sys.modules["torch"].is_grad_enabled()
        if kind.__module__ in _REPEATABLE or kind in (contextlib.suppress, contextlib.nullcontext):
            with contextlib.suppress(Exception):
                unentered = copy.copy(manager)
                self._manager = lambda: unentered
        elif str(kind.__module__).startswith(("tqdm", "wandb", "mlflow")) and (
            bars.is_bar(manager) or kind in trackers.reducers()
        ):
            self._manager = weakref.ref(manager)
        return manager

    def take(self) -> Any:
        manager = self._restored
        self._restored = None
        return self.note(manager)

    def state(self) -> Any:
        return self._manager()

    def check(self) -> None:
        if self._manager() is None:
            raise NotSaved(f"the `with` in line {self.line} cannot be entered again")
        if getattr(self._manager(), "_cache_enabled", False) and self._optimizer_steps() > self._steps_at_entry:
            raise NotSaved(
                f"the `autocast` in line {self.line} still has the weights from before the optimizer's steps"
            )

    def restore(self, state: Any) -> None:
        self._restored = state
