"""`resumable`: a loop that saves between its items, and goes on from there when its cell is run again."""

from __future__ import annotations

import functools
import os
import sys
import time
import types
from collections.abc import Iterable, Iterator
from typing import Any, Generic, TypeVar

from . import host, misuse
from .host import Every, Pace

T = TypeVar("T")


def resumable(iterable: Iterable[T], every: Every = "2m", *, state: object = None) -> Resumable[T]:
    """Loop over `iterable`, with a checkpoint between two items `every` so long, or so many items.

    After a preemption the cell runs again, and the loop goes on from its last checkpoint. Inside a function,
    `state` lists the objects that the loop changes, which are restored in place. Off a box it is a plain loop.
    """
    return Resumable(iterable, Pace(every), state)


class Resumable(Generic[T]):
    """The iterable that `resumable` returns."""

    def __init__(self, iterable: Iterable[T], pace: Pace, state: object) -> None:
        self.iterable = iterable
        self.pace = pace
        self.state = state

    def __len__(self) -> int:
        return len(self.iterable)  # type: ignore[arg-type]

    def __bool__(self) -> bool:
        return True

    def __getattr__(self, name: str) -> Any:
        """So that a progress bar inside it can still be told what to show."""
        return getattr(object.__getattribute__(self, "iterable"), name)

    def __reduce__(self) -> tuple[Any, ...]:
        return _revive, (self.iterable, self.pace.items or self.pace.seconds, self.state)

    def __iter__(self) -> Iterator[T]:
        run = host.explicit()
        if not run:
            if not host.current():
                _say_if_unprotected()
            yield from self.iterable
            return
        from .loop_stack import LoopStack

        frame = _consumer(sys._getframe(1))
        misuse.check(frame, self.state is not None, run.source)
        stack = run.loops or LoopStack(run)
        run.loops = stack
        level = stack.enter(self.iterable, self.state, frame)
        if not level:
            return
        del frame
        try:
            while True:
                stack.before_item(level, self.pace, time.monotonic())
                try:
                    item = next(level.iterator)
                except StopIteration:
                    break
                yield item
                level.done += 1
        finally:
            stack.leave(level)


def _consumer(frame: types.FrameType) -> types.FrameType:
    """The frame of the `for` statement, skipping those of progress bars."""
    while frame.f_back and frame.f_globals.get("__name__", "").startswith(("tqdm", "rich", "fastprogress", "alive_")):
        frame = frame.f_back
    return frame


def _revive(iterable: Iterable[T], every: Every | None, state: object) -> Resumable[T]:
    return resumable(iterable, "off" if every is None else every, state=state)


@functools.cache
def _say_if_unprotected() -> None:
    if host.LOOP_SOCKET_VARIABLE in os.environ:
        print(
            "resumable() saves only in a cell's own thread, or under `gpuext run`. Here it is a plain loop.",
            file=sys.stderr,
        )
