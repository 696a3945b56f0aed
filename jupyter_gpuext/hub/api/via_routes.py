"""The whole table of routes: each also serves the runs that `--via` hosts have."""

from __future__ import annotations

import asyncio
from dataclasses import replace
from functools import partial
from typing import Any

from ...model import api
from ...model.cost import CostReport
from ...model.errors import GpuextError, Refused
from ...model.states import State
from ...model.units import parse_duration, parse_money
from ...model.via import LooseEnds, ViaRequest
from ..billing.cost import cost_report
from ..commands.hand_over import hand_over, wind_up
from ..state.laptop_settings import LaptopSettings
from ..via.messages import IS_OVER, Question
from ..via.run import ViaRun
from . import routes
from .routes import Call, Route

_PASSED_ON = ("logs", "output", "checkpoints", "down", "interrupt", "set", "sleep", "wake", "checkpoint")
_SESSION = "/sessions/{session}"


async def _serve(route: Route, call: Call) -> Any:
    via = call.hub.via
    if not via.away:
        return await route.run(call)
    if (route.method, route.path) == ("GET", "/sessions") and "key" not in call.params:
        await via.refresh()
        away = [run.info for run in via.away]
        own = await route.run(call)
        return [*own, *(info for info in away if all(info.id != one.id for one in own))]
    run = via.find(call.params.get("session", ""))
    if route.path == "/cost" or (run and route.path == _SESSION):
        await via.refresh()
    if route.path == "/cost":
        return await _cost(call, run)
    if not run or not run.is_away or not route.path.startswith(_SESSION):
        return await route.run(call)
    if route.path == _SESSION:
        return run.info
    try:
        return await _pass_on(route, call, run)
    except GpuextError as error:
        if error.code != IS_OVER:
            raise
    await asyncio.wait([via.contact(run)])
    await wind_up(call.hub, run)
    if run.is_away:
        raise Refused(run.trouble or f"{run.record.name} is on its way home. Try again.")
    return await route.run(call)


async def _pass_on(route: Route, call: Call, run: ViaRun) -> Any:
    record = run.record
    verb = route.path.rpartition("/")[2]
    if verb not in _PASSED_ON:
        raise Refused(f"{record.host} is the hub of {record.name}, so `{verb}` has to wait until the run is home.")
    if record.phase == "preparing":
        raise Refused(f"{record.name} is still being handed to {record.host}. Ctrl+C there calls that off.")
    if not isinstance(body := call.body, api.Action):
        since = call.params.get("since", "")
        version = int(since) if since.isascii() and since.isdigit() and len(since) < 19 else 0
        question = Question(verb, since=version, only_last=call.params.get("last") in ("1", "true"))
        return await run.ask(question, route.returns, call.hub.report)
    record.setup.context.environ = body.environ or record.setup.context.environ
    # The client's keys and secrets stay here.
    action = api.SetRequest(body.yes, body.interrupt, options=getattr(body, "options", {}))
    outcome = await run.ask(Question(verb, action), api.Outcome, call.hub.report)
    record.info = outcome.session or record.info
    if verb == "down":
        call.hub.report.progress(f"Bringing {record.name} home")
        await wind_up(call.hub, run)
    info = run.info if run.is_away else replace(run.info, state=State.ENDED, run=None)
    # What the host says of its own paths means nothing here.
    warnings = [text for text in outcome.warnings if f"/via-{record.id}/" not in text]
    return replace(
        outcome,
        message=f"{outcome.message} {run.news}".strip(),
        session=info,
        warnings=[*warnings, *filter(None, [run.trouble])],
    )


async def _cost(call: Call, run: ViaRun | None) -> CostReport:
    hub = call.hub
    names = {one.id: one.name for one in hub.sessions.records}
    names |= {one.record.id: one.record.name for one in hub.via.away}
    named = call.params.get("session")
    add_up = partial(
        cost_report,
        session=run.record.id if run else named and hub.sessions.named(named).id,
        last_s=parse_duration(call.params.get("last", "off")),
        monthly_cap=LaptopSettings.of(hub.home.config_file).read().monthly_cap,
        purchase_price=parse_money(call.params.get("buy", "off")),
    )

    def from_snapshot(now: float) -> CostReport:
        with hub.ledger.spans_snapshot() as spans:
            return add_up(spans, now, names)

    return await asyncio.to_thread(from_snapshot, hub.ledger.clock.now())


async def _loose_ends(call: Call) -> LooseEnds:
    return LooseEnds(call.hub.has_loose_ends)


ROUTES = [
    *(replace(route, run=partial(_serve, route)) for route in routes.ROUTES),
    Route("GET", "/hub/loose-ends", "Whether stopping the hub now would leave some", _loose_ends, LooseEnds),
    Route(
        "POST",
        "/runs",
        "Hand a run to an always-on host, which becomes its hub",
        lambda call: hand_over(call.hub, call.body),
        api.Outcome,
        ViaRequest,
        cancellable=True,
    ),
]
