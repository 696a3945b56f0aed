"""`run --detach`: the box runs the notebook by itself, and the hub gathers its output whenever it is there."""

from __future__ import annotations

import contextlib
import json
import os
from collections.abc import Awaitable, Callable, Iterator
from pathlib import Path
from typing import Any

import msgspec

from ...checkpoint.storage.manifest import Manifest
from ...link.tasks import Tasks
from ...model.errors import GpuextError, UsageError
from ...model.sweeps import CODE_KEY
from ...model.text import last_lines
from ...protocol.calls import ForgetRun, GetRunOutputs, StartRun
from ...system import write_atomically
from ..box.box import Box
from ..box.lease import Lease
from ..files.project_folder import ProjectFolder
from ..state.context import SessionContext


class DetachedRun:
    """A run's notebook, kept in the session's folder with the output of every cell that a checkpoint at home holds."""

    def __init__(self, session: SessionContext, folder: ProjectFolder) -> None:
        self._session = session
        self._record = session.record
        self._folder = folder
        self._file = session.dir / "run.ipynb"
        self._waking = Tasks()
        #: Gives the outputs of a cell that has succeeded, if the log of cells has them.
        self.logged_outputs: Callable[[int], list[dict[str, Any]] | None] = lambda index: None

    @property
    def waits_for_box(self) -> bool:
        return bool(self._record.run_output and self._waking)

    def progress(self, lease: Lease | None) -> str | None:
        """For `status`."""
        if not self._record.run_output:
            return None
        job = lease and lease.box.state.run
        if not job:
            return "waits for a box" if lease or self._waking else "is paused: `wake` goes on with it, `down` ends it"
        return "is over, and is being collected" if job.verdict is not None else f"is at cell {job.done + 1}"

    def code_of(self, index: int) -> str:
        return str(_code_cells(self._notebook())[index]["source"])

    async def start(self, lease: Lease, notebook: Any, output: str) -> None:
        """With what `read_run` has passed."""
        await lease.box.link.call(ForgetRun())
        await lease.saver.save()  # or the checkpoint would still say how far an earlier run got
        self._keep(notebook)
        self._record.run_output = output
        self._session.save()
        await self.hand_to(lease)

    async def hand_to(self, lease: Lease) -> None:
        if self._record.run_output:
            if not lease.box.state.run:
                lease.saver.cell_begins()
            await lease.box.link.call(StartRun(_codes(self._notebook())))

    def wait_for_box(self, wake: Callable[[], Awaitable[None]]) -> None:
        """Call `wake` in the background, until `pause`."""

        async def attempt() -> None:
            try:
                await wake()
            except GpuextError as error:
                self._session.report.announce("finished", f"The detached run is paused. {error}")

        if self._record.run_output:
            self._waking.spawn(attempt())

    def pause(self) -> None:
        """Between two boxes. `wake` goes on with it."""
        self._waking.cancel()

    def announce_giving_up(self) -> None:
        if self._record.run_output:
            self._session.report.announce(
                "finished",
                "The detached run is paused, as it keeps losing its box before it has saved anything new. "
                "Put its loop at the top level of a cell or over `resumable`, or leave out --spot. `wake` tries again.",
            )

    @contextlib.contextmanager
    def set_aside(self) -> Iterator[None]:
        """A box that starts inside this does not go on with the run."""
        output = self._record.run_output
        self._record.run_output = None
        try:
            yield
        finally:
            self._record.run_output = output

    async def gather(self, box: Box, manifest: Manifest) -> None:
        """Before the session goes on from this checkpoint, since no later box runs its cells again."""
        if self._record.run_output and manifest.run_cells is not None:
            await self.fetch_outputs(box, manifest.run_cells)

    async def fetch_outputs(self, box: Box, count: int) -> None:
        """Also those of the next cell if it was cut short, which stand until it has run again."""
        notebook = self._notebook()
        has_news = False
        wanted = [pair for pair in enumerate(_code_cells(notebook)[: count + 1]) if pair[1]["execution_count"] is None]
        for index, cell in wanted:
            reply = await box.link.call(GetRunOutputs(index))
            with contextlib.suppress(ValueError, RecursionError):
                outputs = json.loads(bytes(reply.body))
                if isinstance(outputs, list):
                    cell["outputs"] = [one for one in outputs if isinstance(one, dict)]
                    cell["execution_count"] = index + 1 if index < count else None
                    has_news = True
        if has_news:
            self._keep(notebook)

    def finish(self, verdict: str) -> None:
        """`verdict` is why the run failed, or empty."""
        name = self._record.name
        text = f"The run {name} has stopped. {last_lines(verdict)}." if verdict else f"The run {name} has finished."
        if verdict:
            self._session.note_problem(text)
        self._session.report.announce("finished", f"{text} {self._deliver()}")

    async def call_off(self, lease: Lease | None) -> None:
        if self._record.run_output:
            self.pause()
            self._session.report.warn(f"The detached run was ended early. {self._deliver()}")
            if lease:
                with contextlib.suppress(GpuextError):
                    await lease.box.link.call(ForgetRun())

    def _deliver(self) -> str:
        """Ends the run. Returns where its output is."""
        assert self._record.run_output
        output = self._folder.place_for(Path(self._record.run_output))
        notebook = self._notebook()
        cells = _code_cells(notebook)
        for index, cell in enumerate(cells):
            cell["metadata"].pop(CODE_KEY, None)
            # A box that was lost may have left it in the store.
            if cell["execution_count"] is None and (outputs := self.logged_outputs(index)) is not None:
                cell.update(outputs=outputs, execution_count=index + 1)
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
    return [cell["metadata"].get(CODE_KEY, cell["source"]) for cell in _code_cells(notebook)]


def _code_cells(notebook: Any) -> list[dict[str, Any]]:
    return [cell for cell in notebook["cells"] if cell["cell_type"] == "code" and isinstance(cell["metadata"], dict)]
