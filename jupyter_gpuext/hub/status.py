"""A session as the API shows it."""

from __future__ import annotations

from decimal import Decimal

from ..model.api import Forward, GuardInfo, SessionInfo, StoppedBox
from ..model.states import BoxState
from ..model.targets import parse_target
from ..model.text import printable
from .listing import offer_info
from .records import BoxRecord
from .shortlist import wake_cap
from .supervisor import Supervisor


def session_info(supervisor: Supervisor) -> SessionInfo:
    session, live = supervisor.session, supervisor.live
    record, settings = session.record, session.settings
    box, boxes = supervisor.box, session.ledger.boxes(record.id)
    about = live.about if live else None
    checkpoint = session.vault.find(record.head)
    at_risk = live.at_risk() if live else []
    if live and live.box.offer.spot and not supervisor.is_quiet and not at_risk:
        at_risk.append("whatever a background job is writing")
    if live and checkpoint and checkpoint.skipped:
        at_risk.append(f"variables that cannot be saved: {', '.join(checkpoint.skipped)}")
    trouble = (live and (str(live.link.error or "") or live.group.problem)) or record.problem
    nodes = [*filter(None, [box]), *(live.group.boxes if live else ())]
    why = next((one.unguarded for one in nodes if one.unguarded), None)
    unguarded = why and f"UNGUARDED: {why}, so with the laptop away it is billed on."
    problem = " ".join(dict.fromkeys(filter(None, [trouble, supervisor.disposal.problem, unguarded]))) or None
    now = session.ledger.clock.now()
    sleeps_in = session.sleeps_in_s
    return SessionInfo(
        name=record.name,
        state=record.state,
        provider=box.offer.provider if box else parse_target(record.setup.target).provider,
        gpu=printable(about.gpu) if about and about.gpu else None,
        box_id=box.id if box else None,
        price_per_hour=float(box.price_per_hour * settings.nodes) if box else 0.0,
        cost=round(float(session.ledger.usage(record)[1]), 4),
        folder=record.setup.folder,
        remote_folder=printable(about.folder) if about else None,
        id=record.id,
        target=record.setup.target,
        notebook=record.notebook,
        attached=supervisor.outbox.client is not None,
        hardware=printable(about.summary) if about else None,
        idle_seconds=settings.idle,
        sleeps_in_seconds=None if sleeps_in is None else round(sleeps_in, 1),
        budget=_number(settings.budget),
        max_time_seconds=settings.max_time,
        max_price=_number(settings.max_price),
        checkpoint=checkpoint,
        at_risk=[printable(risk) for risk in at_risk],
        problem=problem and printable(problem),
        offer=offer_info(box.offer) if box and box.offer.gpu_count else None,
        usage=live.meter.usage if live else None,
        hint=live.meter.hint if live else None,
        forwards=[Forward(*pair) for pair in sorted({**record.forwards, **supervisor.ports.open}.items())],
        secrets=list(settings.secret),
        ssh_host=record.ssh_host,
        ssh_config=str(session.home.ssh_config),
        last_safe_seconds=session.vault.last_safe_age_s(),
        kernel=record.kernel,
        rents=(rents := parse_target(record.setup.target).wish is not None),
        wakes_at_most=_number(wake_cap(record.setup, settings, record.first_price)) if rents else None,
        conflicts=[printable(path) for path in live.sync.conflicts] if live and about else [],
        run=supervisor.detached_run.progress,
        unreleased=supervisor.disposal.unconfirmed,
        kept_disks=[one.id for one in boxes if one.state is BoxState.STOPPED and one.is_rented],
        stopped=[_stopped(one, now) for one in boxes if one.state is BoxState.STOPPED and one.is_rented],
        workers=[one.id for one in nodes[1:]],
        guard=_guard(box, session.work_is_home) if live and box and (box.is_rented or box.can.is_queued) else None,
    )


def _guard(box: BoxRecord, work_is_home: bool) -> GuardInfo:
    if box.unguarded:
        return GuardInfo("unguarded", [], work_is_home)
    return GuardInfo("arming" if box.guard_ways is None else "armed", box.guard_ways or [], work_is_home)


def _stopped(box: BoxRecord, now: float) -> StoppedBox:
    left_s = None if box.stranded else max((box.keep_until or 0) - now, 0)
    return StoppedBox(box.id, float(box.offer.stopped_per_hour), left_s and round(left_s, 1))


def _number(amount: Decimal | None) -> float | None:
    return None if amount is None else float(amount)
