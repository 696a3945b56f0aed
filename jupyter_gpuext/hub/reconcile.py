"""Hold the ledger against each provider's own list, and end kept disks when their time is up."""

from __future__ import annotations

import asyncio
import contextlib
import logging
import re
import time
from collections.abc import Callable, Mapping
from decimal import Decimal

from ..model.api import ClientContext
from ..model.errors import GpuextError, Transient
from ..model.offers import Offer
from ..model.states import BoxState
from ..model.text import last_lines, printable, some, with_reasons
from ..providers.base import Access, Instance, Provider
from ..providers.endpoints import Offline, variable
from ..settings import Settings
from .fleet import Fleet
from .ledger import Ledger
from .records import BoxRecord, Setup
from .supervisor import Supervisor

log = logging.getLogger(__name__)

EVERY_S, EXPIRY_EVERY_S = 600, 5
#: AWS is asked in every region.
LIST_S = 30
#: So long after a release, a list may still show the box.
LAG_S = 60


class Reconciler:
    def __init__(
        self,
        ledger: Ledger,
        fleet: Fleet,
        supervisors: Mapping[str, Supervisor],
        create: Callable[[str, str, Setup], Supervisor],
    ) -> None:
        self._ledger, self._fleet, self._supervisors, self._create = ledger, fleet, supervisors, create
        #: The hub has no keys of its own, so it goes on with those that it has met.
        self._environs: list[dict[str, str]] = []

    @property
    def awaits_expiry(self) -> bool:
        return any(box.has_expired(float("inf")) for box in self._ledger.all_boxes())

    async def run(self) -> None:
        checking: asyncio.Task[None] | None = None
        check_at = 0.0
        try:
            while True:
                for box in self._ledger.all_boxes():
                    if box.has_expired(self._ledger.clock.now()):
                        self._supervisors[box.session].disposal.finish_unfinished()
                    self._remember(box.session)
                if time.monotonic() >= check_at and (not checking or checking.done()):
                    check_at, checking = time.monotonic() + EVERY_S, asyncio.ensure_future(self._check_unasked())
                await asyncio.sleep(EXPIRY_EVERY_S)
        finally:
            if checking:
                checking.cancel()

    async def check(self, environ: Mapping[str, str] | None = None) -> list[str]:
        """With a client's keys, or else with all that are known. Returns what there is to say besides sessions."""
        if environ and environ not in self._environs:
            self._environs.append(dict(environ))
        accounts: dict[object, tuple[str, Provider, Access]] = {}
        notes = []
        for known in [environ] if environ else list(self._environs):
            access = self._fleet.access(Settings(), known)
            for name, provider in self._fleet.providers.clouds()[0].items():
                try:
                    if key := await provider.key(access):
                        accounts[name, known.get(variable(name, "URL")), key.fingerprint] = (name, provider, access)
                except GpuextError as error:
                    notes.append(f"{provider.title} could not be checked for stray boxes. {error}")
        stopped = [box for box in self._ledger.all_boxes() if box.is_rented and box.state is BoxState.STOPPED]
        checks = [*(self._check_account(*account) for account in accounts.values()), *map(self._check_disk, stopped)]
        return [printable(note) for note in [*notes, *await asyncio.gather(*checks)] if note]

    def _remember(self, session: str) -> None:
        with contextlib.suppress(GpuextError):
            if (environ := self._fleet.environs.of(session)) and environ not in self._environs:
                self._environs.append(environ)

    async def _check_unasked(self) -> None:
        try:
            for session in self._fleet.environs.sessions():
                self._remember(session)
            await self.check()
        except Exception:
            log.exception("Reconciling failed")

    async def _check_account(self, name: str, provider: Provider, access: Access) -> str | None:
        asked_at = self._ledger.clock.now()
        try:
            try:
                listed = await asyncio.wait_for(provider.boxes(access), LIST_S)
            except asyncio.TimeoutError:
                raise Transient("It did not answer. Try again later.") from None
            others = []
            for instance in listed:
                box_id = (instance.label or "").removeprefix(self._fleet.label_prefix)
                if re.fullmatch(rf"{re.escape(name)}-[0-9a-f]{{8}}", box_id):
                    await self._check_own(box_id, instance, name, access, asked_at)
                elif not (instance.label or "").startswith(self._fleet.label_prefix):
                    others.append(f"{last_lines(instance.label or '')} ({instance.state})")
            await self._settle_strays(name)
            await provider.tidy(access)
        except Offline:
            return None
        except GpuextError as error:
            return f"{provider.title} could not be checked for stray boxes. {error}"
        return f"On {provider.title}, rented from another laptop and left alone: {some(others)}." if others else None

    async def _check_own(self, box_id: str, instance: Instance, provider: str, access: Access, asked_at: float) -> None:
        box = self._ledger.box(box_id)
        if box and (box.state is not BoxState.DESTROYED or (box.released_at or 0) > asked_at - LAG_S):
            return
        if not box:
            box = self._adopt(box_id, instance, provider)
        supervisor = self._supervisors[box.session]
        if not self._fleet.environs.of(box.session):
            self._fleet.environs.keep(box.session, access.environ)
        handler, described, _ = self._fleet.handles(box, access.ask)
        await handler.own(described, instance, access)
        if box.state is BoxState.RUNNING:
            supervisor.disposal.note_stray(box)
        else:
            supervisor.session.report.warn(
                f"{box.id} has turned up at {handler.title} after its release, and is destroyed."
            )
            self._ledger.note_running(box, BoxState.DESTROYING, since=box.released_at)
            supervisor.disposal.finish_unfinished()

    def _adopt(self, box_id: str, instance: Instance, provider: str) -> BoxRecord:
        """It is destroyed only on the user's word: a laptop that was cloned from this one has the same label."""
        setup = Setup("any", "", ClientContext("", ""))
        session = self._create(box_id, f"stray:{box_id}", setup).session
        session.save()
        price = instance.price_per_hour if instance.state != "stopped" else None
        offer = Offer(provider, price if price and price.is_finite() else Decimal(0), region=instance.region or "")
        box = BoxRecord(
            box_id, session.record.id, self._fleet.label_prefix + box_id, "", offer, setup, was_reached=True
        )
        box.can, box.is_stray = self._fleet.providers[provider].capabilities, True
        self._ledger.note_running(box, BoxState.RUNNING)
        return box

    async def _settle_strays(self, provider: str) -> None:
        for box in self._ledger.all_boxes():
            if box.is_stray and box.offer.provider == provider and await self._fleet.look(box) == "ending":
                self._ledger.save_box(box, BoxState.DESTROYING)
                self._supervisors[box.session].disposal.finish_unfinished()

    async def _check_disk(self, seen: BoxRecord) -> None:
        """A stopped box may have been deleted by its provider, or have started by itself, as a bid that wins does."""
        supervisor = self._supervisors[seen.session]
        if await self._fleet.look(seen) in (None, "stopped", "stopping") or supervisor.lock.locked():
            return
        async with supervisor.lock:
            box, report = self._ledger.box(seen.id), supervisor.session.report
            if not box or box.state is not BoxState.STOPPED:
                return
            if (state := await self._fleet.look(box)) == "ending":
                lost = f" Lost with it: {with_reasons(box.stranded)}." if box.stranded else ""
                report.warn(f"The disk of {box.id} is gone from {box.offer.provider}.{lost}")
                await supervisor.disposal.release(box, keep_disk=False)
            elif state == "running":
                report.warn(f"{box.id} was stopped, and runs again. It is stopped once more.")
                self._ledger.note_running(box, BoxState.STOPPING)
                await supervisor.disposal.release(box, keep_disk=True)
