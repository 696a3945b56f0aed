"""Defers and redirects interrupts, since a KeyboardInterrupt in our own code would leave a cell without a reply."""

from __future__ import annotations

import contextlib
import signal
import threading
from collections.abc import Callable, Iterator
from typing import NoReturn

_held: list[None] = []


@contextlib.contextmanager
def _handling(action: Callable[[], None]) -> Iterator[bool]:
    """Yields whether this is the thread that gets signals."""
    if threading.current_thread() is not threading.main_thread():
        yield False
        return
    previous = signal.getsignal(signal.SIGINT)
    try:
        signal.signal(signal.SIGINT, lambda *_: action())
        yield True
    finally:
        signal.signal(signal.SIGINT, previous)


@contextlib.contextmanager
def holding_interrupts() -> Iterator[None]:
    """An interrupt waits for the next `on_interrupt`. If none follows, it came too late and is dropped."""
    with _handling(lambda: _held.append(None)) as gets_signals:
        try:
            yield
        finally:
            if gets_signals:
                _held.clear()


@contextlib.contextmanager
def on_interrupt(action: Callable[[], None]) -> Iterator[None]:
    with _handling(action) as gets_signals:
        if gets_signals and _held:
            _held.clear()
            action()
        yield


def as_usual() -> NoReturn:
    raise KeyboardInterrupt
