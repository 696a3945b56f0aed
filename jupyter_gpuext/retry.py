"""Retries and back-off, for the laptop's side and the box's."""

from __future__ import annotations

import time
from collections.abc import Awaitable, Callable, Iterable
from typing import TypeVar

T = TypeVar("T")
Errors = type[Exception] | tuple[type[Exception], ...]


class Backoff:
    """A delay that grows with each use up to a limit, for a loop that does its own waiting."""

    def __init__(self, first_s: float, longest_s: float, factor: float = 2) -> None:
        self._first_s = first_s
        self._longest_s = longest_s
        self._factor = factor
        self._next_s = first_s

    def next(self) -> float:
        delay_s = min(self._next_s, self._longest_s)
        self._next_s = delay_s * self._factor
        return delay_s

    def reset(self) -> None:
        self._next_s = self._first_s


async def retry(attempt: Callable[[], Awaitable[T]], on: Errors, delays_s: Iterable[float]) -> T:
    """Call `attempt`, and again after each delay while it raises one of `on`. The last failure is passed on."""
    import asyncio  # a command would take 20 ms longer to start

    for delay_s in delays_s:
        try:
            return await attempt()
        except on:
            pass
        await asyncio.sleep(delay_s)
    return await attempt()


def retry_blocking(attempt: Callable[[], T], on: Errors, delays_s: Iterable[float]) -> T:
    """As `retry`, for code outside an event loop."""
    for delay_s in delays_s:
        try:
            return attempt()
        except on:
            pass
        time.sleep(delay_s)
    return attempt()
