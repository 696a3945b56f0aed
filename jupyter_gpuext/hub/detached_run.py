"""`run --detach`: the box runs the notebook by itself, and the hub gathers its output whenever it is there."""

from __future__ import annotations

import asyncio
import contextlib
import json
import os
from pathlib import Path
from typing import Any, Protocol

import msgspec

from ..checkpoint.manifest import Manifest
from ..link.frames import Frame
from ..link.tasks import Tasks
from ..model.errors import GpuextError, UsageError
from ..model.states import State, Trigger
from ..model.text import last_lines
from ..system import write_atomically
from .disposal import Disposal
from .live_box import LiveBox
from .outdone import DETACHED_RUN, Outdone
from .session import Session

RETRY_S = 30


class Host(Protocol):
    session: Session
    lock: asyncio.Lock
    live: LiveBox | None
    disposal: Disposal
    outdone: Outdone

    async def wake(self) -> list[str]: ...

    async def release(self, *, leaving: bool, unasked: bool) -> None: ...


class DetachedRun:
    """The notebook is in the session's folder, with the output of every cell that a collected checkpoint holds."""

    def __init__(self, host: Host) -> None:
        self._host, self._session, self._record = host, host.session, host.session.record
        self._file, self._tasks = host.session.dir / "run.ipynb", Tasks()
        self._is_finishing = False

    @property
    def is_going_on(self) -> bool:
        return bool(self._record.run_output and (self._tasks or self._host.live))

    @property
    def progress(self) -> str | None:
        if not self._record.run_output:
            return None
        live = self._host.live
        if not live or not live.job:
            return "waits for a box" if self.is_going_on else "is paused: `wake` goes on with it, `down` ends it"
        return "is over, and is being collected" if live.job.verdict is not None else f"is at cell {live.job.done + 1}"

    async def start(self, live: LiveBox, notebook: Any, output: str) -> None:
        """With what `read_run` has passed."""
        await live.link.call("job.forget")
        await live.save()  # or the checkpoint would still say how far an earlier run got
        self._keep(notebook)
        self._record.run_output = output
        self._session.save()
        await self.hand_to(live)

    async def hand_to(self, live: LiveBox) -> None:
        if self._record.run_output:
            await live.link.call("job.run", Frame({"cells": _codes(self._notebook())}))

    def go_on_elsewhere(self) -> None:
        if self._record.run_output:
            self._tasks.spawn(self._wake())

    def on_state(self, live: LiveBox) -> None:
        if self._record.run_output and live.job and live.job.verdict is not None and not self._is_finishing:
            self._is_finishing = True
            self._tasks.spawn(self._finish(live, live.job.verdict))

    async def gather(self, live: LiveBox, manifest: Manifest) -> None:
        """Before the session goes on from this checkpoint, since no later box runs its cells again."""
        if self._record.run_output and manifest.run_cells is not None:
            await self._fetch_outputs(live, manifest.run_cells)

    def pause(self) -> None:
        """Between two boxes. `wake` goes on with it."""
        self._tasks.cancel()

    async def call_off(self) -> None:
        if self._record.run_output:
            self._tasks.cancel()
            self._is_finishing = False
            self._session.report.warn(f"The detached run was ended early. {self._deliver()}")
            if live := self._host.live:
                with contextlib.suppress(GpuextError):
                    await live.link.call("job.forget")

    def close(self) -> None:
        self._tasks.cancel()

    async def _wake(self) -> None:
        async with self._host.lock:
            if self._record.run_output and not self._host.live:
                try:
                    await self._host.wake()
                except GpuextError as error:
                    self._session.report.announce("finished", f"The detached run is paused. {error}")

    async def _finish(self, live: LiveBox, verdict: str) -> None:
        host, report = self._host, self._session.report
        try:
            while host.live is live and self._record.run_output:
                try:
                    async with host.lock:
                        if host.live is live and live.job and self._record.run_output:
                            await self._fetch_outputs(live, live.job.done + 1)
                            if not verdict:
                                host.outdone.has_finished(DETACHED_RUN)
                            await host.release(leaving=True, unasked=True)
                            return self._end(verdict)
                except (GpuextError, OSError) as error:
                    report.warn(f"The detached run is over, but is not collected yet. {error}")
                await asyncio.sleep(RETRY_S)
        finally:
            self._is_finishing = False
        return None

    def _end(self, verdict: str) -> None:
        session, name = self._session, self._record.name
        text = f"The run {name} has stopped. {last_lines(verdict)}." if verdict else f"The run {name} has finished."
        session.report.announce("finished", f"{text} {self._deliver()}")
        self._record.problem = text if verdict else self._record.problem
        if session.state is State.ASLEEP and not any(box.stranded for box in session.ledger.boxes(self._record.id)):
            session.secrets = {}
            session.fire(Trigger.END)
            self._host.disposal.forget_keys_if_done()
        session.save()

    async def _fetch_outputs(self, live: LiveBox, count: int) -> None:
        """Also those of the next cell if it was cut short, which stand until it has run again."""
        notebook, has_news = self._notebook(), False
        wanted = [pair for pair in enumerate(_code_cells(notebook)[: count + 1]) if pair[1]["execution_count"] is None]
        for index, cell in wanted:
            reply = await live.link.call("job.outputs", Frame({"cell": index}))
            with contextlib.suppress(ValueError, RecursionError):
                if isinstance(outputs := json.loads(bytes(reply.body)), list):
                    cell["outputs"], has_news = [one for one in outputs if isinstance(one, dict)], True
                    cell["execution_count"] = index + 1 if index < count else None
        if has_news:
            self._keep(notebook)

    def _deliver(self) -> str:
        """Ends the run. Returns where its output is."""
        assert self._record.run_output
        output, notebook = Path(self._record.run_output), self._notebook()
        for cell in (cells := _code_cells(notebook)):
            cell["metadata"].pop("gpuext_code", None)
        if output.suffix == ".ipynb":
            text = json.dumps(notebook, indent=1)
        else:
            text = "".join(str(one.get("text", "")) for cell in cells for one in cell["outputs"])
        try:
            write_atomically(output, text.encode(errors="replace"), durable=True)
            where = f"Its output is in {output}."
        except OSError as error:
            where = f"Cannot write {output}: {error.strerror}. Its output is in {self._file}."
        self._record.run_output = None
        self._session.save()
        return where

    def _notebook(self) -> Any:
        return json.loads(self._file.read_bytes())

    def _keep(self, notebook: Any) -> None:
        write_atomically(self._file, json.dumps(notebook).encode(), durable=True)


def read_run(text: str, output: str) -> Any:
    """The notebook without its outputs. Raises for a run that could not be carried out."""
    try:
        notebook = json.loads(text)
        for cell in _code_cells(notebook):
            cell.update(source="".join(cell["source"]), outputs=[], execution_count=None)
        msgspec.convert(_codes(notebook), list[str])
    except (ValueError, KeyError, TypeError, AttributeError, RecursionError, msgspec.ValidationError):
        raise UsageError("That is not a notebook. Send the text of a .ipynb file.") from None
    if not Path(output).is_absolute() or not os.path.isdir(Path(output).parent) or os.path.isdir(output):
        raise UsageError("The output needs the full path of a file, in a folder that exists.")
    return notebook


def _codes(notebook: Any) -> list[str]:
    return [cell["metadata"].get("gpuext_code", cell["source"]) for cell in _code_cells(notebook)]


def _code_cells(notebook: Any) -> list[dict[str, Any]]:
    return [cell for cell in notebook["cells"] if cell["cell_type"] == "code" and isinstance(cell["metadata"], dict)]
