"""When to checkpoint, and which checkpoints stay on the box."""

from __future__ import annotations

import asyncio
import contextlib
import time
from collections.abc import Callable
from dataclasses import replace

from ..checkpoint.contents import largest, lost_by
from ..checkpoint.manifest import Loop, Manifest
from ..link.frames import Frame
from ..link.peer import Method
from ..link.tasks import Tasks
from ..model.errors import GpuextError
from ..model.text import counted, with_reasons
from ..model.units import format_duration
from ..system import read_marker, write_marker
from .cells import Cells
from .kernel_process import KernelDied, KernelProcess
from .layout import Layout
from .shelf import Shelf
from .stall import CHEAP_S

#: The longest that a cell waits for a checkpoint that is not cheap, before that is abandoned.
GRACE_S = 0.25
#: Dearer checkpoints hold up a Run All for at most one part in this many.
PACE = 20
#: With work unsaved for this long, the checkpoint finishes first.
OVERDUE_S = 300
#: Past this, the user is told what makes it so dear.
SLOW_S = 60
KEPT = 3


class Keeper:
    def __init__(
        self, layout: Layout, cells: Cells, notice: Callable[[str], None], on_change: Callable[[], None]
    ) -> None:
        self._layout, self._cells, self._notice, self._on_change = layout, cells, notice, on_change
        self._shelf = Shelf(layout.store, lambda: self.head)
        self._store = self._shelf.store
        self._tasks = Tasks()
        self._recent_file = layout.state / "recent-checkpoints"
        #: Newest first. The first is what the kernel's variables continue from.
        self._recent: list[str] = read_marker(self._recent_file) or []
        self._head: Manifest | None = None
        self._cost_s = self._tried_at = 0.0
        self._unsaved_since: float | None = None
        self._wanted = self._is_urgent = self._is_halting = self._has_told_of_cost = False
        self.automatic = True
        #: The loop that the newest checkpoint was made in, until a cell ends.
        self.loop: Loop | None = None
        #: The cell that we are about to interrupt, and where it goes on from, until another cell ends.
        self.cut_cell: str | None = None
        self._before_cut: Manifest | None = None
        #: How many cells of a detached run the kernel's variables hold.
        self.run_cells: int | None = None
        self.unsaved_cells = 0
        #: The checkpoint that has variables which the kernel, and so every later checkpoint, lacks.
        self.partly_loaded: str | None = None

    @property
    def head(self) -> str | None:
        return self._recent[0] if self._recent else None

    @property
    def methods(self) -> dict[str, Method]:
        return {
            "variables.save": self._save_now,
            "variables.load": self._load_now,
            "variables.clear": self._clear,
            **self._shelf.methods,
        }

    @property
    def has_unsaved(self) -> bool:
        return self._unsaved_since is not None

    def head_manifest(self) -> Manifest | None:
        if not self._head and self.head:
            with contextlib.suppress(GpuextError):
                return self._store.manifest(self.head)
        return self._head

    def to_go_on_from(self) -> Manifest | None:
        """For the cell that did not end by itself, if there is one."""
        return self.head_manifest() if self.loop else self._before_cut

    def forget_run(self) -> None:
        self.run_cells = self._before_cut = None

    async def undo_cut_cell(self) -> None:
        """Also waits until the kernel has its variables."""
        async with self._cells.paused() as kernel:
            if self._before_cut:
                await self._load(kernel, self._before_cut, whole=True)

    async def save(self) -> Manifest:
        """Once the running cell has ended."""
        async with self._cells.paused() as kernel:
            manifest = await self._save(kernel, flush=True)
            assert manifest
            return manifest

    async def save_if_cheap(self) -> None:
        """For cells that never pause."""
        if self.automatic and self._wanted and (self._is_urgent or self._is_affordable(time.monotonic())):
            await self.save()

    async def take_from_cell(self, manifest: Manifest, *, is_halting: bool) -> None:
        """A checkpoint that the running cell has written. After one that halts it, the cell's end changes nothing."""
        self._before_cut = None
        await self._take(manifest)
        self._is_halting = is_halting

    def start(self) -> None:
        self._tasks.spawn(self._save_after_cells())

    def touched(self, by_cell: bool) -> None:
        was_halting, self._is_halting = self._is_halting, self._is_halting and not by_cell
        if self.loop and (was_halting or not by_cell):
            return
        if by_cell:
            is_cut = self.cut_cell is not None and self.cut_cell == self._cells.cell
            run_start = None if self.run_cells is None else self.head_manifest()
            self._before_cut = (self.to_go_on_from() or run_start) if is_cut else None
        self._is_urgent, self.loop = self._is_urgent or self.loop is not None, None
        self.unsaved_cells += by_cell
        self._unsaved_since = self._unsaved_since or time.monotonic()
        self._wanted = True
        self._cells.changes.notify()

    def describe_fallback(self) -> str:
        if not self.head:
            return "There is no checkpoint yet, so the next cell starts with no variables."
        since = f", without the {counted(self.unsaved_cells, 'cell')} run since" if self.unsaved_cells else ""
        again = f" Run the same cell again, next, to go on from {self.loop.place}." if self.loop else ""
        return f"The next cell starts from checkpoint {self.head}{since}.{again}"

    async def recover(self, kernel: KernelProcess) -> None:
        """Fill a new kernel from the newest checkpoint that loads."""
        self._mark_saved()
        while self._recent:
            try:
                manifest = self._store.manifest(self._recent[0])
                reply = (await self._load(kernel, manifest, whole=True)).head
                if lost := lost_by(manifest, reply["loaded"], reply["failed"]):
                    self._notice(f"Not restored: {with_reasons(lost)}.")
                for text in reply["notices"]:
                    self._notice(text)
                return
            except GpuextError as error:
                self._notice(f"Checkpoint {self._recent[0]} could not be loaded, and is passed over. {error}")
                self._set_recent(self._recent[1:])
                if isinstance(error, KernelDied):
                    return

    async def _save_after_cells(self) -> None:
        cells = self._cells
        while True:
            await cells.changes.until(lambda: self._wanted and self.automatic)
            now = time.monotonic()
            overdue = now - (self._unsaved_since or now) > OVERDUE_S
            affordable = self._cost_s < CHEAP_S or (self._cost_s < GRACE_S and self._is_affordable(now))
            must_finish = overdue or self._is_urgent
            at_once = must_finish or (affordable and self.unsaved_cells > 0)
            seen = cells.requests_seen
            if not at_once and await cells.changes.until(
                lambda: cells.requests_seen != seen or not self._wanted,  # noqa: B023
                min(0.3 + self._cost_s, 30),
            ):
                await cells.changes.until(lambda: not cells.cell)
                continue
            try:
                async with cells.paused() as kernel:
                    if self._wanted:
                        await self._save_unless_needed(kernel, None if must_finish else GRACE_S * at_once)
            except (GpuextError, OSError) as error:
                self._wanted = False
                await self._shelf.sweep(self._recent)  # what was written in vain may be filling the disk
                if not isinstance(error, KernelDied):
                    self._notice(f"The variables were not checkpointed. {error}")

    def _is_affordable(self, now: float) -> bool:
        return now - self._tried_at > PACE * self._cost_s

    async def _save_unless_needed(self, kernel: KernelProcess, grace_s: float | None) -> None:
        """Give way to the next request after `grace_s`, or never."""

        async def give_way() -> None:
            await self._cells.changes.until(lambda: self._cells.queue)
            await asyncio.sleep(GRACE_S if grace_s is None else grace_s)
            if grace_s is None:
                why = "a loop has ended" if self._is_urgent else f"the last is over {OVERDUE_S // 60} minutes old"
                self._notice(f"Finishing a checkpoint first: {why}.")
            else:
                self._layout.abandon.touch()

        waiting = self._tasks.spawn(give_way())
        try:
            await self._save(kernel)
        finally:
            waiting.cancel()

    async def _save(
        self, kernel: KernelProcess, names: list[str] | None = None, *, flush: bool = False
    ) -> Manifest | None:
        if self.loop and names is None:  # nothing has run since, and a new one would lack the loop
            return self._head
        self._layout.abandon.unlink(missing_ok=True)
        started = time.monotonic()
        reply = await kernel.side_call(Frame({"do": "save", "names": names, "flush": flush}))
        if names is not None:
            return Manifest.decode(bytes(reply.body))
        self._tried_at = time.monotonic()
        if reply.head.get("abandoned"):
            self._cost_s = max(self._cost_s, self._tried_at - started)
            return None
        self._cost_s = self._tried_at - started
        if self._cost_s < GRACE_S:  # a busy moment of the machine must not make a cheap one pass for dear
            self._cost_s = min(self._cost_s, reply.head["cpu_s"])
        manifest = await self._take(Manifest.decode(bytes(reply.body)))
        if self._cost_s > SLOW_S and not self._has_told_of_cost:
            self._has_told_of_cost = True
            self._notice(
                f"A checkpoint takes {format_duration(self._cost_s)}. The largest variables: {largest(manifest)}. "
                "Leave out those that you can make again with the `checkpoint_exclude` setting."
            )
        return manifest

    async def _take(self, manifest: Manifest) -> Manifest:
        manifest = replace(manifest, run_cells=self.run_cells, before_cut=self._before_cut)
        if self._before_cut:
            manifest.remade = sorted({*manifest.remade, *self._before_cut.remade})
        if not (self._head and manifest.same_content(self._head)):
            self._adopt(manifest)
        self._mark_saved()
        await self._shelf.sweep_if_due(manifest, self._recent)
        assert self._head
        return self._head

    async def _load(self, kernel: KernelProcess, manifest: Manifest, *, whole: bool) -> Frame:
        reply = await kernel.side_call(Frame({"do": "load", "replace": whole}, manifest.encode()))
        if whole:
            self.partly_loaded = manifest.id if reply.head["failed"] else None
            self.run_cells = manifest.run_cells
            self._adopt(manifest)
            self._mark_saved()
        elif reply.head["loaded"]:
            self.touched(by_cell=True)
        return reply

    def _adopt(self, manifest: Manifest) -> None:
        try:
            self._store.commit(manifest)
        except OSError as error:
            raise GpuextError(
                f"Cannot write a checkpoint on the box: {error.strerror}. Free some space there."
            ) from None
        self._set_recent([manifest.id, *(other for other in self._recent if other != manifest.id)])
        self._head, self.loop, self._before_cut = manifest, manifest.loop, manifest.before_cut

    def _set_recent(self, recent: list[str]) -> None:
        write_marker(self._recent_file, recent[:KEPT])
        self._recent, self._head, self.loop, self._is_halting = recent[:KEPT], None, None, False
        self._before_cut = None

    def _mark_saved(self) -> None:
        self._wanted, self._is_urgent, self._unsaved_since, self.unsaved_cells = False, False, None, 0
        self._cells.changes.notify()
        self._on_change()

    async def _save_now(self, frame: Frame) -> Frame:
        async with self._cells.paused() as kernel:
            manifest = await self._save(kernel, frame.head.get("names"), flush=True)
            assert manifest
            self._shelf.hold("saved", manifest)
            return Frame({}, manifest.encode())

    async def _load_now(self, frame: Frame) -> Frame:
        async with self._cells.paused() as kernel:
            return await self._load(kernel, Manifest.decode(bytes(frame.body)), whole=frame.head["replace"])

    async def _clear(self, frame: Frame) -> None:
        self._set_recent([])
        await self._cells.kill_kernel(expected=True)
        async with self._cells.paused():
            if self.head:  # a kernel that was still starting has loaded it after all
                self._set_recent([])
                await self._cells.kill_kernel(expected=True)
            self.run_cells = None
            self._mark_saved()
