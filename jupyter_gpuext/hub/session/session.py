"""A session's work: what it has whichever box it is on."""

from __future__ import annotations

import contextlib
import secrets

from ...home import Home
from ...link.tasks import Changes
from ...model.errors import GpuextError, needs_consent
from ...model.text import first_line, some
from ...protocol.calls import HaltCell, KillKernel
from ...protocol.from_client import Interrupt
from ..box.lease import Lease
from ..box.ports import Ports
from ..cells.long_cells import LongCells
from ..cells.output import Output
from ..cells.requests import Requests
from ..checkpoints.saved import SavedCheckpoints
from ..files.project_folder import ProjectFolder
from ..fleet.fleet import Fleet
from ..state.context import SessionContext
from ..state.events import Events, waiting_caller
from ..state.ledger import Ledger
from ..state.records import SessionRecord
from .detached_run import DetachedRun

#: How long an interrupted cell has to end before its kernel is killed.
INTERRUPT_GRACE_S = 10


class Session(SessionContext):
    """A notebook's folder, checkpoints, queue and output, and its lease on a box while it has one."""

    def __init__(self, record: SessionRecord, home: Home, ledger: Ledger, events: Events, fleet: Fleet) -> None:
        super().__init__(record, home, ledger, events)
        self.fleet = fleet
        self.folder = ProjectFolder(self)
        self.checkpoints = SavedCheckpoints(self)
        self.output = Output(self)
        self.requests = Requests(self, self.output)
        self.long_cells = LongCells(self, self.requests)
        self.ports = Ports(self)
        self.detached_run = DetachedRun(self, self.folder)
        self.detached_run.logged_outputs = self.output.log.outputs_of_run
        self.output.log.code_of_run = self.detached_run.code_of
        self.lease: Lease | None = None
        #: Notified when the lease or the running cell changes.
        self.changes = Changes()
        if self.settings.store:
            self.checkpoints.buckets.use_keys(fleet.environs.of(record.id))

    @property
    def cell(self) -> str | None:
        """The id of the running cell."""
        return self.requests.cell_sent or (self.lease.box.state.cell if self.lease else None)

    @property
    def cells_not_run(self) -> list[str]:
        """The first line of each cell that was queued last and never ran."""
        return [first_line(code) for code in self.output.log.never_ran(has_kernel=self.output.client is not None)]

    def use(self, lease: Lease | None) -> None:
        """For the lifecycle, when a lease begins or ends."""
        self.lease = lease
        self.requests.use(lease)
        self.output.use(lease)
        self.long_cells.forget()
        self.ports.use(lease.box.link if lease else None)
        self.changes.notify()

    def touch(self) -> None:
        """The user has done something, so the box is not idle."""
        if self.lease:
            self.lease.box.idle.touch()

    def use_environ(self, environ: dict[str, str] | None) -> None:
        """Each login has an ssh-agent of its own, so the newest client's replaces the one on record."""
        if environ and "SSH_AUTH_SOCK" in environ and environ["SSH_AUTH_SOCK"].isprintable():  # the ledger is UTF-8
            for setup in (self.record.setup, *([self.lease.box.record.setup] if self.lease else [])):
                setup.context.environ["SSH_AUTH_SOCK"] = environ["SSH_AUTH_SOCK"]

    def dismiss_client(self, reason: str) -> None:
        """The relay's id stops being valid, which it learns when it connects again."""
        self.report.log(reason)
        self.requests.drop_waiting()
        self.output.log.kernel_is_gone()
        self.record.relay = None
        self.save()
        self.output.disconnect()

    async def stop_cell(self) -> None:
        """Let a loop save, then interrupt the cell, and kill its kernel if that does not end it."""
        if self.lease and (self.cell or self.lease.box.state.run):
            self.report.progress("Stopping the running cell")
            await self.lease.box.link.call(HaltCell())
        cell = self.cell
        if not self.lease or not cell:
            return
        self.report.stage("Interrupting the running cell")
        await self.lease.box.link.ready()
        self.requests.interrupt(Interrupt(cell, secrets.token_hex(4)))
        if not await self.changes.until(lambda: not self.cell, INTERRUPT_GRACE_S) and self.lease:
            self.report.warn("The cell ignored the interrupt, so its kernel was killed.")
            await self.lease.box.link.call(KillKernel())
            await self.changes.until(lambda: not self.cell, INTERRUPT_GRACE_S)

    async def confirm_interrupt(self, purpose: str, *, ends_processes: bool = True) -> None:
        """Raises if a cell or a job is running, and the user does not agree to end it."""
        caller = waiting_caller()
        if caller and (caller.may_interrupt or caller.yes):
            return
        if self.lease and not self.lease.box.about:  # a new hub does not know yet whether a cell runs
            with contextlib.suppress(GpuextError):
                await self.lease.box.link.ready()
        if self.cell:
            if not await self.report.confirm(f"A cell is running. Interrupt it and {purpose}?"):
                raise needs_consent("A cell is running.", f"Wait for it, or add --yes to interrupt it and {purpose}.")
        elif self.lease and ends_processes:
            jobs = await self.lease.box.process_names(only_jobs=True)
            running = self.mask(f"Still running on the box: {some(jobs)}.")
            them = "them" if jobs[1:] else "it"
            if jobs and not await self.report.confirm(f"{running} End {them} and {purpose}?"):
                raise needs_consent(running, f"Wait for {them}, or add --yes to end {them} and {purpose}.")

    def close(self) -> None:
        """The hub is ending. The box stays as it is, for the next hub."""
        self.detached_run.pause()
        self.ports.close()
        self.output.close()
        if self.lease:
            self.lease.close()
