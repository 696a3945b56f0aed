"""`status`: a session as the API shows it."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import replace
from decimal import Decimal

from ...model.api import Forward, GuardInfo, SessionInfo, StoppedBox, Usage
from ...model.states import BoxState, State
from ...model.targets import parse_target
from ...model.text import printable
from ..billing.limits import limits_of
from ..billing.worst_case import away_s
from ..box.lease import Lease
from ..checkpoints.saved import SavedCheckpoints
from ..core import Hub
from ..files.project_folder import ProjectFolder
from ..fleet.shared_machine import is_held_by_others
from ..fleet.shortlist import wake_cap
from ..offers.listing import offer_info
from ..session.lifecycle import Lifecycle
from ..state.context import SessionContext
from ..state.records import BoxRecord, SessionRecord
from .at_risk import at_risk, hear_from_boxes
from .jobs import running_jobs


async def list_sessions(hub: Hub, records: Sequence[SessionRecord]) -> list[SessionInfo]:
    supervisors = hub.sessions.supervisors
    await hear_from_boxes([supervisors[one.id].session for one in records if one.id in supervisors])
    infos = [
        session_info(supervisors[record.id].lifecycle) if record.id in supervisors else _ended_info(hub, record)
        for record in records
    ]
    sessions = [one.session for one in supervisors.values()]
    usages = {one.record.name: one.lease.meter.usage for one in sessions if one.lease and one.lease.meter.usage}
    return [with_neighbours(info, usages) for info in infos]


def with_neighbours(info: SessionInfo, usages: Mapping[str, Usage]) -> SessionInfo:
    """Each agent knows only its own processes, so the others on its box name the rest."""
    if not (info.usage and info.shared_with):
        return info
    seen = (holder for name in info.shared_with if name in usages for holder in usages[name].gpu_holders)
    theirs = {holder.pid: holder for holder in seen if holder.owner == "own"}
    holders = [
        replace(one, name=theirs[one.pid].name, session=theirs[one.pid].session)
        if one.owner == "other" and one.pid in theirs
        else one
        for one in info.usage.gpu_holders
    ]
    return replace(info, usage=replace(info.usage, gpu_holders=holders))


def session_info(lifecycle: Lifecycle) -> SessionInfo:
    session = lifecycle.session
    record = session.record
    lease = session.lease
    box = lifecycle.box
    nodes = [one.record for one in lease.group.boxes] if lease else [box] if box else []
    why = next((one.unguarded for one in nodes if one.unguarded), None)
    problems = [
        (lease and lease.group.problem) or record.problem,
        session.folder.problem if record.state is not State.ENDED or record.rescue else None,
        lifecycle.releases.problem,
        why and f"UNGUARDED: {why}, so with the laptop away it cannot end its bill.",
    ]
    stopped = [one for one in session.boxes() if one.state is BoxState.STOPPED and one.is_rented]
    stopped = [one for one in stopped if not is_held_by_others(session.ledger, one)]
    info = replace(
        _stored_info(session, session.checkpoints, problems),
        attached=session.output.client is not None,
        at_risk=[printable(risk) for risk in at_risk(session)],
        forwards=[Forward(*pair) for pair in sorted({**record.forwards, **session.ports.open}.items())],
        not_run=session.cells_not_run,
        limit_reached=_limit_reached(session),
        run=session.detached_run.progress(lease),
        running=running_jobs(session),
        unreleased=lifecycle.releases.unconfirmed,
        kept_disks=[one.id for one in stopped],
        stopped=[_stopped(one, session.ledger.clock.now()) for one in stopped],
        workers=[one.id for one in nodes[1:]],
    )
    if box:
        payers = 1 + sum(one.is_in_use for one in session.ledger.sharing_machine(box))
        price = float(box.price_per_hour * session.settings.nodes) / payers
        offer = offer_info(box.offer) if box.offer.gpu_count else None
        info = replace(info, provider=box.offer.provider, box_id=box.machine_id, price_per_hour=price, offer=offer)
    return _with_lease(info, lease) if lease else info


def _limit_reached(session: SessionContext) -> str | None:
    """An editor has a button for the session's own limits, and none for the laptop's."""
    limits = limits_of(session) if session.state in (State.ASLEEP, State.FAILED) else []
    reached = (one.reached if one.is_sessions else str(one.refusal) for one in limits if one.share_used >= 1)
    return next(reached, None)


def _ended_info(hub: Hub, record: SessionRecord) -> SessionInfo:
    session = SessionContext(record, hub.home, hub.ledger, hub.events)
    missing = record.rescue and ProjectFolder(session).problem
    return _stored_info(session, SavedCheckpoints(session), [record.problem, missing])


def _stored_info(session: SessionContext, checkpoints: SavedCheckpoints, problems: list[str | None]) -> SessionInfo:
    """What the ledger knows."""
    record = session.record
    settings = session.settings
    target = parse_target(record.setup.target)
    return SessionInfo(
        name=record.name,
        state=record.state,
        provider=target.provider,
        gpu=None,
        box_id=None,
        price_per_hour=0.0,
        cost=round(float(session.ledger.usage(record)[1]), 4),
        folder=record.setup.folder,
        remote_folder=None,
        id=record.id,
        target=record.setup.target,
        notebook=record.notebook,
        attached=False,
        hardware=None,
        idle_seconds=settings.idle,
        sleeps_in_seconds=None,
        away_seconds=away_s(session.setup_in_force),
        shared_with=[one.name for one in session.sharers] if record.state is not State.ENDED else [],
        budget=as_number(settings.budget),
        max_time_seconds=settings.max_time,
        max_price=as_number(settings.max_price),
        checkpoint=checkpoints.find(record.head),
        at_risk=[],
        problem=printable(" ".join(dict.fromkeys(filter(None, problems)))) or None,
        forwards=[Forward(*pair) for pair in sorted(record.forwards.items())],
        secrets=session.secret_names,
        ssh_host=record.ssh_host,
        ssh_config=str(session.home.ssh_config),
        last_safe_seconds=checkpoints.last_safe_age_s(),
        kernel=record.kernel,
        earlier=checkpoints.find(record.earlier),
        is_detached=record.relay is None and record.detached_relay is not None,
        rents=target.wish is not None,
        wakes_at_most=as_number(wake_cap(record.setup, settings, record.first_price)) if target.wish else None,
    )


def _with_lease(info: SessionInfo, lease: Lease) -> SessionInfo:
    box = lease.box
    sleeps_in_s = box.idle.sleeps_in_s
    info = replace(
        info,
        sleeps_in_seconds=None if sleeps_in_s is None else round(sleeps_in_s, 1),
        usage=lease.meter.usage,
        hint=lease.meter.hint,
        guard=_guard(box.record, lease.group.work_is_home)
        if box.record.is_rented or box.record.can.is_queued
        else None,
    )
    if not box.about:
        return info
    return replace(
        info,
        gpu=printable(box.about.gpu) if box.about.gpu else None,
        remote_folder=printable(box.about.folder),
        hardware=printable(box.about.summary),
        conflicts=[printable(path) for path in box.files.engine.conflicts],
    )


def _guard(box: BoxRecord, work_is_home: bool) -> GuardInfo:
    if box.unguarded:
        return GuardInfo("unguarded", [], work_is_home)
    return GuardInfo("arming" if box.guard_ways is None else "armed", box.guard_ways or [], work_is_home)


def _stopped(box: BoxRecord, now: float) -> StoppedBox:
    left_s = None if box.stranded else max((box.keep_until or 0) - now, 0)
    return StoppedBox(box.id, float(box.offer.stopped_per_hour), left_s and round(left_s, 1))


def as_number(amount: Decimal | None) -> float | None:
    return None if amount is None else float(amount)
