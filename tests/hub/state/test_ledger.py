"""Cost and limits, on a clock of our own; and the hub's own end."""

import asyncio
import contextlib
import time
from decimal import Decimal

import pytest

from jupyter_gpuext.home import Home
from jupyter_gpuext.hub.api import server
from jupyter_gpuext.hub.billing.limits import limit_reached
from jupyter_gpuext.hub.commands.status import list_sessions, session_info
from jupyter_gpuext.hub.core import Hub
from jupyter_gpuext.hub.session import registry
from jupyter_gpuext.hub.state.records import BoxRecord, Setup
from jupyter_gpuext.model.api import ClientContext
from jupyter_gpuext.model.offers import Offer
from jupyter_gpuext.model.states import BoxState, State

SETUP = Setup("local", "/project", ClientContext("python", "3.11"), {"budget": "5"})


@pytest.fixture
def hub(tmp_path):
    hub = Hub(Home(tmp_path, tmp_path / "config.toml"))
    with contextlib.closing(hub.ledger):
        yield hub


def in_a_loop(function):
    async def call():
        function()

    asyncio.run(call())


def test_a_box_costs_from_the_intent_until_its_release_is_confirmed(hub, monkeypatch):
    session = hub.sessions.create("name", "key", SETUP).session
    box = BoxRecord("box", session.record.id, "label", "/root", Offer("local", Decimal("2.50")), SETUP)

    def at(hours, state=None):
        monkeypatch.setattr(time, "time", lambda: 2e9 + hours * 3600)
        if state:
            hub.ledger.save_box(box, state)

    for hours, state in (
        (0, BoxState.CREATING),
        (0.25, BoxState.RUNNING),
        (0.5, BoxState.STOPPING),
        (1, BoxState.STOPPED),
    ):
        at(hours, state)
    at(10, BoxState.STARTING)
    assert hub.ledger.usage(session.record) == (3600, Decimal("2.5")) and not limit_reached(session)
    at(11)
    assert hub.ledger.usage(session.record) == (7200, 5) and "set --budget" in limit_reached(session)


def test_the_hub_ends_once_nothing_needs_it(hub, monkeypatch):
    monkeypatch.setattr(server, "LINGER_S", 0)
    hub.home.hub_file.touch()
    record = hub.sessions.create("name", "key", SETUP).session.record

    async def outlasts_one_look():
        waiting = asyncio.ensure_future(server.until_unneeded(hub))
        await asyncio.sleep(0)
        return waiting.cancel()

    for state in State:
        record.state = state
        time.sleep(0.02)  # past the coarsest tick of a clock
        assert asyncio.run(outlasts_one_look()) == (state not in (State.ASLEEP, State.FAILED, State.ENDED))


def test_the_open_notebooks_follow_the_sessions(hub):
    first, second = (hub.sessions.create(name, name, SETUP).session for name in "ab")
    for session in (first, second):
        session.record.notebook, session.record.state = f"/{session.record.name}.ipynb", State.ASLEEP
    first.save()
    assert hub.ledger.open_notebooks() == ["/a.ipynb"]
    second.save()
    in_a_loop(hub.sessions.open(first.record.id).lifecycle.end)
    assert hub.ledger.open_notebooks() == ["/b.ipynb"]


def test_an_ended_session_is_a_row_until_a_command_opens_it(hub, monkeypatch):
    ended, asleep, with_box = (hub.sessions.create(name, name, SETUP).session for name in ("ended", "asleep", "box"))
    asleep.record.state = State.ASLEEP
    for session in (ended, asleep, with_box):
        session.save()
    hub.ledger.save_box(BoxRecord("box", with_box.record.id, "", "", Offer("local", 0), SETUP), BoxState.STOPPED)
    shown = session_info(hub.sessions.open(ended.record.id).lifecycle)
    staying = {asleep.record.id, with_box.record.id}

    in_a_loop(hub.sessions.close_ended)
    assert set(hub.sessions.supervisors) == {*staying, ended.record.id}
    monkeypatch.setattr(registry, "OPEN_FOR_S", -1)
    in_a_loop(hub.sessions.close_ended)
    assert set(hub.sessions.supervisors) == staying

    next_hub = Hub(hub.home)
    with contextlib.closing(next_hub.ledger):
        row = next_hub.sessions.named("ended")
        assert asyncio.run(list_sessions(next_hub, [row])) == [shown]
        assert set(next_hub.sessions.supervisors) == staying
        assert next_hub.sessions.open(row.id).session.record is row
