"""`attach`: start a session, join one from a new kernel, change its limits, or move it to another box."""

from __future__ import annotations

import re
from dataclasses import replace
from pathlib import Path

from ..environment.translate import oldest_cuda
from ..model.api import AttachRequest, Outcome
from ..model.errors import Refused, UsageError
from ..model.gpus import MODELS, read_name
from ..model.offers import Offer
from ..model.secrets import require
from ..model.states import State
from ..model.targets import parse_target
from ..model.text import printable, quoted, slug
from ..model.wishes import Wish
from ..settings import OF_ALLOCATION, Settings, resolve
from .attachment import Attachment, keeps_its_box
from .buckets import check_bucket
from .core import Hub
from .events import waiting_caller
from .fleet import Fleet
from .folder import check_folder, large_upload
from .folder_script import confirm_folder_script
from .listing import offer_info
from .records import BoxRecord, SessionRecord, Setup
from .shortlist import Shortlist
from .supervisor import Supervisor


async def attach(hub: Hub, request: AttachRequest) -> Outcome:
    _check(request)
    known = _find(hub, request)
    setup, warnings = _plan(hub, request, known.session.record if known else None)
    if (target := parse_target(setup.target)).is_named_machine:
        access = hub.fleet.access(Settings(**setup.settings), request.provider_environ, setup.context)
        setup.target = str(await hub.fleet.providers[target.provider].settle(target, access))
    secrets = require(Settings(**setup.settings).secret, (known.session.secrets if known else {}) | request.secrets)
    request = replace(request, secrets=secrets)
    in_use = known is not None and known.session.state is not State.ENDED
    shortlist = Shortlist(hub.fleet, hub.market, setup, request.provider_environ, offer_id=request.offer)
    if request.offer:
        offer = await shortlist.look(hub.report)
        if not request.target:
            setup.target = str(_wish_for(offer))
    keeps_box = known is not None and keeps_its_box(known, setup, request)
    is_rented = parse_target(setup.target).wish is not None
    # What cannot work is refused here, before a session is made or its box is given up.
    # A job or a pod that is kept counts against its own quota, so a trial of another might be refused.
    is_tried = not is_rented and not (keeps_box and hub.fleet.is_queued(target))
    if is_tried or (not keeps_box and (request.dry_run or not Settings(**setup.settings).wait)):
        await shortlist.look(hub.report)
    if store := Settings(**setup.settings).store:
        await check_bucket(store, request.provider_environ, may_write=not request.dry_run)
    new_folder = not (known and in_use and known.session.record.setup.folder == setup.folder)
    size = await large_upload(Path(setup.folder), hub.home, Settings(**setup.settings).data) if new_folder else None
    if request.dry_run:
        kept = known.live.box if known and known.live and keeps_box else None
        outcome = await _dry_run(hub.fleet, setup, shortlist, kept)
        return replace(outcome, warnings=[*warnings, *filter(None, [size])])
    if size and await hub.events.ask(None, f"{size} Upload it?", "confirm") != "yes":
        raise Refused(f"{size} Or add --yes to upload it all.")
    await confirm_folder_script(setup, hub.home, hub.report)
    if known and known.live and not keeps_box:  # the session works on, and may sleep, while a move waits for stock
        await shortlist.best(hub.report)
        if known.session.state is State.ENDED:
            raise Refused("The session was ended meanwhile, so nothing was rented. Run `attach` again.")
    elif shortlist.offers:
        await shortlist.best(hub.report)

    # Look again: another attach may have made it while we waited.
    supervisor = _find(hub, request) or hub.create("", request.key, setup)
    if caller := waiting_caller():
        caller.session = supervisor.session.record.id
        caller.warnings += warnings
    async with supervisor.lock:
        return await Attachment(hub, supervisor, request, setup, shortlist).run()


async def _dry_run(fleet: Fleet, setup: Setup, shortlist: Shortlist, kept: BoxRecord | None) -> Outcome:
    script = " and run its set-up script" * bool(setup.settings.get("setup"))
    end = f"sync {setup.folder}{script}. Nothing was started."
    if kept:
        return Outcome(f"Would keep {kept.id}, and {end}")
    offer, *others = shortlist.offers[:4]
    if not offer.gpu_count:
        cost = "" if fleet.is_queued(parse_target(setup.target)) else " at no cost"
        return Outcome(f"Would attach to {setup.target}{cost}, and {end}")
    lines = [
        f"Would rent {shortlist.describe(offer)}, and {end}",
        shortlist.reasons(),
        await shortlist.away_line(offer),
    ]
    lines += [f"Failing that: {other}." for other in others]
    return Outcome(printable("\n".join(lines)), offers=[offer_info(one) for one in shortlist.offers])


def _wish_for(offer: Offer) -> Wish:
    """What a wake looks for, once that offer has gone."""
    memory_gb = offer.gpu.memory_gb if offer.gpu.name in MODELS else None
    return Wish((replace(read_name(offer.gpu.name), memory_gb=memory_gb),), count=offer.gpu_count)


def _check(request: AttachRequest) -> None:
    if request.resume and request.fresh:
        raise UsageError("--resume and --fresh are opposites. Give one of them.")
    if request.offer is not None and not re.fullmatch(
        r"[\w.-]{1,40}(:[\w.-]{1,200}){1,3}", request.offer.strip(), re.ASCII
    ):
        raise UsageError(f"{quoted(request.offer)} is not the id of an offer. Copy one from `offers`.")
    if request.offer and request.target and not parse_target(request.target).wish:
        raise UsageError("--offer is for renting a GPU. Leave out either it or the target.")
    if request.name is not None and request.name != slug(request.name, ""):
        raise UsageError(f"{quoted(request.name)} cannot be a name. Use up to 40 letters, digits, dots and dashes.")
    if request.name == "" or (request.relay is not None and not re.fullmatch("[0-9a-f]{16}", request.relay)):
        raise UsageError("The name is empty, or the relay's id is not 16 hex digits. Correct it and try again.")


def _find(hub: Hub, request: AttachRequest) -> Supervisor | None:
    own = hub.of_notebook(request.key, request.kernel)
    named = hub.by_name(request.name) if request.name else None
    if named is None or named is own:
        # From a terminal, a new name means a second session on the folder.
        return None if request.name and request.relay is None and named is None else own
    own_in_use = own is not None and own.session.state is not State.ENDED
    if request.relay is None or (request.resume and not own_in_use):
        return named
    if named.session.state is not State.ENDED:
        take_over = (
            "end this notebook's own session with `down` first" if request.resume else "add --resume to take it over"
        )
        raise Refused(f"Another session is named {request.name}. Choose another --name, or {take_over}.")
    return own


def _plan(hub: Hub, request: AttachRequest, record: SessionRecord | None) -> tuple[Setup, list[str]]:
    """What is not given stays as it was, for as long as the session lasts."""
    before = record.setup if record and (record.state is not State.ENDED or request.resume) else None
    moved = record is not None and record.key != request.key and request.notebook is not None
    folder_text = request.folder or (before.folder if before and not moved else request.default_folder)
    folder = check_folder(folder_text, Path(request.context.environ.get("HOME") or Path.home()))
    flags = dict(before.flags) if before else {}
    if before and request.target and parse_target(request.target).provider != parse_target(before.target).provider:
        flags = {name: value for name, value in flags.items() if name not in OF_ALLOCATION}  # each has its own names
    flags |= request.options
    if request.offer and request.offer.strip().lower().endswith(":spot"):
        flags["spot"] = "true"  # or no wake could find the like of it at the like of its price
    settings, warnings = resolve(hub.home.config_file, folder, flags)
    standing = before.target if before else settings.get("gpu")
    if not (target := request.target or ("any" if request.offer else standing)):
        raise UsageError("Say where the cells are to run: `attach A100`, `attach local`, or `attach ssh://host`.")
    context = request.context
    if before and record and record.relay and request.relay is None:
        context = replace(before.context, environ=context.environ)  # a terminal's Python is not the notebook's
    if "min_cuda" not in settings and (chosen := Settings(**settings)).env == "auto":
        settings["min_cuda"] = f"{max(chosen.min_cuda, oldest_cuda(context.versions)):g}"
    consented = list(before.consented) if before else []
    return Setup(str(parse_target(target)), str(folder), context, settings, flags, consented), warnings
