"""Hold the ledger against each provider's own list."""

from __future__ import annotations

import asyncio
import contextlib
import logging
import re
import time
from collections.abc import Callable, Mapping
from decimal import Decimal

from ...link.tasks import within
from ...model.api import ClientContext
from ...model.errors import GpuextError, Transient
from ...model.offers import Offer
from ...model.states import BoxState
from ...model.text import last_lines, printable, some
from ...providers.abilities import Billing, ability
from ...providers.base import Access, Instance, Provider
from ...providers.endpoints import Offline, variable
from ...settings import Settings
from ..state.ledger import Ledger
from ..state.records import BoxRecord, Setup
from .fleet import Fleet
from .releases import Releases

log = logging.getLogger(__name__)

EVERY_S = 600
KEYS_EVERY_S = 5
#: AWS is asked in every region.
LIST_S = 30
#: So long after a release, a list may still show the box.
LAG_S = 60


class Reconciler:
    """Finds boxes of ours that the ledger lacks or has wrong, every ten minutes and when asked."""

    def __init__(
        self,
        ledger: Ledger,
        fleet: Fleet,
        releases_of: Callable[[str], Releases],
        create_session: Callable[[str, Setup], str],
    ) -> None:
        """`create_session` makes one for a stray box, and returns its id."""
        self._ledger = ledger
        self._fleet = fleet
        self._releases_of = releases_of
        self._create_session = create_session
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
                    self._remember(box.session)
                if time.monotonic() >= check_at and (not checking or checking.done()):
                    check_at = time.monotonic() + EVERY_S
                    checking = asyncio.ensure_future(self._check_unasked())
                await asyncio.sleep(KEYS_EVERY_S)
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
                listed = await within(ability(provider, Billing).boxes(access), LIST_S)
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
            # What this removes also tells whether a box that is being destroyed was ever billed.
            if self._ledger.is_on_disk and not self._is_destroying(name):
                await ability(provider, Billing).tidy(access)
        except Offline:
            return None
        except GpuextError as error:
            return f"{provider.title} could not be checked for stray boxes. {error}"
        return f"On {provider.title}, rented from another laptop and left alone: {some(others)}." if others else None

    def _is_destroying(self, provider: str) -> bool:
        boxes = self._ledger.all_boxes()
        return any(box.offer.provider == provider and box.state is BoxState.DESTROYING for box in boxes)

    async def _check_own(self, box_id: str, instance: Instance, provider: str, access: Access, asked_at: float) -> None:
        box = self._ledger.last_on_machine(box_id)
        if box and (box.state is not BoxState.DESTROYED or (box.released_at or 0) > asked_at - LAG_S):
            return
        if not box:
            box = self._adopt(box_id, instance, provider)
        if not self._fleet.environs.of(box.session):
            self._fleet.environs.keep(box.session, access.environ)
        handler, described, _ = self._fleet.handles(box, access.ask)
        await ability(handler, Billing).own(described, instance, access)
        releases = self._releases_of(box.session)
        if box.state is BoxState.RUNNING:
            releases.note_stray(box)
        else:
            releases.session.report.warn(
                f"{box.id} has turned up at {handler.title} after its release, and is destroyed."
            )
            self._ledger.note_running(box, BoxState.DESTROYING, since=box.released_at)
            releases.finish_unfinished()

    def _adopt(self, box_id: str, instance: Instance, provider: str) -> BoxRecord:
        """It is destroyed only on the user's word: a laptop that was cloned from this one has the same label."""
        setup = Setup("any", "", ClientContext("", ""))
        session = self._create_session(box_id, setup)
        price = instance.price_per_hour if instance.state != "stopped" else None
        offer = Offer(provider, price if price and price.is_finite() else Decimal(0), region=instance.region or "")
        label = self._fleet.label_prefix + box_id
        can = self._fleet.providers[provider].capabilities
        box = BoxRecord(box_id, session, label, "", offer, setup, was_reached=True, can=can, is_stray=True)
        self._ledger.note_running(box, BoxState.RUNNING)
        return box

    async def _settle_strays(self, provider: str) -> None:
        for box in self._ledger.all_boxes():
            if box.is_stray and box.offer.provider == provider and await self._fleet.look(box) == "ending":
                self._ledger.save_box(box, BoxState.DESTROYING)
                self._releases_of(box.session).finish_unfinished()

    async def _check_disk(self, box: BoxRecord) -> None:
        if await self._fleet.look(box) not in (None, "stopped", "stopping"):
            await self._releases_of(box.session).settle_changed_disk(box.id)
