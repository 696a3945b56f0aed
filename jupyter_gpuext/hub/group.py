"""The workers that go with a head: set up, kept level and released together. A session of one node has none."""

from __future__ import annotations

import asyncio
import contextlib
import secrets
import shutil
from collections.abc import Awaitable, Callable, Mapping
from dataclasses import asdict

from ..environment.recipe import Additions
from ..link.frames import Frame
from ..link.tasks import Progress, polls, together, uninterrupted
from ..link.transport import Transport
from ..model.errors import BoxGone, BoxStopped, GpuextError, Unreachable
from ..model.roster import Member, Roster
from ..model.states import BoxState
from ..model.text import printable, with_reasons
from ..sync.index import Effort
from .agent_link import AgentLink
from .disposal import Disposal
from .fleet import Fleet
from .folder import sync_state
from .records import UNSEEN_WORK, BoxRecord
from .session import Session
from .worker import Worker

#: Below those that the system hands out by itself. On one machine, groups and their nodes must not share any.
PORTS = range(20_000, 32_000)
#: How long a node is kept for its last files once the session has reached a limit.
PAST_LIMIT_S = 60
UNREACHABLE_S = 300


class Group:
    def __init__(
        self, session: Session, fleet: Fleet, head: BoxRecord, on_gone: Callable[[BoxRecord, BoxGone], None]
    ) -> None:
        self._session, self._fleet, self._head = session, fleet, head
        boxes = session.ledger.boxes(session.record.id)
        running = (box for box in boxes if box.rank and box.group == head.label and box.state is BoxState.RUNNING)
        self.workers = [Worker(session, fleet, box, on_gone) for box in sorted(running, key=lambda box: box.rank)]
        #: Until then, no worker holds anything of the user's own.
        self._is_in_use = False
        self._roster: Roster | None = None

    @property
    def boxes(self) -> list[BoxRecord]:
        return [worker.box for worker in self.workers]

    @property
    def problem(self) -> str | None:
        return next((_about(one, one.link.error) for one in self.workers if one.link.error), None)

    @property
    def left_behind(self) -> dict[str, str]:
        """What is on a worker that has gone is not waited for."""
        return {path: why for one in self.workers if not one.is_gone for path, why in one.left_behind.items()}

    async def set_up(self, head: Callable[[], Awaitable[None]], transports: Mapping[str, Transport]) -> None:
        """Side by side with the head's own set-up, which calls `join`."""
        if not self.workers:
            return await head()
        boxes = [self._head, *self.boxes]
        try:
            addresses = await asyncio.gather(*map(self._fleet.private_address, boxes))
        except BaseException:
            for transport in transports.values():
                transport.close()
            raise
        ray_port, *ports = secrets.SystemRandom().sample(PORTS, len(boxes) + 1)
        members = [Member(box.id, address, port) for box, address, port in zip(boxes, addresses, ports, strict=True)]
        roster = self._roster = Roster(members, ray_port, secrets.token_hex(32))
        return await together(
            head(), *(_naming(one, one.set_up(transports[one.box.id], roster)) for one in self.workers)
        )

    async def join(self, head: AgentLink) -> None:
        if self._roster:
            await head.call("nodes.join", Frame(asdict(self._roster)))

    async def finish_set_up(self, head: AgentLink) -> None:
        """What goes on in the background."""
        links = [head, *(worker.link for worker in self.workers)] if self.workers else []
        await together(
            *(worker.outfit.install_the_rest() for worker in self.workers),
            *(link.call("nodes.start_ray") for link in links),
        )

    async def pick_up(self) -> None:
        for worker in self.workers:
            await worker.pick_up()

    def keep_work_safe(self) -> None:
        self._is_in_use = True
        for worker in self.workers:
            worker.keep_work_safe()

    def close(self) -> None:
        for worker in self.workers:
            if transport := worker.close():
                transport.close()

    async def send_environ(self) -> None:
        await self._each(lambda worker: worker.outfit.send_environ())

    async def before_cell(self, additions: Additions) -> None:
        async def prepare(worker: Worker) -> None:
            folder = await worker.ready_folder()
            await folder.before_cell()
            folder.engine.cell_begins()
            await worker.catch_up(additions)

        if any(worker.is_gone for worker in self.workers):
            await asyncio.sleep(0.2)  # the caller asks again at once, until the group has been cleared away
        await together(*(_naming(worker, prepare(worker)) for worker in self.workers))

    async def after_cell(self) -> None:
        async def collect(worker: Worker) -> None:
            await (await worker.ready_folder()).after_cell()

        await self._each(collect)

    async def flush(self, progress: Progress, effort: Effort) -> None:
        """A worker that does not answer holds up a release, and not the checkpoints on their way home."""

        async def flush(worker: Worker) -> None:
            if worker.link.is_up or effort is not Effort.GLANCE:
                await worker.flush(progress, effort)

        if self._is_in_use:
            await self._each(flush)

    async def release(self, disposal: Disposal) -> None:
        """The caller holds the lock. Their files come home first, also where the head has gone."""
        await asyncio.gather(*(self._release(worker, disposal) for worker in self.workers))

    async def _release(self, worker: Worker, disposal: Disposal) -> None:
        box, report, trouble = worker.box, self._session.report, None
        if self._is_in_use:
            try:
                patience_s = PAST_LIMIT_S if self._session.limit_reached() else None
                await asyncio.wait_for(self._last_flush(worker), patience_s)
                await (await worker.ready_folder()).engine.make_durable()
            except Exception as error:  # whatever it is, it must not leave the node running
                report.log(f"The last files of {box.id} did not come home. {error}")
                trouble = error
        left = worker.left_behind if self._is_in_use else {}
        has_disk = box.can_keep_disk and (isinstance(trouble, BoxStopped) or not isinstance(trouble, BoxGone))
        box.stranded = {**left, **(UNSEEN_WORK if trouble else {})} if has_disk else {}
        if left and not has_disk:
            report.warn(printable(f"These files went with {box.id}: {with_reasons(left)}."))
        if trouble and not has_disk and not isinstance(trouble, BoxGone):
            report.warn(printable(f"{box.id} did not answer, so any files that it wrote last went with it."))
        await disposal.release(box, keep_disk=bool(box.stranded), transport=worker.close())
        if box.state is BoxState.STOPPED and isinstance(trouble, BoxStopped):
            await _collect(self._session, self._fleet, disposal, box)
        _forget_if_gone(self._session, box)

    async def _last_flush(self, worker: Worker) -> None:
        """A node with no disk to keep is waited for while its cloud says that it runs."""
        async for _ in polls(0 if worker.box.can_keep_disk else UNREACHABLE_S):
            with contextlib.suppress(Unreachable):
                return await worker.flush(self._session.report.progress, Effort.ALL)
            if await self._fleet.look(worker.box) not in (None, "running"):
                break
        raise Unreachable("It does not answer.")

    async def _each(self, work: Callable[[Worker], Awaitable[None]]) -> None:
        """One that has gone is passed over, or its loss would be taken for the head's."""

        async def attempt(worker: Worker) -> None:
            with contextlib.suppress(BoxGone):
                await _naming(worker, work(worker))

        await together(*map(attempt, self.workers))


async def collect_stopped_workers(session: Session, fleet: Fleet, disposal: Disposal) -> None:
    """Those of earlier groups, whose disks were kept for files that had not come home."""
    boxes = session.ledger.boxes(session.record.id)
    stopped = (box for box in boxes if box.rank and box.state is BoxState.STOPPED)
    await asyncio.gather(*(_collect(session, fleet, disposal, box) for box in stopped))


async def _collect(session: Session, fleet: Fleet, disposal: Disposal, box: BoxRecord) -> None:
    report, worker = session.report, Worker(session, fleet, box, lambda box, error: None)
    report.notice(f"The node {box.id} was stopped. It is started to collect its files.")
    try:
        await worker.link.open(await fleet.bring_up(box, report.ask, report.progress))
        sync = (await worker.ready_folder()).engine
        sync.box_was_off()
        await worker.flush(report.progress, Effort.ALL)
        await sync.make_durable()
        box.stranded = worker.left_behind
    except BoxStopped as error:
        report.warn(f"{box.id} has stopped again, and its disk is kept. {error}")
    except BoxGone as error:
        report.warn(printable(f"{box.id} is gone. {error} Lost with it: {with_reasons(box.stranded)}."))
        box.stranded = {}
    except (GpuextError, OSError) as error:
        report.warn(f"{box.id} gave up no files. {error} Its disk is kept, and billed. The next wake tries again.")
    finally:
        await uninterrupted(disposal.release(box, keep_disk=bool(box.stranded), transport=worker.close()))
    _forget_if_gone(session, box)


def _forget_if_gone(session: Session, box: BoxRecord) -> None:
    if not box.stranded:
        shutil.rmtree(sync_state(session, box), ignore_errors=True)


async def _naming(worker: Worker, work: Awaitable[None]) -> None:
    try:
        await work
    except GpuextError as error:
        error.args = (_about(worker, error),)
        raise


def _about(worker: Worker, error: GpuextError) -> str:
    return str(error) if worker.box.id in str(error) else f"The node {worker.box.id}: {error}"
