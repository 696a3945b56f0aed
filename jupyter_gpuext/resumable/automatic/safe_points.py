"""Decides at which of a running cell's safe points it saves, and what becomes of the save."""

from __future__ import annotations

import abc
import contextlib
import sys
import threading
import time
from collections.abc import Callable, Mapping
from typing import Any

import psutil

from ...checkpoint.storage.contents import unsaved_in
from ...checkpoint.storage.errors import describe
from ...checkpoint.storage.manifest import Loop, Manifest
from ...model.errors import GpuextError
from ...model.text import with_reasons
from .. import host, randomness
from ..host import HALT, HOLD, Halted, Host, Order, Run
from . import iterators
from .schedule import Schedule
from .sites import Point

#: How long a point that the cell cannot go on from waits for a better one: after an order, and otherwise.
ORDER_PATIENCE_S = 2.0
PATIENCE_S = 10.0
#: The looks at a point take at most one part in this many of the time.
LOOK_PACE = 100
ASK_LINK_S = 1.0
#: The function in which each debugger waits for its user, and its module.
_PROMPTS = (("interaction", "pdb"), ("do_wait_suspend", "pydevd"))

#: Saves at a point. Returns the variables and the reason, if the save shows that the cell cannot go on from there.
SaveHere = Callable[[Order | None], tuple[Manifest, str] | None]


class CellHost(Host):
    """What plain loops need from the kernel."""

    @abc.abstractmethod
    def capture(self, also: Mapping[str, Any]) -> Manifest:
        """Stores the variables, and tells nobody."""

    @abc.abstractmethod
    def report_loop(self, base: Manifest, loop: Loop, new_bytes: int, order: Order | None) -> None: ...

    @abc.abstractmethod
    def report_midway(self, manifest: Manifest, place: str, why: str) -> None: ...

    @abc.abstractmethod
    def saved_start(self) -> Manifest | None:
        """The variables that the cell began with, if a checkpoint holds them. Only before the cell has saved."""

    @abc.abstractmethod
    def save_start(self) -> Manifest: ...

    @abc.abstractmethod
    def restore(self, saved: Manifest) -> None: ...

    @abc.abstractmethod
    def load_alone(self, saved: Manifest) -> tuple[dict[str, Any], dict[str, str]]:
        """In place of the present variables, which are dropped first: a GPU may not hold both."""

    @abc.abstractmethod
    def settle_trackers(self) -> None:
        """Once a tracker has taken its run up again, its next run must be a new one."""

    @abc.abstractmethod
    def is_link_busy(self) -> bool: ...


class SafePoints:
    """The points of one run of a cell. A thread calls `tick`, and the cell calls `offer` at a point that is due."""

    def __init__(self, run: Run, cell_host: CellHost, *, is_on: bool, is_paced: bool) -> None:
        self.is_on = is_on
        self.run = run
        self.host = cell_host
        self.points: list[Point] = []
        #: Each says whether the cell is among safe points right now.
        self.signs: list[Callable[[], bool]] = []
        #: The variables that a training's files go with, and where the cell goes on with them.
        self.base: tuple[Manifest, Loop] | None = None
        self.runs_at_start: dict[str, dict[str, str]] = {}
        #: How many trainings have begun since then, and whether one runs.
        self.trainings = 0
        self.is_training = False
        self.optimizer_steps = 0
        #: The checkpoint of a training that the cell has yet to get back to. A save before that would lose it.
        self.interrupted: Manifest | None = None
        #: The cell has work that it could not go on from, so the next point that allows it saves.
        self.is_behind = False
        #: Why the cell could not go on from the last loop or training that was looked at.
        self.last_obstacle: str | None = None
        self._is_paced = is_paced
        self._schedule = Schedule(time.monotonic())
        self._order: Order | None = None
        self._served: Order | None = None
        self._wanted_since: float | None = None
        self._ask_link_at = 0.0
        self._is_saving = False

    def tick(self, now: float) -> None:
        if self._is_saving or self.run.is_explicit:
            return
        order = self.host.order()
        if order != self._order:
            self._order = order
            self._served = None
            self._wanted_since = None
            if order == HALT:
                self.host.expect_save(not self.interrupted and (self.is_training or any(one() for one in self.signs)))
        if self._wanted_since is None and self.points and (order != self._served or self._is_due(now)):
            self._wanted_since = now
        if order is None and (self._wanted_since is not None or self.is_behind) and _is_at_debuggers_prompt():
            return  # or its next `step` would lead into the save
        for point in list(self.points):
            is_catching_up = self.is_behind and not point.was_blocked and not point.was_refused
            is_ordered = order is not None and order != self._served  # it must not wait out the pause after a slow look
            if (self._wanted_since is not None or is_catching_up) and (is_ordered or now >= point.look_at):
                point.is_due = True

    def offer(
        self,
        point: Point,
        place: Callable[[], str],
        obstacle: Callable[[], str | None],
        save: SaveHere | None = None,
        also: Callable[[], Mapping[str, Any]] = dict,
    ) -> None:
        """Without `save`, there is always an obstacle. `also` gives further variables for a save in spite of one."""
        __tracebackhide__ = True
        point.is_due = False
        if host.current() is not self.run or self.run.is_explicit or self.interrupted or self._is_saving:
            return
        if self.run.halted:  # the user's code has caught it, and so left the place that was saved
            self._make_all_due()
            raise self.run.halted
        if self._wanted_since is None and not self.is_behind:
            return
        self._is_saving = True
        try:
            order = self.host.order()
            stop = self._use(point, order, place, obstacle, save, also)
        finally:
            self._is_saving = False
        if stop:
            raise stop

    def _use(
        self,
        point: Point,
        order: Order | None,
        place: Callable[[], str],
        obstacle: Callable[[], str | None],
        save: SaveHere | None,
        also: Callable[[], Mapping[str, Any]],
    ) -> BaseException | None:
        """Returns what ends the cell. No failure of ours does."""
        began = time.monotonic()
        states = randomness.snapshot({})
        try:
            why = obstacle()
            point.was_blocked = why is not None
            self.last_obstacle = why if why and not point.is_hopeless else self.last_obstacle
            if (why or point.was_refused) and self._waits_for_better(order, began):
                cost_s = time.monotonic() - began
                self._schedule.note_check(cost_s)
                point.look_at = began + (0 if order else LOOK_PACE * cost_s)
                return None
            if why and order == HALT:
                return KeyboardInterrupt()
            where = place()
            with iterators.pickled_too():
                refusal = (self.host.capture(also()), why) if why else save and save(order)
            point.was_refused = bool(refusal and not why)
            if refusal:
                self.last_obstacle = refusal[1] if point.was_refused else self.last_obstacle
                lacks = with_reasons(unsaved_in(refusal[0]))
                self.host.report_midway(refusal[0], f"{where}. It lacks {lacks}" if lacks else where, refusal[1])
        except Exception as error:
            self._note_save(began, order)
            self.is_behind = False
            self.run.could_not_save(error if isinstance(error, GpuextError) else GpuextError(f"{describe(error)}."))
            return None
        finally:
            randomness.put_back(states, {})  # pickling may have drawn numbers
        self._note_save(began, order)
        self.is_behind = bool(refusal)
        if refusal:
            return KeyboardInterrupt() if order == HALT else None
        self.run.is_automatic = True
        try:
            self.run.after_save(order, where)
        except Halted:
            self._make_all_due()
        return self.run.halted

    def _make_all_due(self) -> None:
        for point in self.points:
            point.is_due = True

    def _note_save(self, began: float, order: Order | None) -> None:
        self._schedule.note_save(began, time.monotonic())
        self._wanted_since = None
        # The agent takes an order to save back once it is served, and the next may follow before the next tick.
        self._order = order if order in (HOLD, HALT) else None
        self._served = self._order

    def _waits_for_better(self, order: Order | None, now: float) -> bool:
        if self._wanted_since is None:
            return True
        has_better = any(not one.is_hopeless for one in self.points)
        return has_better and now - self._wanted_since < (ORDER_PATIENCE_S if order else PATIENCE_S)

    def _is_due(self, now: float) -> bool:
        schedule = self._schedule
        if not self._is_paced or not schedule.may_be_due(now) or now < self._ask_link_at:
            return False
        if not schedule.is_affordable(now, _bytes_in_use()):
            return False
        self._ask_link_at = now + ASK_LINK_S
        return not self.host.is_link_busy()


def _is_at_debuggers_prompt() -> bool:
    frame = sys._current_frames().get(threading.main_thread().ident or 0)
    while frame and (frame.f_code.co_name, frame.f_globals.get("__name__")) not in _PROMPTS:
        frame = frame.f_back
    return frame is not None


def _bytes_in_use() -> int:
    size = int(psutil.Process().memory_info().rss)
    with contextlib.suppress(Exception):  # no PyTorch, or one that is half imported
        cuda = sys.modules["torch"].cuda
        size += sum(map(cuda.memory_allocated, range(cuda.device_count()))) if cuda.is_initialized() else 0
    return size


#: Those of the cell that is running.
running: SafePoints | None = None


def current() -> SafePoints | None:
    """None in another thread or process, and where `resumable` or a callback does the saving."""
    return running if running and host.current() is running.run and not running.run.is_explicit else None
