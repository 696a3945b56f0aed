"""One call of a library's training, as a safe point of its cell."""

from __future__ import annotations

import contextlib
import pickle
import shutil
from collections.abc import Callable, Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

from ...checkpoint.storage.manifest import Blob, Loop
from ...model.errors import GpuextError
from .. import cell_names
from ..automatic import obstacles, optimizer_steps, safe_points
from ..automatic.safe_points import SafePoints
from ..automatic.sites import Point
from ..host import Order
from ..library_files import emptied, pack, training_of, unpack
from . import samples

_NOTES = "gpuext-notes.pickle"
_FOLDER = "training"
#: Puts the library's checkpoint into a folder, and returns what else is needed to go on.
Write = Callable[[Path], dict[str, Any]]


class Training:
    """To go on, the cell runs again up to this call, which then loads what was saved."""

    def __init__(self, points: SafePoints) -> None:
        self._points = points
        self._number = points.trainings
        self._inputs: list[float] = []
        self.point = Point()
        #: Whether the newest checkpoint is one of this training's.
        self.is_in_checkpoint = False
        self.namespace = points.host.namespace
        self.tell = points.run.tell
        #: While it has yet to go on: the library's checkpoint, and what `Write` returned with it.
        self.folder: Path | None = None
        self.notes: dict[str, Any] = {}

    def recall(self, inputs: list[float]) -> None:
        """`inputs` is a sample of what the saves do not hold, and the cell must have made as before."""
        points = self._points
        saved = points.interrupted
        self._inputs = inputs
        points.host.settle_trackers()
        if not saved or not saved.loop or training_of(saved.loop.files) != self._number:
            return
        points.interrupted = None
        self.is_in_checkpoint = True
        unpack(saved.loop.files, points.host.store, emptied(points.host.scratch / "from"))
        folder = points.host.scratch / "from" / _FOLDER
        if not (folder / _NOTES).exists():
            return
        notes = pickle.loads((folder / _NOTES).read_bytes())
        if samples.are_close(notes["inputs"], inputs):
            self.folder = folder
            self.notes = notes
        else:
            points.run.tell(
                f"The training had got to {saved.loop.place}, and starts again: this time the cell made other data or "
                "frozen weights. Seed them, or make them in an earlier cell."
            )

    def note_resumed(self) -> None:
        self._points.run.goes_on_from(self.notes["place"])
        self._points.host.settle_trackers()
        shutil.rmtree(self._points.host.scratch / "from", ignore_errors=True)
        self.folder = None
        self.notes = {}

    def offer(self, place: str, write: Write, obstacle: Callable[[], str | None] = lambda: None) -> None:
        """If the point is due."""
        __tracebackhide__ = True
        self._points.offer(
            self.point,
            lambda: place,
            lambda: obstacle() or self._lacks_start(),
            lambda o: self._save(place, write, o),
            self._locals,
        )

    def offer_midway(self, point: Point, place: str, why: str) -> None:
        """At a point of the library's that it cannot go on from."""
        __tracebackhide__ = True
        points = self._points
        if not points.run.is_automatic and not self._lacks_start() and not self.point.was_blocked:
            with contextlib.suppress(GpuextError):  # so that the cell is at least run again
                self._report({f"{self._number}/{_FOLDER}/start": Blob(0, [])}, "the start of its training", 0, None)
                points.run.is_automatic = True
        points.offer(point, lambda: place, lambda: why, also=self._locals)

    def add_point(self) -> Point:
        point = Point(is_hopeless=True)
        self._points.points.append(point)
        return point

    def _locals(self) -> dict[str, Any]:
        return optimizer_steps.locals_to_save(self.namespace)

    def _lacks_start(self) -> str | None:
        points = self._points
        if not points.base and (start := points.host.saved_start()):
            points.base = start, Loop("", "", "", open_runs=points.runs_at_start)
        if not points.base:
            return "the variables that it began with were not saved"
        start, loop = points.base
        if loop.site:
            return None
        names = cell_names.through_functions(cell_names.reads(points.run.source), self.namespace)
        return obstacles.among_skipped(start, names, self.namespace)

    def _save(self, place: str, write: Write, order: Order | None) -> None:
        scratch = self._points.host.scratch / "to"
        try:
            folder = emptied(scratch / _FOLDER)
            notes = {**write(folder), "inputs": self._inputs, "place": place}
            (folder / _NOTES).write_bytes(pickle.dumps(notes))
            files, new_bytes = pack(folder, self._number, self._points.host.store)
        finally:
            shutil.rmtree(scratch, ignore_errors=True)
        self._report(files, place, new_bytes, order)

    def _report(self, files: dict[str, Blob], place: str, new_bytes: int, order: Order | None) -> None:
        assert self._points.base
        start, loop = self._points.base
        loop = replace(loop, place=f"{loop.place}, {place}" if loop.site else place, files=files, is_automatic=True)
        self._points.host.report_loop(start, loop, new_bytes, order)
        self.is_in_checkpoint = True


@contextlib.contextmanager
def training() -> Iterator[Training | None]:
    """None where it is not ours to save: off the cell's thread, with a callback of ours, or inside another."""
    points = safe_points.current()
    if not points or not points.is_on or points.is_training:
        yield None
        return
    others = list(points.points)
    one = Training(points)
    # Only its own points are reached while it runs, so none of the others is worth waiting for.
    points.points = [one.point]
    points.is_training = True
    points.trainings += 1
    try:
        yield one
    finally:
        points.is_training = False
        points.points = others
        points.is_behind |= one.is_in_checkpoint  # or a resume in a later item of a loop would train again
        for point in others:  # the thread could not raise their flags meanwhile
            point.is_due = True


@contextlib.contextmanager
def replaced(holder: object, **attributes: Any) -> Iterator[None]:
    """On that one object, and only for the time of the block."""
    own = vars(holder)
    before = {name: own[name] for name in attributes if name in own}
    own.update(attributes)
    try:
        yield
    finally:
        for name in attributes:
            own.pop(name, None)
        own.update(before)
