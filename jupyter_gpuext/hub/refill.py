"""Fill a box's kernel with variables: from a checkpoint on the laptop, or from the one that its own disk has."""

from __future__ import annotations

import contextlib
from collections.abc import Awaitable, Callable
from typing import Protocol

from ..checkpoint.contents import lost_by
from ..checkpoint.manifest import Manifest
from ..checkpoint.store import Store
from ..link.frames import Frame
from ..model.errors import Damaged, NotFound
from ..model.text import with_reasons
from .agent_link import AgentLink
from .ferry import Ferry
from .records import BoxRecord
from .session import Session


class Live(Protocol):
    box: BoxRecord
    link: AgentLink
    ferry: Ferry
    checkpoint: str | None
    collecting: bool


class Refill:
    def __init__(self, session: Session, live: Live) -> None:
        self._session, self._live = session, live
        #: It has started from its own newest checkpoint, and may have taken up its loop by itself.
        self._goes_on = False

    async def load(self, manifest: Manifest, source: Store, *, replace: bool) -> list[str]:
        """Returns the names that arrived, and warns of the others."""
        report = self._session.report
        await self._live.ferry.send(manifest, source, report.progress)
        report.progress(("Running the set-up cells, and loading" if manifest.setup else "Loading") + " the variables")
        reply = (await self._live.link.call("variables.load", Frame({"replace": replace}, manifest.encode()))).head
        for text in reply["notices"]:
            report.warn(str(text))
        if lost := lost_by(manifest, reply["loaded"], reply["failed"]):
            report.warn(f"Not on the box: {with_reasons(lost)}. Run the cells that make them again.")
        return [str(name) for name in reply["loaded"]]

    async def restore_head(self, *, afresh: bool = False) -> list[str]:
        """Fill the kernel from the session's checkpoint, or from the newest one before it that is whole."""
        record, vault = self._session.record, self._session.vault
        async with vault.lock:
            self._live.collecting = True
            goes_on, self._goes_on = self._goes_on, False
            if not afresh and (goes_on or record.head == self._live.checkpoint) and (info := vault.find(record.head)):
                return info.variables  # a stopped box starts from its own copy
            if afresh or self._live.checkpoint:
                await self._live.link.call("variables.clear")
            ids = [info.id for info in vault.list()]
            for checkpoint in ids[ids.index(record.head) :] if record.head in ids else []:
                try:
                    loaded = await self.load(vault.store.manifest(checkpoint), vault.store, replace=True)
                except (Damaged, NotFound):
                    self._session.report.warn(f"Checkpoint {checkpoint} is damaged, so the one before it is used.")
                    continue
                vault.continue_from(checkpoint)
                return loaded
            await self._live.link.call("variables.save")  # also proves that the kernel starts
            return []

    async def upload_head(self) -> None:
        """So that `restore_head` finds it there. That deals with one that is damaged."""
        record, vault = self._session.record, self._session.vault
        if record.head and record.head != self._live.checkpoint:
            with contextlib.suppress(Damaged, NotFound):
                await self._live.ferry.send(
                    vault.store.manifest(record.head), vault.store, self._session.report.progress
                )

    async def settle_its_own_work(self, before_adding: Callable[[Manifest], Awaitable[None]]) -> None:
        """A box that was lost, and has been started again, may hold a checkpoint that never came home."""
        record, vault, report = self._session.record, self._session.vault, self._session.report
        if not (self._live.box.stranded or self._live.box.can.is_queued) or not self._live.checkpoint:
            return
        head, is_current = record.head, self._live.box.lost_at == record.head
        if not is_current:
            await self._live.link.call("kernel.kill")  # it may have gone on with a cell that has since run elsewhere
        self._goes_on = is_current and (self._live.checkpoint == head or not vault.find(self._live.checkpoint))
        if vault.find(self._live.checkpoint):
            return
        async with vault.lock:
            manifest = await self._live.ferry.newest(to_fetch=True)
            store = await self._live.ferry.fetch(manifest, report.progress)
            await before_adding(manifest)
            vault.pin(vault.add(manifest, safe=True, store=store).id)
            if not is_current:
                vault.continue_from(head)
                report.warn(
                    f"{self._live.box.id} held variables that never came home. `restore {manifest.id}` has them."
                )
