"""`run --detach --via`: have an always-on host of the user's be the hub for one run."""

from __future__ import annotations

import asyncio
import itertools
import os
import secrets
from dataclasses import replace
from functools import partial
from pathlib import Path

from ...link.tasks import polls
from ...model import api
from ...model.errors import GpuextError, Refused, UsageError
from ...model.states import State
from ...model.targets import parse_target, parse_via
from ...model.text import slug
from ...model.via import ViaRequest
from ...providers.hosts.ssh import check_ssh_files, remote_root
from ...settings import Settings
from ...sync.disk.ignore import IgnoreFile
from ..billing.limits import monthly_limit
from ..checkpoints.buckets import check_bucket
from ..core import Hub
from ..files.first_upload import agree_on_upload, measure_uploads
from ..files.open_sync import left_out_of
from ..fleet.shortlist import Shortlist
from ..session.detached_run import read_run
from ..setup.secret_consent import offer_secrets
from ..state.laptop_settings import LaptopSettings
from ..state.records import Setup
from ..state.session_secrets import require_secrets
from ..via import install
from ..via.files import pack_project
from ..via.messages import Order
from ..via.order import agree, keys_for, make_order, refuse_laptops_packages
from ..via.record import ViaRecord
from ..via.run import ViaRun
from .attach import attach
from .attach_plan import check_request, make_folder_beside, plan_setup

#: How long a host gets to wind up a run that has ended, or never began.
WIND_UP_S = 30


async def hand_over(hub: Hub, request: ViaRequest) -> api.Outcome:
    """What cannot work is refused here, before the host gets anything."""
    asked = request.attach
    report = hub.report
    address = parse_via(request.host)
    check_request(asked)
    read_run(request.notebook, request.output)
    await make_folder_beside(asked, None, report)
    setup, warnings = plan_setup(hub.home, asked, None)
    settings = Settings(**setup.settings)
    _refuse_what_needs_laptop(hub, asked, setup, settings)
    await asyncio.to_thread(refuse_laptops_packages, setup, asked.notebook)
    key = f"run:{asked.notebook}:{asked.name or ''}"
    for earlier in hub.via.away:
        if earlier.record.key == key and not earlier.is_starting:
            await wind_up(hub, earlier)
    name = _free_name(hub, asked, key)
    keys = await _keys(hub, asked, setup, warnings)
    if settings.store:
        await check_bucket(settings.store, asked.provider_environ, may_write=not asked.dry_run)
    (upload,) = await measure_uploads(setup, None, hub.home)

    session = secrets.token_hex(6)
    root = remote_root(f"via-{session}", settings)
    run = hub.via.new(ViaRecord(session, name, key, f"ssh://{address}", root, setup, asked.notebook, request.output))
    try:
        report.progress(f"Checking {address}")
        transport = await run.connect(report.ask)
        may_be_old = await install.check(run.host, transport, request.python, upload.size.sizes[""])
        if asked.dry_run:
            outcome = await attach(hub, asked)
            return replace(outcome, message=f"{outcome.message}\n{address} would be its hub.")
        await agree_on_upload(upload, setup, hub.home, report)
        warnings += await offer_secrets(setup, asked, asked.secrets, hub.home, report)
        order = await make_order(session, request, setup, keys, hub.home.config_file)
        await agree(order, setup, hub.fleet, str(address), report)
        # Look again: another hand-over may have begun while we waited.
        run.record = replace(run.record, name=_free_name(hub, asked, key))
        order.request.name = run.record.name
        async with run.lock:
            hub.via.begin(run)
            run.is_starting = True
            try:
                extras = ["aws"] * ("aws" in keys) + ["store"] * bool(settings.store)
                version = setup.context.python_version
                report.progress(f"Preparing the hub on {address}")
                await install.install(
                    run.host, transport, request.python, version, extras, report.progress, may_be_old=may_be_old
                )
                outcome = await _start(hub, run, order)
            finally:
                run.is_starting = False
    except (GpuextError, OSError):
        if run.exists:
            await wind_up(hub, run)
        raise
    finally:
        if not run.exists:
            run.host.close()
        else:
            hub.via.contact(run)
    message = f"{outcome.message} {address} replaces that box if it is lost, also with the laptop off."
    return replace(outcome, message=message, session=run.info, warnings=[*warnings, *outcome.warnings])


async def wind_up(hub: Hub, run: ViaRun) -> None:
    """Wait until a run that is not going on is home, and gone from its host."""
    async for _ in polls(WIND_UP_S):
        await asyncio.wait([hub.via.contact(run)])
        if not run.exists or run.trouble or run.is_going_on:
            return


async def _start(hub: Hub, run: ViaRun, order: Order) -> api.Outcome:
    record = run.record
    folder = Path(record.setup.folder)
    ignore_file = IgnoreFile(folder, left_out_of(folder, hub.home, Settings(**record.setup.settings).data))
    hub.report.progress(f"Copying {folder} to {run.host.address}")
    pack = partial(pack_project, folder=folder, ignore_file=ignore_file, output=Path(record.output))
    run.keep_digests(await run.host.upload(folder.name, pack))
    order.cap_left = run.cap_left()
    run.enter("handed")
    outcome = await run.host.call("start", order, api.Outcome, hub.report)
    record.info = outcome.session
    record.save(run.dir)
    return outcome


def _refuse_what_needs_laptop(hub: Hub, asked: api.AttachRequest, setup: Setup, settings: Settings) -> None:
    if not parse_target(setup.target).wish:
        raise UsageError(
            f"--via is for a rented GPU: the host cannot reach {setup.target} as you do. "
            "Give --gpu a GPU such as A100, or leave out --via."
        )
    if asked.resume or settings.include:
        flag = "--resume" if asked.resume else "--include"
        raise UsageError(f"{flag} needs the laptop, so it cannot go with --via. Leave one out.")
    if not asked.notebook or not Path(os.path.realpath(asked.notebook)).is_relative_to(setup.folder):
        raise UsageError(f"The file to run is not inside {setup.folder}. Give a --folder that holds it.")
    check_ssh_files(settings)
    require_secrets(setup, settings, asked.secrets)
    if (cap := LaptopSettings.of(hub.home.config_file).read().monthly_cap) is not None:
        limit = monthly_limit(hub.ledger, cap, str(hub.home.config_file))
        if limit.share_used >= 1:
            raise limit.refusal


def _free_name(hub: Hub, asked: api.AttachRequest, key: str) -> str:
    if earlier := next((run.record for run in hub.via.away if run.record.key == key), None):
        raise Refused(
            f"{earlier.host} has this run already, as {earlier.name}. `status` follows it, and `down` ends it. "
            "For a second one, give another --name."
        )
    taken = {one.name for one in hub.sessions.records if one.state is not State.ENDED}
    taken |= {run.record.name for run in hub.via.away}
    if asked.name in taken:
        raise Refused(f"Another session is named {asked.name}. Choose another --name.")
    wanted = asked.name or slug(Path(asked.notebook or "").stem, "session")
    names = itertools.chain([wanted], (f"{wanted[:36]}-{number}" for number in itertools.count(2)))
    return next(name for name in names if name not in taken)


async def _keys(hub: Hub, asked: api.AttachRequest, setup: Setup, warnings: list[str]) -> dict[str, tuple[str, bool]]:
    """Of the providers that have an offer for the run or are named for it. With `--wait`, any may come to have one."""
    settings = Settings(**setup.settings)
    clouds = hub.fleet.providers.clouds()[0]
    named = [name for name in settings.provider if name in clouds]
    shortlist = Shortlist(hub.fleet, setup, asked.provider_environ, offer_id=asked.offer)
    if not settings.wait:
        await shortlist.look(hub.report)
    wanted = dict.fromkeys([*(offer.provider for offer in shortlist.offers), *named]) or clouds
    keys, trouble = await keys_for(hub.fleet, hub.fleet.access(settings, asked.provider_environ, setup.context), wanted)
    if not keys:
        raise Refused(f"{trouble or 'No provider has a key.'} Log in to another provider, or leave out --via.")
    warnings += [trouble] * bool(trouble)
    return keys
