"""What the callbacks share: a training library's own checkpoint travels inside ours."""

from __future__ import annotations

import shutil
import time
from pathlib import Path

from ..model.errors import GpuextError, UsageError
from . import host
from .host import Every, Order, Pace, Run
from .library_files import emptied, pack, training_of, unpack


class LibraryCheckpoints:
    """The base of the callbacks."""

    #: How the library is given `checkpoint`.
    call = ""

    def __init__(self, every: Every = "2m") -> None:
        self._pace = Pace(every)
        self._is_on = False
        self._order: Order | None = None

    @property
    def checkpoint(self) -> str | None:
        """Where the library is to go on from. None, unless this cell is being run again after a preemption."""
        run = _run()
        if not run or _interrupted(run) != run.trainings:
            return None
        assert run.saved and run.saved.loop
        folder = emptied(run.host.scratch / "from")
        unpack(run.saved.loop.files, run.host.store, folder)
        return str(next(folder.iterdir()))

    def _begin(self, has_resumed: bool) -> None:
        run = _run()
        self._is_on = run is not None and _interrupted(run) <= run.trainings
        if not run:
            return
        if _interrupted(run) == run.trainings:
            assert run.saved and run.saved.loop
            if not has_resumed:
                raise UsageError(
                    f"This training had got to {run.saved.loop.place}, and was about to start again from nothing. "
                    f"Write {self.call}. `%gpu restore {run.saved.id}` and the unchanged cell lead back here."
                )
            run.goes_on_from(run.saved.loop.place)
        run.trainings += 1
        run.saved_at = time.monotonic()

    def _is_due(self, step: int) -> bool:
        """The first step is saved too, which is how the hub learns that the cell can be run again."""
        if not self._is_on or not (run := _run()):
            return False
        now = time.monotonic()
        self._order = run.order(now)
        return self._order is not None or not run.has_saved or self._pace.is_due(step, now - run.saved_at)

    def _staging(self) -> Path:
        run = _run()
        assert run
        return emptied(run.host.scratch / "to")

    def _keep(self, made: Path, place: str) -> None:
        """`made` is the library's file or folder."""
        run = _run()
        assert run
        try:
            files, new_bytes = pack(made, run.trainings - 1, run.host.store)
            run.host.save_files(files, new_bytes, place, self._order)
        except (GpuextError, OSError) as error:
            run.has_saved = True
            return run.could_not_save(GpuextError(str(error)))
        finally:
            shutil.rmtree(run.host.scratch / "to", ignore_errors=True)
        return run.after_save(self._order, place)


def _run() -> Run | None:
    """Inside a `resumable` loop, that loop does the saving."""
    run = host.explicit()
    return None if run and run.loops and run.loops.is_open else run


def _interrupted(run: Run) -> int:
    """The number of the training that an earlier run of the cell had got to, or -1."""
    return training_of(run.saved.loop.files if run.saved and run.saved.loop else {})
