"""One run that a host has: the laptop only looks, passes requests on, and at the end takes the session over."""

from __future__ import annotations

import asyncio
import json
import os
import shutil
import time
from dataclasses import replace
from decimal import ROUND_DOWN, Decimal
from functools import partial
from pathlib import Path
from typing import TypeVar

from ...home import Home
from ...link.shell import Shell, quote_path
from ...link.tasks import within
from ...link.transport import Transport
from ...model.api import Ask, Event, SessionInfo, nobody
from ...model.errors import GpuextError, NotFound, Unreachable
from ...model.states import State
from ...model.targets import parse_target
from ...model.text import printable, some, with_reasons
from ...model.units import format_duration
from ...providers.hosts.ssh import SshLogin
from ...settings import Settings
from ...sync.disk.ignore import IgnoreFile
from ...system import private_dir, write_atomically
from ..billing.limits import month_around
from ..files.open_sync import left_out_of
from ..fleet.fleet import Fleet
from ..session.registry import Sessions
from ..state.events import Events, Reporter
from ..state.laptop_settings import LaptopSettings
from ..state.ledger import Ledger
from .files import Homecoming, unpack_session
from .host import Host
from .messages import Ending, Question, Snapshot
from .record import Phase, ViaRecord

T = TypeVar("T")
#: For an answer that may first have to start the host's hub.
ANSWER_S = 90
LOGIN_S = 20


class ViaRun:
    """The laptop's knowledge of the run, and its contacts with the host."""

    def __init__(
        self,
        record: ViaRecord,
        home: Home,
        ledger: Ledger,
        events: Events,
        fleet: Fleet,
        sessions: Sessions,
        login: SshLogin,
    ) -> None:
        address = parse_target(record.host).address
        assert address
        self.record = record
        self.dir = home.state / "via" / record.id
        self.host = Host(address, record.root, login)
        #: A hand-over has it from start to end, and so does each contact.
        self.lock = asyncio.Lock()
        #: Why the last contact failed.
        self.trouble: str | None = None
        self.is_starting = False
        self.is_coming_home = False
        #: Where its results are, once they are home.
        self.news = ""
        self._home = home
        self._ledger = ledger
        self._events = events
        self._fleet = fleet
        self._sessions = sessions

    @property
    def exists(self) -> bool:
        """A user gives up on a host by removing the folder."""
        return self.dir.exists()

    @property
    def is_away(self) -> bool:
        return self.exists and (self.record.phase == "handed" or self.is_starting)

    @property
    def is_going_on(self) -> bool:
        """As against starting or winding up, which are soon over."""
        info = self.record.info
        return bool(info and (info.run or info.unreleased or info.stopped))

    @property
    def info(self) -> SessionInfo:
        record = self.record
        info = record.info or self._info_before_start()
        if self.is_starting:
            info = replace(info, state=State.STARTING, run="is being handed over")
        elif info.state is State.ENDED:
            info = replace(info, state=State.RELEASING, run="is over, and is coming home")
        cost = self._ledger.spans.usage(record.id, 0, self._ledger.clock.now())[1]
        return replace(
            info,
            run=f"{info.run or 'is over'} (via {record.host})",
            cost=round(float(cost), 4),
            folder=record.setup.folder,
            notebook=record.notebook,
            forwards=[],
            ssh_host=None,
            ssh_config=None,
            problem=" ".join(filter(None, [self.trouble, info.problem])) or None,
        )

    def enter(self, phase: Phase) -> None:
        self.record.phase = phase
        self.record.save(self.dir)

    def keep_digests(self, digests: dict[str, str]) -> None:
        write_atomically(self.dir / "digests.json", json.dumps(digests).encode(), durable=True)

    def cap_left(self) -> str:
        """What the monthly cap leaves for this run, after all else that the laptop knows of."""
        if (cap := LaptopSettings.of(self._home.config_file).read().monthly_cap) is None:
            return "off"
        now = self._ledger.clock.now()
        began = month_around(now)[0]
        spans = self._ledger.spans
        others = spans.spent_since(began, now) - spans.spent_by(self.record.id, began, now)
        return f"{max(cap - others, Decimal(0)).quantize(Decimal('0.0001'), ROUND_DOWN):f}"

    async def connect(self, ask: Ask = nobody) -> Transport:
        context = self.record.setup.context
        agent = context.environ.get("SSH_AUTH_SOCK", "")
        if not os.path.exists(agent) and (newer := os.environ.get("SSH_AUTH_SOCK")):  # after a restart of the laptop
            context.environ["SSH_AUTH_SOCK"] = newer
        access = replace(self._fleet.access(Settings(**self.record.setup.settings), {}, context), ask=ask)
        return await within(self.host.connect(access), LOGIN_S if ask is nobody else None)

    async def ask(self, question: Question, kind: type[T], report: Reporter) -> T:
        """An action takes as long as it takes, and may have questions for the user."""
        try:
            await self.connect(report.ask if question.action else nobody)
            return await within(self.host.call("ask", question, kind, report), None if question.action else ANSWER_S)
        except (Unreachable, NotFound, asyncio.TimeoutError) as error:
            self.note_trouble(error)
            last = self.info
            known = f"The last state of {last.name} is {last.state.value}" + f", and its run {last.run}" * bool(
                last.run
            )
            raise GpuextError(f"{self.trouble} {known}.", code=Unreachable.code) from None

    async def contact(self) -> None:
        """Learn where the run stands, and take the next step. A failure is left in `trouble`."""
        async with self.lock:
            try:
                if self.exists:
                    await self._contact()
                self.trouble = None
            except (GpuextError, OSError, asyncio.TimeoutError) as error:
                self.note_trouble(error)
            finally:
                self.is_coming_home = False

    def note_trouble(self, error: Exception) -> None:
        if isinstance(error, (Unreachable, asyncio.TimeoutError)):
            self.host.close()
        if self.is_coming_home:
            self.trouble = printable(f"The results are still on {self.record.host}. {error}")
            return
        self.note_silence(error.message if isinstance(error, GpuextError) else str(error))
        self.trouble = (
            f"{self.trouble} If the host is gone for good, release the run's box in the provider's console, "
            f"and remove {self.dir}."
        )

    def note_silence(self, why: str = "") -> None:
        seen_at = self.record.seen_at
        age = f"What is known is {format_duration(max(time.time() - seen_at, 1))} old." if seen_at else ""
        self.trouble = printable(" ".join(filter(None, [f"{self.record.host} does not answer.", why, age])))

    def forget(self) -> None:
        self.host.close()
        shutil.rmtree(self.dir, ignore_errors=True)
        for span in self._ledger.spans.open_spans():
            if span.session == self.record.id:
                self._ledger.end_span(span.box)

    async def _contact(self) -> None:
        record = self.record
        transport = await self.connect()
        if record.phase == "handed":
            seen = await within(self.host.call("look", self.cap_left(), Snapshot), ANSWER_S)
            self._ledger.mirror_spans(record.id, seen.spans)
            self.is_starting = seen.is_starting
            self.trouble = None
            record.info = seen.info
            record.seen_at = time.time()
            record.save(self.dir)
            # A box that is slow to go, or a disk that is kept, must not hold back what is there already.
            is_held = bool(seen.info and (seen.info.unreleased or seen.info.stopped))
            if seen.ending or (seen.has_output and is_held and not record.has_files):
                self.is_coming_home = True
                if seen.has_output:
                    await self._bring_files()
                if seen.ending:
                    await self._take_over(seen.ending, is_empty=not seen.has_output and not seen.spans)
                self.is_coming_home = False
        if record.phase != "handed":
            root = quote_path(record.root)
            await Shell(transport, "/").must(f"rm -rf {root}", to=f"remove {record.root}", otherwise="")
            self.forget()

    async def _bring_files(self) -> None:
        record = self.record
        spare = self._home.rescued / f"{record.name}-{record.id}"
        folder = Path(record.setup.folder)
        output = Path(record.output)
        digests = json.loads((self.dir / "digests.json").read_bytes())
        if is_missing := not folder.is_dir():
            folder = private_dir(spare)
        if not output.parent.is_dir():
            output = folder / output.name
        notebooks = map(Path, self._ledger.open_notebooks())
        homecoming = Homecoming(
            folder,
            output,
            {} if is_missing else dict(digests),
            self._home.trash / record.name,
            self.dir / "arriving",
            spare,
            [one.relative_to(folder).as_posix() for one in notebooks if one.is_relative_to(folder)],
            IgnoreFile(folder, left_out_of(folder, self._home, ())).rules(),
        )
        try:
            await self.host.download("results", homecoming.unpack)
        finally:
            self.keep_digests(digests if is_missing else dict(homecoming.digests))
        sentences = [f"Its folder is missing, so its files are in {spare}."] * is_missing
        if homecoming.conflicts:
            sentences.append(f"Files that you changed are as you left them, beside {some(homecoming.conflicts)}.")
        if homecoming.put_aside:
            sentences.append(f"In {spare}, as the project cannot take them: {with_reasons(homecoming.put_aside)}.")
        record.remarks = " ".join([record.remarks, *(one for one in sentences if one not in record.remarks)]).strip()
        record.has_files = True
        record.save(self.dir)
        self.news = printable(f"Its output is in {output}. {record.remarks}".strip())

    async def _take_over(self, ending: Ending, *, is_empty: bool) -> None:
        """It becomes an ended session of the laptop, like that of any other run."""
        own = self.record
        if ending.record and not is_empty:
            await self.host.download("session", partial(unpack_session, session_dir=self._home.session(own.id)))
            record = replace(
                ending.record,
                id=own.id,
                key=f"{own.key}:{own.id}",
                setup=own.setup,
                notebook=own.notebook,
                first_span=0,
                folder_mark=None,
                problem=" ".join(filter(None, [ending.record.problem, own.remarks])) or None,
            )
            for checkpoint, is_pinned in reversed(ending.checkpoints):
                self._ledger.save_checkpoint(own.id, checkpoint, pinned=is_pinned)
            report = self._sessions.adopt(record).session.report
            self._ledger.require_disk("The run stays on its host")
            report.warn(f"The run {own.name} is home from {own.host}. {self.news}".strip())
            self._events.publish(Event("state", own.id, state=State.ENDED))
        self.enter("home")

    def _info_before_start(self) -> SessionInfo:
        record = self.record
        return SessionInfo(
            name=record.name,
            state=State.STARTING,
            provider=parse_target(record.setup.target).provider,
            gpu=None,
            box_id=None,
            price_per_hour=0,
            cost=0,
            folder=record.setup.folder,
            remote_folder=None,
            id=record.id,
            target=record.setup.target,
            notebook=record.notebook,
            attached=False,
            hardware=None,
            idle_seconds=None,
            sleeps_in_seconds=None,
            budget=None,
            max_time_seconds=None,
            max_price=None,
            checkpoint=None,
            at_risk=[],
            problem=None,
            rents=True,
        )
