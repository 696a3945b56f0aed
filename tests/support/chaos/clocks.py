"""True time, which the clouds bill by, and the laptop's two clocks, which a suspend stops and a jump upsets."""

import asyncio
import selectors
from types import SimpleNamespace

EPOCH = 1_800_000_000.0


class Clocks:
    def __init__(self, tick):
        """`tick` moves the world on, and returns how soon it wants to be called again."""
        self.true = self.awake = self.error = 0.0
        self._tick, self._tick_at = tick, 0.0
        self.world = SimpleNamespace(time=lambda: EPOCH + self.true, monotonic=lambda: self.true)

    def wall(self):
        return EPOCH + self.true + self.error

    def monotonic(self):
        return self.awake

    def hurry(self):
        self._tick_at = self.true

    def step(self, at_most):
        """Returns the time that passed, which is less if the world had something to do first."""
        if self.true >= self._tick_at:
            self._tick_at = self.true + self._tick()
            return 0
        seconds = min(at_most, self._tick_at - self.true)
        self.true = self._tick_at if seconds < at_most else self.true + seconds
        return seconds

    def pass_without_hub(self, seconds):
        until = self.true + seconds
        while self.true < until - 1e-6:
            self.step(until - self.true)


class _Selector(selectors.SelectSelector):
    def __init__(self, clocks):
        super().__init__()
        self._clocks = clocks

    def select(self, timeout=None):
        if timeout != 0:
            seconds = self._clocks.step(3600 if timeout is None else timeout + 1e-6)
            self._clocks.awake += seconds
        return []


class Loop(asyncio.SelectorEventLoop):
    """Never waits: where it would, it moves the clocks on. Work for a thread is done on the spot."""

    def __init__(self, clocks):
        super().__init__(_Selector(clocks))

    def run_in_executor(self, executor, function, *arguments):
        future = self.create_future()
        try:
            future.set_result(function(*arguments))
        except Exception as error:
            future.set_exception(error)
        return future

    def abandon(self):
        self._close_self_pipe()
