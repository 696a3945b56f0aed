"""Cost and limits, on a clock of our own; and the hub's own end."""

import asyncio
import contextlib
import time
from decimal import Decimal

import pytest

from jupyter_gpuext.home import Home
from jupyter_gpuext.hub import app
from jupyter_gpuext.hub.core import Hub
from jupyter_gpuext.hub.records import BoxRecord, Setup
from jupyter_gpuext.model.api import ClientContext
from jupyter_gpuext.model.offers import Offer
from jupyter_gpuext.model.states import BoxState, State, Trigger

SETUP = Setup("local", "/project", ClientContext("python", "3.11"), {"budget": "5"})


@pytest.fixture
def hub(tmp_path):
    hub = Hub(Home(tmp_path, tmp_path / "config.toml"))
    with contextlib.closing(hub.ledger):
        yield hub


def test_a_box_costs_from_the_intent_until_its_release_is_confirmed(hub, monkeypatch):
    session = hub.create("name", "key", SETUP).session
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
    assert hub.ledger.usage(session.record) == (3600, Decimal("2.5")) and not session.limit_reached()
    at(11)
    assert hub.ledger.usage(session.record) == (7200, 5) and "set --budget" in session.limit_reached()


def test_the_hub_ends_once_nothing_needs_it(hub, monkeypatch):
    monkeypatch.setattr(app, "LINGER_S", -1)
    hub.home.hub_file.touch()
    record = hub.create("name", "key", SETUP).session.record

    async def outlasts_one_look():
        waiting = asyncio.ensure_future(app.until_unneeded(hub))
        await asyncio.sleep(0)
        return waiting.cancel()

    for state in State:
        record.state = state
        assert asyncio.run(outlasts_one_look()) == (state not in (State.ASLEEP, State.FAILED, State.ENDED))


def test_the_open_notebooks_follow_the_sessions(hub):
    first, second = (hub.create(name, name, SETUP).session for name in "ab")
    for session in (first, second):
        session.record.notebook, session.record.state = f"/{session.record.name}.ipynb", State.ASLEEP
    first.save()
    assert hub.ledger.open_notebooks() == ["/a.ipynb"]
    second.save()
    first.fire(Trigger.END)
    assert hub.ledger.open_notebooks() == ["/b.ipynb"]
