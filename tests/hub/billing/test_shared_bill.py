"""What sessions that share a machine pay, and what its guard makes of their reports."""

import contextlib
from dataclasses import replace
from decimal import Decimal
from types import SimpleNamespace

import pytest

from jupyter_gpuext.hub.billing.cost import cost_report
from jupyter_gpuext.hub.state.ledger import Ledger
from jupyter_gpuext.hub.state.records import BoxRecord, SessionRecord, Setup
from jupyter_gpuext.model.api import ClientContext
from jupyter_gpuext.model.capabilities import Capabilities
from jupyter_gpuext.model.guard import AgentReport, Sharer, Terms, merged
from jupyter_gpuext.model.offers import Offer
from jupyter_gpuext.model.states import BoxState
from jupyter_gpuext.settings import strictest


@pytest.mark.parametrize(("step_s", "rest_of_step"), [(1, 0), (3600, 3)])
def test_the_bill_is_counted_once_and_split_by_who_was_there(tmp_path, step_s, rest_of_step):
    setup, can = Setup("H100", "/p", ClientContext("python", "3.12")), Capabilities("vm", billing_step_s=step_s)
    a = BoxRecord("a", "a", "label", "root-a", Offer("vast", Decimal(6)), setup, can=can)
    a.use_machine(a.own_machine)
    b = replace(a, id="a.1", session="b", root="root-b")
    steps = [(0, a, "creating"), (0, a, "running"), (20, b, "creating"), (20, b, "running"), (60, a, "destroyed")]
    with contextlib.closing(Ledger(tmp_path / "ledger")) as ledger:
        ledger.clock = SimpleNamespace(is_confirmed=True)
        ledger.clock.now = lambda: 1e9
        first, second = (SessionRecord(name, name, name, setup, share="both") for name in "ab")
        ledger.save_session(second)
        for minute, box, state in [*steps, (90, b, "destroyed")]:
            ledger.clock.now = lambda minute=minute: 1e9 + 60 * minute
            ledger.save_box(box, BoxState(state))
            assert ledger.spans.rate() == (6 if minute < 90 else 0)
        report = cost_report(ledger.spans, ledger.clock.now(), {})
        second.join_group("", ledger.spans.next_id)
        ledger.save_box(BoxRecord("own", "b", "own", "root-b", a.offer, setup), BoxState.CREATING)
        ledger.clock.now = lambda: 2e9
        assert ledger.usage_with_others(first) == (5400, 9 + rest_of_step), "what one that left has paid still counts"
    assert {one.session: one.total for one in report.by_session} == {"a": 2 + 2, "b": 2 + 3 + rest_of_step}
    assert report.overall.hours == pytest.approx(1.5)


def test_a_machine_is_idle_and_safe_only_when_all_its_sessions_are():
    calm = AgentReport(Terms(900, None, None, 5, 86400), 100, 2000, work_is_safe=True, run_is_over=True)
    busy = AgentReport(Terms(3600, 60, None, 5), 90, 0)
    assert merged([calm], []) == calm
    assert merged([calm, busy], []) == AgentReport(Terms(900, 60, None, 5, 86400), 90, 0)
    assert not merged([calm, AgentReport()], []).work_is_safe, "an agent that does not answer may hold any work"
    assert not merged([calm], [Sharer("b", "root", is_awake=False, has_work=True)]).work_is_safe
    assert not merged([], []).run_is_over


def test_the_strictest_settings_hold():
    long_run = {"idle": "off", "budget": "50", "max_price": "3"}
    assert strictest(long_run, [{"idle": "2h", "budget": "9"}]) == long_run | {"idle": "2h"}
    assert strictest(long_run, [{}]) == long_run | {"idle": "15m", "away": "24h"}
