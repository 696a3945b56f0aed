"""The REST API as one table. The handlers and the OpenAPI document are both made from it."""

from __future__ import annotations

import asyncio
import os
from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from typing import Any

from .. import __version__
from ..model import api
from ..model.cost import CostReport
from ..model.states import AT_REST, State
from ..model.units import parse_duration, parse_money
from ..providers.base import Access
from ..settings import Settings
from . import actions, drill, file_actions, login, variable_actions
from .attach import attach
from .core import Hub
from .cost import cost_report
from .events import waiting_caller
from .guarding import tell_limits
from .laptop_settings import LaptopSettings
from .listing import list_offers
from .status import session_info
from .supervisor import Supervisor
from .trial import trial


@dataclass
class Call:
    hub: Hub
    #: From the path and the query.
    params: dict[str, str]
    body: Any

    def supervisor(self) -> Supervisor:
        return self.hub.named(self.params["session"])

    def access(self) -> Access:
        return self.hub.fleet.access(Settings(), self.body.provider_environ)


@dataclass(frozen=True)
class Route:
    method: str
    path: str
    summary: str
    run: Callable[[Call], Awaitable[Any]]
    returns: Any
    takes: Any = None
    query: tuple[str, ...] = ()
    #: If the client hangs up, the work is cancelled and its box released. Other work goes on to its end.
    cancellable: bool = False


async def _hub_info(call: Call) -> api.HubInfo:
    awake = [one.session.record.name for one in call.hub.supervisors if one.session.state not in AT_REST]
    return api.HubInfo(__version__, api.API_VERSION, os.getpid(), awake)


async def _stop(call: Call) -> api.HubInfo:
    asyncio.get_running_loop().call_later(0.05, call.hub.stopping.set)
    return await _hub_info(call)


async def _sessions(call: Call) -> list[api.SessionInfo]:
    found = call.hub.supervisors
    if "key" in call.params:
        found = list(filter(None, [call.hub.of_notebook(call.params["key"], call.params.get("kernel"))]))
    everything = call.params.get("all") in ("1", "true")
    # One that has ended is not hidden while it may be costing money.
    with_boxes = call.hub.ledger.sessions_with_boxes()

    def is_in_use(one: Supervisor) -> bool:
        record = one.session.record
        if record.state is not State.ENDED:
            return True
        return record.id in with_boxes and any(box.is_rented for box in call.hub.ledger.boxes(record.id))

    shown = (one for one in found if everything or is_in_use(one))
    return [session_info(one) for one in shown]


async def _session(call: Call) -> api.SessionInfo:
    return session_info(call.supervisor())


async def _logs(call: Call) -> list[api.LogLine]:
    return call.supervisor().session.report.lines()


async def _prompts(call: Call) -> list[api.Event]:
    return call.hub.events.open_prompts


async def _answer(call: Call) -> api.Outcome:
    call.hub.events.answer(call.params["prompt"], call.body.value)
    return api.Outcome("Answered.")


async def _gateway(call: Call) -> api.GatewayInfo:
    call.hub.write_ssh_config()
    return api.GatewayInfo(await call.hub.gateway.port(), str(call.hub.home.ssh_config))


async def _cost(call: Call) -> CostReport:
    hub, params = call.hub, call.params
    last_s, price = parse_duration(params.get("last", "off")), parse_money(params.get("buy", "off"))
    names = {one.session.record.id: one.session.record.name for one in hub.supervisors}
    session = hub.named(params["session"]).session.record.id if "session" in params else None
    cap, now = LaptopSettings.of(hub.home.config_file).read().monthly_cap, hub.ledger.clock.now()

    def add_up() -> CostReport:
        with hub.ledger.books_as_they_stand() as books:
            return cost_report(books, now, names, session=session, last_s=last_s, monthly_cap=cap, purchase_price=price)

    return await asyncio.to_thread(add_up)  # a long history takes a second, which cells must not wait for


async def _reconcile(call: Call) -> api.Outcome:
    return api.Outcome("Checked.", warnings=await call.hub.reconciler.check(call.body.provider_environ))


async def _set(supervisor: Supervisor, request: api.SetRequest) -> api.Outcome:
    outcome = await actions.set_limits(supervisor, request)
    await tell_limits(supervisor.session)
    return outcome


async def _offers(call: Call) -> api.OfferList:
    return await list_offers(call.hub.market, call.access(), call.body, call.hub.home.config_file)


async def _providers(call: Call) -> list[api.ProviderInfo]:
    return await login.check_providers(call.hub.fleet.providers, call.access())


async def _login(call: Call) -> api.Outcome:
    return await login.login(
        call.hub.fleet.providers, call.params["provider"], call.body, call.access(), call.hub.report
    )


async def _trial(call: Call) -> api.Outcome:
    return await trial(call.hub, call.params["provider"], call.body)


def _action(
    verb: str, summary: str, act: Callable[[Supervisor, Any], Awaitable[api.Outcome]], takes: Any = api.Action
) -> Route:
    async def run(call: Call) -> api.Outcome:
        supervisor = call.supervisor()
        if caller := waiting_caller():
            caller.session = supervisor.session.record.id
        supervisor.use_environ(call.body.environ)
        supervisor.session.take_secrets(call.body.secrets)
        supervisor.session.vault.buckets.use_keys(call.body.provider_environ)
        call.hub.fleet.environs.add(supervisor.session.record.id, call.body.provider_environ)
        supervisor.session.report.events.repeat_prompts(supervisor.session.record.id)
        return await act(supervisor, call.body)

    return Route("POST", f"/sessions/{{session}}/{verb}", summary, run, api.Outcome, takes, cancellable=verb == "wake")


ROUTES = [
    Route("GET", "/hub", "The hub's version", _hub_info, api.HubInfo),
    Route("POST", "/hub/stop", "End the hub, leaving boxes as they are", _stop, api.HubInfo),
    Route("GET", "/sessions", "List sessions", _sessions, list[api.SessionInfo], query=("all", "key", "kernel")),
    Route(
        "POST",
        "/sessions",
        "Attach",
        lambda call: attach(call.hub, call.body),
        api.Outcome,
        api.AttachRequest,
        cancellable=True,
    ),
    Route("GET", "/sessions/{session}", "One session, by name or id", _session, api.SessionInfo),
    Route("GET", "/sessions/{session}/logs", "Its log", _logs, list[api.LogLine]),
    Route(
        "GET",
        "/sessions/{session}/checkpoints",
        "Its checkpoints, newest first",
        lambda call: variable_actions.list_checkpoints(call.supervisor()),
        list[api.CheckpointInfo],
    ),
    _action("set", "Change its limits", _set, api.SetRequest),
    _action("sleep", "Checkpoint and release the box", actions.sleep),
    _action("wake", "Get a box and restore", actions.wake),
    _action("checkpoint", "Checkpoint now", variable_actions.checkpoint),
    _action("restore", "Go back to a checkpoint", variable_actions.restore, api.RestoreRequest),
    _action("drill", "Take the box away, as a preemption would", drill.drill, api.DrillRequest),
    _action("run", "Hand a notebook to the box, to run to its end", actions.run_detached, api.RunRequest),
    _action("push", "Load a parcel of variables on the box", variable_actions.push, api.PushRequest),
    _action("pull", "Pack variables of the box into a parcel", variable_actions.pull, api.PullRequest),
    _action("trash", "List what boxes deleted or overwrote, or restore it", file_actions.trash, api.TrashRequest),
    _action("sync", "Flush the folder, and list conflicts", file_actions.sync),
    _action("forward", "Reach a port of the box from the laptop's loopback", actions.forward, api.ForwardRequest),
    _action("detach", "Save the work and dismiss the notebook", actions.detach, api.DetachRequest),
    _action("down", "Save the work, release the box, end the session", actions.down),
    Route("GET", "/cost", "What has been spent, as an estimate", _cost, CostReport, query=("session", "last", "buy")),
    Route(
        "POST",
        "/reconcile",
        "Look for boxes of ours that the ledger lacks, or has wrong",
        _reconcile,
        api.Outcome,
        api.ProviderRequest,
    ),
    Route("GET", "/gateway", "The SSH server that leads to every session's box", _gateway, api.GatewayInfo),
    Route("POST", "/offers", "What there is to rent, best first", _offers, api.OfferList, api.OffersRequest),
    Route(
        "POST",
        "/providers",
        "Each provider, with its key checked",
        _providers,
        list[api.ProviderInfo],
        api.ProviderRequest,
    ),
    Route("POST", "/providers/{provider}/login", "Check and store a key", _login, api.Outcome, api.LoginRequest),
    Route(
        "POST",
        "/providers/{provider}/trial",
        "Rent its cheapest box, try all that we need, and release it",
        _trial,
        api.Outcome,
        api.TrialRequest,
        cancellable=True,
    ),
    Route("GET", "/prompts", "The questions that wait for an answer", _prompts, list[api.Event]),
    Route("POST", "/prompts/{prompt}", "Answer a question", _answer, api.Outcome, api.Answer),
]
