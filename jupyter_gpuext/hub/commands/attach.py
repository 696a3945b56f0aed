"""`attach`: start a session, join one from a new kernel, change its limits, or move it to another box."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from ...model.api import AttachRequest, Outcome, SessionInfo
from ...model.errors import Refused
from ...model.gpus import MODELS, read_name
from ...model.hints import again
from ...model.offers import Offer
from ...model.states import State
from ...model.targets import parse_target
from ...model.text import counted, printable, some
from ...model.units import format_duration, format_price
from ...model.wishes import Wish
from ...settings import Settings
from ..billing.worst_case import WorstCase, allocation_line
from ..box.away_copy import allowed_s
from ..checkpoints.buckets import check_bucket
from ..core import Hub
from ..files.first_upload import Upload, agree_on_upload, measure_uploads
from ..fleet.shortlist import Shortlist
from ..session.attachment import Attached, Attachment, keeps_its_box
from ..session.lifecycle import Lifecycle
from ..session.payload import payload_of
from ..session.session import Session
from ..setup.script_consent import confirm_folder_script
from ..setup.secret_consent import offer_secrets
from ..setup.source_consent import offer_sources
from ..state.records import BoxRecord, Setup
from ..state.session_secrets import require_secrets, secret_names
from .attach_plan import by_name_or_key, check_request, find_session, make_folder_beside, plan_setup
from .attach_with import (
    awake_in_group,
    begin_sharing,
    group_kept_by,
    request_on_box_of,
    session_to_share,
    take_over_settings,
    with_limits_of,
    with_offered_session,
)
from .boxes_up import as_offer, fitting_box
from .status import as_number, session_info


async def attach(hub: Hub, request: AttachRequest, hints: Sequence[Path] = ()) -> Outcome:
    """What cannot work is refused here, before a session is made or its box is given up."""
    request = with_offered_session(request)
    check_request(request)
    known, request = await find_session(hub, request, hints)
    session = known.session if known else None
    other = session_to_share(hub, request, session)
    request = request_on_box_of(hub, request, other) if other else request
    would_make = await make_folder_beside(request, session, hub.report)
    setup, warnings = plan_setup(hub.home, request, session, would_make)
    if other:
        warnings += take_over_settings(setup, request, other, session)
    share = (other.record.share or None) if other else group_kept_by(session, setup, request)
    settings = Settings(**setup.settings)
    target = parse_target(setup.target)
    if target.is_named_machine and not other:
        access = hub.fleet.access(settings, request.provider_environ, setup.context)
        setup.target = str(await hub.fleet.providers[target.provider].settle(target, access))
    brought = (session.secrets if session else {}) | request.secrets
    require_secrets(setup, settings, brought)
    is_synced = session is not None and session.state is not State.ENDED and not session.folder.is_missing
    member = (other or session) if share != "" else None
    in_force = with_limits_of(setup, member, session) if member else setup
    first_price = session.record.first_price if session and request.as_wake else None
    shortlist = Shortlist(
        hub.fleet, in_force, request.provider_environ, offer_id=request.offer, first_price=first_price
    )
    if request.offer:
        offer = await shortlist.look(hub.report)
        if not request.target:
            setup.target = str(_wish_for(offer))
    is_kept = session is not None and keeps_its_box(session, setup, request, share)
    kept = session.lease.box.record if session and session.lease and is_kept else None
    beside = awake_in_group(hub, member) if member and not kept else None
    # A job or a pod that is kept counts against its own quota, so a trial of another might be refused.
    is_tried = not parse_target(setup.target).wish and not (kept and hub.fleet.is_queued(target))
    if not beside and (is_tried or (not kept and (request.dry_run or not settings.wait))):
        await shortlist.look(hub.report)
    if settings.store:
        await check_bucket(settings.store, request.provider_environ, may_write=not request.dry_run)
    synced = session if is_synced else beside
    uploads = [] if would_make else await measure_uploads(setup, synced.record.setup if synced else None, hub.home)
    new_bytes = sum(one.size.sizes[""] for one in uploads)
    shortlist.expect(payload_of(hub.home, setup.target, session if is_synced else None, new_bytes))
    fitting = [] if kept or share != "" else list(filter(None, [fitting_box(hub, setup, session)]))
    if request.dry_run:
        if would_make:
            warnings.append(f"Your home directory is too much to copy, so it would ask to make {would_make}.")
        else:
            warnings += await offer_secrets(setup, request, brought, hub.home, hub.report)
        warnings += [f"{one.line} {one.advice}".strip() for one in uploads if one.needs_consent]
        plan = _dry_run_beside(hub, in_force, beside) if beside else _dry_run(hub, in_force, shortlist, kept)
        plan = _with_upload(plan, uploads)
        return replace(
            plan,
            warnings=[*warnings, *(one.text for one in fitting)],
            summary="\n".join([plan.message, *warnings]),
            steps=[step for one in fitting for step in one.steps],
        )
    for one in fitting:  # now, while the user can still call it off
        hub.report.notice(one.text)
    uploads = [await agree_on_upload(one, setup, hub.home, hub.report) for one in uploads]
    await confirm_folder_script(setup, hub.home, hub.report)
    await offer_sources(setup, hub.home, hub.report)
    warnings += await offer_secrets(setup, request, brought, hub.home, hub.report)
    request = replace(
        request, secrets={name: brought[name] for name in secret_names(setup, settings) if name in brought}
    )
    if (
        session and session.lease and not kept and not beside
    ):  # the session works on, and may sleep, while a move waits for stock
        await shortlist.best(hub.report)
        if session.state is State.ENDED:
            raise Refused("The session was ended meanwhile, so nothing was rented.", hint=again("Run `attach` again."))
    elif shortlist.offers:
        await shortlist.best(hub.report)

    # Look again: another attach may have made it while we waited.
    lifecycle = by_name_or_key(hub, request) or known or hub.sessions.create("", request.key, setup).lifecycle

    async def carry_out() -> Outcome:
        group = begin_sharing(other) if other else share or ""
        attached = await Attachment(hub.sessions, lifecycle, request, setup, shortlist, group).run()
        hub.write_ssh_config()
        info = session_info(lifecycle)
        outcome = _with_upload(_outcome(lifecycle, info, attached), uploads)
        outcome = replace(outcome, notes=[*outcome.notes, *(one.text for one in fitting if not request.offer)])
        return _with_worst_case(outcome, _worst_case_of(hub, lifecycle.box, lifecycle.session.setup_in_force))

    with lifecycle.session.report.to_caller(warnings):
        return await lifecycle.run(carry_out)


def _outcome(lifecycle: Lifecycle, info: SessionInfo, attached: Attached) -> Outcome:
    box = lifecycle.box
    assert box
    kind = " spot" * box.offer.spot
    unpriced = "charged as the cluster charges" if box.can.is_queued else "free"
    total = box.price_per_hour * (1 + len(info.workers))
    price = f"{format_price(total)} USD an hour{kind}" if total else unpriced
    others = f" and {counted(len(info.workers), 'more node')} like it" * bool(info.workers)
    opening = f"Attached to {info.target} as {info.name}: box {info.box_id} ({info.hardware}){others}, {price}."
    sentences = []
    if info.shared_with:
        sentences.append(f"It shares the box and its bill with {some(info.shared_with)}; the strictest limits hold.")
    if attached.variables:
        verb = "Restored" if attached.is_resumed else "Carried over"
        sentences.append(f"{verb} {counted(len(attached.variables), 'variable')}.")
    idle = info.idle_seconds
    sentences.append(f"It sleeps after {format_duration(idle)} idle." if idle else "It never sleeps by itself.")
    if lifecycle.session.fleet.capabilities(box).borrowed:
        sentences.append("With the laptop away, the kernel stays up on the host.")
    elif box.can.is_queued and idle:
        sentences.append(allocation_line(box))
    if store := lifecycle.session.settings.store:
        allowed = format_duration(allowed_s(lifecycle.session))
        sentences.append(f"With the laptop away, it may write to a folder of its own in {store} for {allowed}.")
    text = "\n".join([opening, " ".join(sentences), *(note.text for note in attached.notes)])
    steps = [step for note in attached.notes for step in note.steps]
    return Outcome(text, info, variables=attached.variables, backlog=attached.backlog, summary=opening, steps=steps)


def _dry_run(hub: Hub, setup: Setup, shortlist: Shortlist, kept: BoxRecord | None) -> Outcome:
    script = " and run its set-up script" * bool(setup.settings.get("setup"))
    end = f"sync {setup.folder}{script}. Nothing was started."
    if kept:
        return _with_worst_case(Outcome(f"Would keep {kept.machine_id}, and {end}"), _worst_case_of(hub, kept, setup))
    offer, *others = shortlist.offers[:4]
    if not offer.gpu_count:
        cost = "" if hub.fleet.is_queued(parse_target(setup.target)) else " at no cost"
        return _with_worst_case(Outcome(f"Would attach to {setup.target}{cost}, and {end}"), None)
    lines = [
        f"Would rent {shortlist.describe(offer)}, and {end}",
        shortlist.reasons(),
        (worst := shortlist.worst_case(offer)).line,
    ]
    infos = shortlist.infos()
    for other, info in zip(others, infos[1:], strict=False):
        lines.append(f"Failing that: {other}{f' ({info.caution})' * bool(info.caution)}.")
    return Outcome(printable("\n".join(lines)), offers=infos, worst_case_usd=as_number(worst.usd))


def _dry_run_beside(hub: Hub, setup: Setup, other: Session) -> Outcome:
    assert other.lease
    box = other.lease.box.record
    text = f"Would share {box.machine_id} with {other.record.name}, and sync {setup.folder}. Nothing was started."
    outcome = Outcome(text, offers=[as_offer(other)] if box.offer.gpu_count else [])
    return _with_worst_case(outcome, _worst_case_of(hub, box, setup))


def _with_upload(outcome: Outcome, uploads: list[Upload]) -> Outcome:
    """An editor shows it too, where the folder is more than the notebook's own."""
    notes = [*outcome.notes, *(one.line for one in uploads if one.start)]
    return replace(outcome, message="\n".join([outcome.message, *(one.line for one in uploads)]), notes=notes)


def _worst_case_of(hub: Hub, box: BoxRecord | None, setup: Setup) -> WorstCase | None:
    if not box or not box.is_rented:
        return None
    span = hub.ledger.spans.open_span(box.id)
    held_s = span.earlier_s + span.seconds(hub.ledger.clock.now()) if span else 0
    return WorstCase(box.offer, box.can, setup, not box.unguarded, held_s)


def _with_worst_case(outcome: Outcome, worst: WorstCase | None) -> Outcome:
    """We bill nothing for a box that is not rented."""
    if not worst:
        return replace(outcome, worst_case_usd=0)
    notes = [*outcome.notes, worst.line]
    return replace(
        outcome, message=f"{outcome.message}\n{worst.line}", notes=notes, worst_case_usd=as_number(worst.usd)
    )


def _wish_for(offer: Offer) -> Wish:
    """What a wake looks for, once that offer has gone."""
    memory_gb = offer.gpu.memory_gb if offer.gpu.name in MODELS else None
    return Wish((replace(read_name(offer.gpu.name), memory_gb=memory_gb),), count=offer.gpu_count)
