"""The hub's side of the guard: arm it, keep its terms and the provider's timer current, and foresee what it will do."""

from __future__ import annotations

import asyncio
import contextlib
import json
import math
import time
from dataclasses import asdict, dataclass, replace

import msgspec

from ..link.frames import Frame
from ..link.shell import Shell, facts
from ..link.tasks import together
from ..link.transport import Transport
from ..model.api import nobody
from ..model.errors import GpuextError, Transient
from ..model.guard import AWAY_S, Terms
from ..model.states import BoxState
from ..model.text import last_lines
from ..providers import first_stage
from ..providers.http import Missing
from .fleet import Fleet
from .limits import soonest_s
from .live_box import LiveBox
from .records import BoxRecord, EndsBy
from .session import Session
from .worker import Worker

_ARM = "PYTHONPATH=../code ../env/bin/python -S -m jupyter_gpuext.agent.guard arm"
#: The provider's timer comes this long after a limit, which leaves the hub or the guard time to save the work.
EXPIRY_MARGIN_S = 300
#: A timer or a forecast that has moved by less than this is left as it is.
EXPIRY_SLACK_S, FORECAST_SLACK_S, GUESS_SLACK_S = 60, 10, 60
RETRY_S, TELL_S = 60, 10


@dataclass
class _Armed:
    problem: str | None
    survives_boot: bool


@dataclass
class _Reply:
    active_s_ago: float | None
    working: bool
    asking: bool
    safe: bool
    problem: str | None
    #: An agent that has just started has not heard from the guard, so that it names no problem means nothing.
    knows_guard: bool = True


def terms_of(session: Session, *, gave_up: bool = False) -> Terms:
    limits, now = session.limits(), session.ledger.clock.now()
    return Terms(session.settings.idle, soonest_s(limits, hard=True), soonest_s(limits, hard=False), now, gave_up)


def expiry_s(session: Session) -> float | None:
    """Only `--budget` and `--max-time` set the provider's timer, since it does not ask whether work is safe."""
    left_s = soonest_s(session.limits(), hard=True)
    return None if left_s is None else max(left_s, 0) + EXPIRY_MARGIN_S


async def arm(session: Session, fleet: Fleet, box: BoxRecord) -> None:
    """Starts the second stage, which proves its key. A box without one is of use all the same, and says so."""
    provider, described, access = fleet.handles(box, nobody)

    async def send(transport: Transport) -> None:
        assert release
        orders = {
            "box": box.id,
            "ways": release.ways,
            "release": release.script(box.label),
            "terms": asdict(terms_of(session)),
            "boot": provider.capabilities.boot_hook,
            "boot_file": first_stage.boot_file(box.label),
        }
        with contextlib.closing(transport):
            shell = Shell(transport, f"{box.root}/state")
            output = await shell.must(_ARM, json.dumps(orders).encode(), to="start the guard", otherwise="")
        armed = msgspec.json.decode("".join(facts(output, "guard")), type=_Armed)
        box.guard_ways = release.ways
        _note_problem(session, box, armed.problem)
        if not armed.survives_boot and provider.capabilities.boot_hook != "none":
            session.report.warn(f"{box.id} has no cron, so after a reboot it is unguarded until the laptop is back.")

    try:
        if release := await provider.guard(described, access):
            await fleet.despite_drops(box, nobody, None, send)
        else:
            box.guard_ways, box.unguarded = [], "it has no key with which to end itself"
    except (GpuextError, msgspec.DecodeError) as error:
        box.guard_ways = None
        _note_problem(session, box, f"the guard did not start: {error}")
    box.ends_at, box.ends_by = _forecast(box, terms_of(session), None, False)
    session.ledger.save_box(box, box.state)


async def tell_limits(session: Session) -> None:
    """After a change, so that it holds even if the laptop is shut at once."""
    if not session.send_terms:
        return
    try:
        await asyncio.wait_for(session.send_terms(), TELL_S)
    except (GpuextError, asyncio.TimeoutError):
        session.report.warn(
            "The box or its provider has not heard of this yet, and keeps to the earlier limits till then."
        )


def was_due_to_end(session: Session, box: BoxRecord) -> bool:
    """For a box that is found gone: whether its guard, or the provider's timer, was to end it by now."""
    return box.ends_by != "guess" and box.ends_at is not None and box.ends_at <= session.ledger.clock.now()


def _note_problem(session: Session, box: BoxRecord, problem: str | None) -> None:
    before, box.unguarded = box.unguarded, problem and last_lines(problem)
    if problem and not before:
        session.report.announce(
            "unguarded",
            f"{box.id} is UNGUARDED ({box.unguarded}). With the laptop away, it is billed until the laptop is back.",
        )
    elif before and not problem:
        session.report.notice(f"{box.id} is guarded now.")


class Guarding:
    """For one live box. On a host there is no guard, and the exchange serves only to hear of work."""

    def __init__(self, session: Session, fleet: Fleet, live: LiveBox | Worker) -> None:
        self._session, self._fleet, self._live, self._box = session, fleet, live, live.box
        self._can = fleet.capabilities(live.box)
        self._lock = asyncio.Lock()
        self._expires_at: float | None = math.inf  # not known yet
        self._arm_at, self._expiry_retry_at, self._ask_time_at = time.monotonic() + RETRY_S, 0.0, 0.0
        #: The hub has failed for long to release the box.
        self.gave_up = False
        self._is_safe = False
        self._others = (
            [Guarding(session, fleet, one) for one in live.group.workers] if isinstance(live, LiveBox) else []
        )

    async def tell(self) -> None:
        """Raises where a guard cannot be reached."""
        if self._can.rents or self._can.is_queued:
            async with self._lock:
                self._expiry_retry_at = self._ask_time_at = 0
                await self.check_clock()
                await self._exchange()
                await self._move_expiry()
            await together(*(other.tell() for other in self._others))

    async def keep_up(self) -> None:
        await together(self._keep_up(), *map(self._keep_other_up, self._others))

    async def _keep_other_up(self, other: Guarding) -> None:
        other.gave_up = self.gave_up
        with contextlib.suppress(GpuextError):  # a worker that does not answer must not pass for the head
            await other.keep_up()

    async def _keep_up(self) -> None:
        async with self._lock:
            await self.check_clock()
            await self._move_expiry()
            if self._live.link.is_up:
                await self._exchange()
        if self._can.rents and self._box.guard_ways is None and time.monotonic() > self._arm_at:
            self._arm_at = time.monotonic() + RETRY_S
            await arm(self._session, self._fleet, self._box)

    async def check_clock(self) -> None:
        """After a jump of the laptop's clock, a limit may only seem to be reached. Any request settles that."""
        if self._can.rents and not self._session.ledger.clock.is_confirmed and time.monotonic() >= self._ask_time_at:
            await self._fleet.look(self._box)
            self._ask_time_at = 0 if self._session.ledger.clock.is_confirmed else time.monotonic() + RETRY_S

    async def _exchange(self) -> None:
        session, box = self._session, self._box
        terms = terms_of(session, gave_up=self.gave_up)
        head = {"terms": asdict(terms), "used_s_ago": time.monotonic() - session.used_at}
        reply = msgspec.convert((await self._live.link.call("guard.terms", Frame(head))).head, _Reply)
        self._is_safe = reply.safe
        if not box.rank:
            session.is_asking = reply.asking
            session.work_is_home = reply.safe and all(one._is_safe and one._live.is_vouched for one in self._others)
        if reply.active_s_ago is not None:
            session.saw_work(max(reply.active_s_ago, 0))
        if not (self._can.rents or self._can.is_queued) or box.state is not BoxState.RUNNING:
            return
        problem = box.unguarded
        if box.guard_ways and reply.knows_guard:
            _note_problem(session, box, reply.problem)
        timer = self._expires_at if self._can.expiry == "destroy" and self._expires_at != math.inf else None
        # Its guard is about to hear that all is home, and has no other reason to end it.
        is_home = reply.safe or (terms.limit_s is None and not reply.working and not self._live.at_risk())
        ends_at, ends_by = _forecast(box, terms, None if reply.working else session.sleeps_in_s, is_home, timer)
        slack_s = GUESS_SLACK_S if ends_by == "guess" else FORECAST_SLACK_S
        if problem != box.unguarded or ends_by != box.ends_by or _differ(ends_at, box.ends_at, slack_s):
            box.ends_at, box.ends_by = ends_at, ends_by
            session.ledger.save_box(box, box.state)

    async def _move_expiry(self) -> None:
        session = self._session
        if not self._can.expiry or self.gave_up or time.monotonic() < self._expiry_retry_at:
            return
        in_s = expiry_s(session)
        wanted = in_s and session.ledger.clock.now() + in_s
        if not _differ(wanted, self._expires_at, EXPIRY_SLACK_S):
            return
        provider, described, access = self._fleet.handles(self._box, nobody)
        try:
            if not session.ledger.clock.is_confirmed:  # a date in the past would end the box at once
                raise Transient("It does not answer.")
            await provider.set_expiry(replace(described, expires_in_s=in_s), access)
            self._expires_at, self._expiry_retry_at = wanted, 0
        except GpuextError as error:
            if not self._expiry_retry_at and not isinstance(error, Missing):
                session.report.warn(
                    f"{provider.title}'s own timer for {self._box.id} is not changed yet, and may "
                    f"{self._can.expiry} the box at the earlier limit. {error}"
                )
            self._expiry_retry_at = time.monotonic() + RETRY_S


def _forecast(
    box: BoxRecord, terms: Terms, sleeps_in_s: float | None, is_home: bool, timer: float | None = None
) -> tuple[float | None, EndsBy]:
    """When the bill for compute ends if the laptop goes away now. `sleeps_in_s` is None while work goes on."""
    ways = [] if box.unguarded else box.guard_ways or []
    spares_work = "stop" in ways or ("destroy" in ways and is_home)
    waits: list[tuple[float | None, EndsBy]] = [(terms.limit_s if ways else None, "limit")]
    if spares_work:
        # Nobody knows for how long the work goes on. The guard's own count puts that right if the box starts again.
        waits += [(terms.cap_s, "limit"), (terms.idle_s, "guess") if sleeps_in_s is None else (sleeps_in_s, "idle")]
    ends = [(terms.hub_time + max(wait_s, AWAY_S), by) for wait_s, by in waits if wait_s is not None]
    if timer:
        ends.append((timer, "limit"))
    return min(ends) if ends else (None, "guess")


def _differ(one: float | None, other: float | None, slack_s: float) -> bool:
    return one is not other if one is None or other is None else abs(one - other) > slack_s
