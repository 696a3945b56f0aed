"""Carry out an `attach` that has been planned and agreed to, or leave the session as it was."""

from __future__ import annotations

import asyncio
import contextlib
import time
from dataclasses import replace
from pathlib import Path

from ..link.tasks import uninterrupted
from ..model.api import AttachRequest, Backlog, Outcome
from ..model.errors import BoxGone, GpuextError, Refused
from ..model.states import BoxState, State, Trigger
from ..model.targets import parse_target
from ..model.text import counted, slug
from ..model.units import format_duration, format_price
from ..settings import OF_ALLOCATION, Settings
from .actions import confirm_interrupt, destroy_stopped_boxes, dismiss_client
from .away import allocation_line
from .core import Hub
from .guarding import TELL_S, tell_limits
from .live_box import LiveBox
from .packages import additions_file
from .records import BoxRecord, SessionRecord, Setup
from .shortlist import Shortlist
from .status import session_info
from .supervisor import Supervisor

_AT_START = ("setup", "data", *OF_ALLOCATION)


def keeps_its_box(supervisor: Supervisor, setup: Setup, request: AttachRequest) -> bool:
    if not (live := supervisor.live) or not supervisor.fleet.same_box_serves(supervisor.session.record.setup, setup):
        return False
    return not request.offer or request.offer.strip().lower() == live.box.offer.id


class Attachment:
    def __init__(
        self, hub: Hub, supervisor: Supervisor, request: AttachRequest, setup: Setup, shortlist: Shortlist
    ) -> None:
        self._shortlist = shortlist
        self._hub, self._supervisor, self._request, self._setup = hub, supervisor, request, setup
        self._session, self._record = supervisor.session, supervisor.session.record
        self._was_ended = self._record.state is State.ENDED
        self._joining = request.relay is not None and request.relay != self._record.relay
        self._resuming = request.resume and (self._record.head is not None or supervisor.live is not None)
        self._starts_clean = not self._resuming and (request.fresh or self._joining or self._was_ended)
        self._notes: list[str] = []

    async def run(self) -> Outcome:
        supervisor, record = self._supervisor, self._record
        await self._wait_for_box()
        self._refuse_unless_free()
        if self._request.resume and not self._resuming:
            self._session.report.warn(
                "There is nothing to resume, so this is a new session. `status --all` lists the others."
            )
        if self._starts_clean:
            await supervisor.detached_run.call_off()
        if self._joining and record.relay:
            dismiss_client(supervisor, "A new kernel takes over the session.")
        if supervisor.live and not keeps_its_box(supervisor, self._setup, self._request):
            report = self._session.report
            await self._hub.fleet.probe(self._setup, await self._shortlist.best(report), report.ask)
            await confirm_interrupt(supervisor, "move the session")
            await supervisor.release(leaving=True)
        elif supervisor.live and self._starts_clean:
            await supervisor.stop_cell()
            await supervisor.live.save()
            await supervisor.outbox.drain(supervisor.live)
        before, environ, secrets = replace(record), self._hub.fleet.environs.of(record.id), self._session.secrets
        try:
            variables = await self._start()
        except BaseException:
            await uninterrupted(self._undo(before, environ, secrets))
            raise
        backlog = await self._backlog() if self._resuming and self._request.relay else []
        if self._request.relay:
            record.relay, record.kernel, record.detached_relay = (
                self._request.relay,
                self._request.kernel,
                None,
            )
        self._session.save()
        self._hub.write_ssh_config()
        await destroy_stopped_boxes(supervisor, "moving on")
        return Outcome(self._message(variables), session_info(supervisor), variables=variables, backlog=backlog)

    async def _wait_for_box(self) -> None:
        """Whether a cell is running is known only once the agent answers."""
        supervisor = self._supervisor
        if not supervisor.live:
            return
        supervisor.use_environ(self._setup.context.environ)
        if supervisor.fleet.same_box_serves(self._record.setup, self._setup):
            supervisor.live.box.setup = self._setup  # a new key or ssh_config may be what it takes
            try:
                await supervisor.live.link.ready()
            except BoxGone:
                await supervisor.release()

    def _refuse_unless_free(self) -> None:
        request, supervisor = self._request, self._supervisor
        if not self._joining or request.resume or request.fresh:
            return
        if supervisor.cell or self._record.run_output:
            raise Refused(
                "A cell from before is still running on the box. Add --resume to follow it, or --fresh to end it."
            )
        if supervisor.outbox.client and request.kernel != self._record.kernel:
            raise Refused("Another kernel is attached to this session. Add --resume or --fresh to take it over.")

    async def _start(self) -> list[str]:
        supervisor, session, record, request = self._supervisor, self._session, self._record, self._request
        if request.name or not record.name or self._was_ended:
            default = record.name or slug(
                Path(request.notebook).stem if request.notebook else Path(self._setup.folder).name, "session"
            )
            record.name = self._hub.free_name(request.name or default, supervisor)
        if request.relay:
            record.key, record.notebook = request.key, request.notebook
        if self._was_ended:
            record.since, record.first_span, record.warned = time.time(), session.ledger.books.next_id, []
        session.vault.buckets.use_keys(request.provider_environ)
        settings = Settings(**self._setup.settings)
        if (
            self._hub.fleet.is_made_to_order(parse_target(self._setup.target))
            or settings.store
            or settings.notice_from != "auto"
        ):
            self._hub.fleet.environs.keep(record.id, request.provider_environ)
        if self._was_ended and not self._resuming:
            additions_file(session).unlink(missing_ok=True)
        changed = [
            f"`{name}`" for name in _AT_START if record.setup.settings.get(name) != self._setup.settings.get(name)
        ]
        if supervisor.live and changed:
            session.report.warn(f"A change to {' or '.join(changed)} applies when a box starts. Run `sleep` for that.")
        session.secrets = request.secrets
        session.configure(self._setup)
        session.touch()
        refill = await self._choose_variables()
        if not supervisor.live:
            variables = await supervisor.wake(self._shortlist)
            record.first_price = supervisor.box.price_per_hour * settings.nodes if supervisor.box else None
            return variables
        self._warn_of_misfit(supervisor.live.box)
        session.ledger.save_box(supervisor.live.box, BoxState.RUNNING)
        await self._tell_box(supervisor.live)
        if not refill:
            return []
        session.report.stage("Restarting the kernel")
        return await supervisor.live.refill.restore_head(afresh=True)

    async def _tell_box(self, live: LiveBox) -> None:
        live.configure()
        await tell_limits(self._session)
        await live.send_environ()

    def _warn_of_misfit(self, box: BoxRecord) -> None:
        rules = self._session.settings.filters(None).rules() if box.offer.gpu_count and not self._request.offer else []
        if broken := [rule.name for rule in rules if not rule.passes(box.offer)]:
            self._session.report.warn(f"{box.id} is kept, and does not pass {', '.join(broken)}. `sleep` replaces it.")

    async def _choose_variables(self) -> bool:
        """Point the session at the checkpoint that it is to go on from. Returns whether that changed."""
        vault, record, request = self._session.vault, self._record, self._request
        current, live = vault.find(record.head), self._supervisor.live
        if self._starts_clean:
            if current and current.variables:
                vault.pin(current.id)
                record.earlier = None if current.id == record.brought_home else current.id
            if earlier := vault.find(record.earlier):
                held = counted(len(earlier.variables), "variable")
                self._notes.append(f"Checkpoint {earlier.id} holds the {held} from before: `attach --resume` takes it.")
            self._supervisor.outbox.spool.keep_newest()
            await self._continue_from(None)
            if request.parcel:
                await vault.take_parcel(self._hub.home.parcel(request.parcel))
            return True
        if not self._resuming or not record.earlier:
            return False
        # Taken or passed over, it is offered once: running this line again must not turn the clock back.
        wanted, record.earlier = record.earlier, None
        if self._supervisor.cell:
            return False
        current = await live.save() if live else current
        if current and current.variables:
            if self._joining:
                return False  # work since then is what a new kernel resumes
            vault.pin(current.id)
            self._notes.append(f"`restore {current.id}` brings back the variables that this replaced.")
        await self._continue_from(wanted)
        return True

    async def _continue_from(self, checkpoint: str | None) -> None:
        if self._supervisor.live:
            self._supervisor.live.collecting = False
        async with self._session.vault.lock:
            self._session.vault.continue_from(checkpoint)

    async def _undo(self, before: SessionRecord, environ: dict[str, str], secrets: dict[str, str]) -> None:
        """A failed attach leaves the session as it was."""
        session, record = self._session, self._record
        record.earlier, record.since, record.first_span = before.earlier, before.since, before.first_span
        session.vault.continue_from(before.head)
        session.secrets = secrets
        if before.head or not self._was_ended:
            session.configure(before.setup)
            self._hub.fleet.environs.keep(record.id, {**environ, **self._hub.fleet.environs.of(record.id)})
        if live := self._supervisor.live:
            live.collecting = True
            with contextlib.suppress(GpuextError, asyncio.TimeoutError):
                await asyncio.wait_for(self._tell_box(live), 2 * TELL_S)
        if self._was_ended and session.state is not State.ENDED:
            session.fire(Trigger.END)
        self._supervisor.disposal.forget_keys_if_done()

    async def _backlog(self) -> list[Backlog]:
        supervisor = self._supervisor
        assert self._request.relay
        backlog = supervisor.outbox.spool.hand_to(self._request.relay)
        if supervisor.live and self._joining:
            with contextlib.suppress(BoxGone):
                backlog += filter(None, [await supervisor.outbox.backlog(supervisor.live, repeat_question=True)])
        return backlog

    def _message(self, variables: list[str]) -> str:
        info = session_info(self._supervisor)
        box = self._supervisor.box
        assert box
        kind = " spot" * box.offer.spot
        unpriced = "charged as the cluster charges" if box.can.is_queued else "free"
        total = box.price_per_hour * (1 + len(info.workers))
        price = f"{format_price(total)} USD an hour{kind}" if total else unpriced
        others = f" and {counted(len(info.workers), 'more node')} like it" * bool(info.workers)
        lines = [f"Attached to {info.target} as {info.name}: box {info.box_id} ({info.hardware}){others}, {price}."]
        if variables:
            lines.append(f"{'Restored' if self._resuming else 'Carried over'} {counted(len(variables), 'variable')}.")
        idle = self._session.settings.idle
        lines.append(f"It sleeps after {format_duration(idle)} idle." if idle else "It never sleeps by itself.")
        if self._hub.fleet.capabilities(box).borrowed:
            lines.append("With the laptop away, the kernel stays up on the host.")
        elif box.can.is_queued and idle:
            lines.append(allocation_line(box))
        return "\n".join([lines[0], " ".join(lines[1:]), *self._notes])
