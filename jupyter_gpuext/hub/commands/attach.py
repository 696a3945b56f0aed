"""`attach`: start a session, join one from a new kernel, change its limits, or move it to another box."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from ...model.api import AttachRequest, Outcome, SessionInfo
from ...model.errors import Refused
from ...model.gpus import MODELS, read_name
from ...model.offers import Offer
from ...model.states import State
from ...model.targets import parse_target
from ...model.text import counted, printable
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
from ..setup.script_consent import confirm_folder_script
from ..setup.secret_consent import offer_secrets
from ..setup.source_consent import offer_sources
from ..state.records import BoxRecord, Setup
from ..state.session_secrets import require_secrets, secret_names
from .attach_plan import by_name_or_key, check_request, find_session, make_folder_beside, plan_setup
from .status import as_number, session_info


async def attach(hub: Hub, request: AttachRequest, hints: Sequence[Path] = ()) -> Outcome:
    """What cannot work is refused here, before a session is made or its box is given up."""
    check_request(request)
    known, request = await find_session(hub, request, hints)
    session = known.session if known else None
    await make_folder_beside(request, session, hub.report)
    setup, warnings = plan_setup(hub.home, request, session)
    settings = Settings(**setup.settings)
    target = parse_target(setup.target)
    if target.is_named_machine:
        access = hub.fleet.access(settings, request.provider_environ, setup.context)
        setup.target = str(await hub.fleet.providers[target.provider].settle(target, access))
    brought = (session.secrets if session else {}) | request.secrets
    require_secrets(setup, settings, brought)
    is_synced = session is not None and session.state is not State.ENDED and not session.folder.is_missing
    shortlist = Shortlist(hub.fleet, setup, request.provider_environ, offer_id=request.offer)
    if request.offer:
        offer = await shortlist.look(hub.report)
        if not request.target:
            setup.target = str(_wish_for(offer))
    kept = session.lease.box.record if session and session.lease and keeps_its_box(session, setup, request) else None
    # A job or a pod that is kept counts against its own quota, so a trial of another might be refused.
    is_tried = not parse_target(setup.target).wish and not (kept and hub.fleet.is_queued(target))
    if is_tried or (not kept and (request.dry_run or not settings.wait)):
        await shortlist.look(hub.report)
    if settings.store:
        await check_bucket(settings.store, request.provider_environ, may_write=not request.dry_run)
    uploads = await measure_uploads(setup, session.record.setup if session and is_synced else None, hub.home)
    if request.dry_run:
        warnings += await offer_secrets(setup, request, brought, hub.home, hub.report)
        advice = [f"{one.line} {one.advice}".strip() for one in uploads if one.needs_consent]
        return replace(_with_upload(_dry_run(hub, setup, shortlist, kept), uploads), warnings=[*warnings, *advice])
    uploads = [await agree_on_upload(one, setup, hub.home, hub.report) for one in uploads]
    await confirm_folder_script(setup, hub.home, hub.report)
    await offer_sources(setup, hub.home, hub.report)
    warnings += await offer_secrets(setup, request, brought, hub.home, hub.report)
    request = replace(
        request, secrets={name: brought[name] for name in secret_names(setup, settings) if name in brought}
    )
    if session and session.lease and not kept:  # the session works on, and may sleep, while a move waits for stock
        await shortlist.best(hub.report)
        if session.state is State.ENDED:
            raise Refused("The session was ended meanwhile, so nothing was rented. Run `attach` again.")
    elif shortlist.offers:
        await shortlist.best(hub.report)

    # Look again: another attach may have made it while we waited.
    lifecycle = by_name_or_key(hub, request) or known or hub.sessions.create("", request.key, setup).lifecycle

    async def carry_out() -> Outcome:
        attached = await Attachment(hub.sessions, lifecycle, request, setup, shortlist).run()
        hub.write_ssh_config()
        info = session_info(lifecycle)
        outcome = _with_upload(_outcome(lifecycle, info, attached), uploads)
        return _with_worst_case(outcome, _worst_case_of(hub, lifecycle.box, setup))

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
    text = "\n".join([opening, " ".join(sentences), *attached.notes])
    return Outcome(
        text, info, variables=attached.variables, backlog=attached.backlog, summary=opening, notes=attached.notes
    )


def _dry_run(hub: Hub, setup: Setup, shortlist: Shortlist, kept: BoxRecord | None) -> Outcome:
    script = " and run its set-up script" * bool(setup.settings.get("setup"))
    end = f"sync {setup.folder}{script}. Nothing was started."
    if kept:
        return _with_worst_case(Outcome(f"Would keep {kept.id}, and {end}"), _worst_case_of(hub, kept, setup))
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


def _with_upload(outcome: Outcome, uploads: list[Upload]) -> Outcome:
    """An editor shows it too, where the folder is more than the notebook's own."""
    notes = [*outcome.notes, *(one.line for one in uploads if one.start)]
    return replace(outcome, message="\n".join([outcome.message, *(one.line for one in uploads)]), notes=notes)


def _worst_case_of(hub: Hub, box: BoxRecord | None, setup: Setup) -> WorstCase | None:
    if not box or not box.is_rented:
        return None
    span = hub.ledger.spans.open_span(box.id)
    return WorstCase(box.offer, box.can, setup, not box.unguarded, span.seconds(hub.ledger.clock.now()) if span else 0)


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
