"""`cost`, from a ledger on a clock of our own."""

import contextlib
import csv
from datetime import datetime
from decimal import Decimal

import pytest

from jupyter_gpuext.cli.cost_table import cost_csv, cost_text
from jupyter_gpuext.hub.billing.cost import cost_report
from jupyter_gpuext.hub.billing.limits import monthly_limit
from jupyter_gpuext.hub.state.ledger import Ledger
from jupyter_gpuext.hub.state.records import BoxRecord, SessionRecord, Setup
from jupyter_gpuext.model.api import ClientContext
from jupyter_gpuext.model.capabilities import Capabilities
from jupyter_gpuext.model.offers import Offer, Volume
from jupyter_gpuext.model.states import BoxState

SETUP = Setup("any", "", ClientContext("", ""))
#: Two hours before a month ends.
START = datetime(2027, 1, 31, 22).timestamp()


@pytest.fixture
def ledger(tmp_path):
    with contextlib.closing(Ledger(tmp_path / "ledger.sqlite")) as ledger:
        yield ledger


def at(ledger, hours):
    ledger.clock.now = lambda: START + hours * 3600


def report_of(ledger, names, **options):
    with ledger.spans_snapshot() as spans:
        return cost_report(spans, ledger.clock.now(), names, **options)


def live(ledger, session, offer, story, *, step_s=1, **fields):
    box = BoxRecord(f"{session}-{story[0][0]}", session, "", "", offer, SETUP, **fields)
    box.can = Capabilities("vm", billing_step_s=step_s)
    for hours, state in story:
        at(ledger, hours)
        ledger.save_box(box, BoxState(state))
    return box


def test_spend_is_split_by_session_provider_and_day(ledger):
    spot = Offer("vast", Decimal(1), spot=True, stopped_per_hour=Decimal("0.01"))
    volume = Volume("paperspace", "v", "data", "here", price_per_hour=Decimal("0.5"))
    live(ledger, "a", spot, [(0, "creating"), (3, "stopped"), (13, "destroyed")], on_demand_price=Decimal(3))
    hourly = Offer("paperspace", Decimal(2), volume=volume)
    ledger.note_sleep(live(ledger, "b", hourly, [(4, "creating"), (4.5, "destroyed")], step_s=3600))
    live(ledger, "b", hourly, [(6.5, "creating"), (8, "destroyed")], step_s=3600)
    at(ledger, 24)

    report = report_of(ledger, {"a": "train", "b": "eval"}, purchase_price=Decimal(439))
    overall = report.overall
    assert (overall.hours, overall.compute, overall.disk, overall.volumes, report.total) == (5, 9, 0.1, 1, 10.1)
    assert (overall.saved_by_spot, overall.saved_by_sleep, report.this_month) == (6, 4, 8.1)
    assert [(one.session, one.total) for one in report.by_session] == [("eval", 7), ("train", 3.1)]
    assert [(one.provider, one.billing_step_seconds) for one in report.by_provider] == [
        ("paperspace", 3600),
        ("vast", 1),
    ]
    assert [(one.day, one.total) for one in report.by_day] == [("2027-01-31", 2), ("2027-02-01", 8.1)]
    assert (report.rent_or_buy.rent_per_month, report.rent_or_buy.months_to_pay_off) == (43.86, 10)
    assert "An estimate: 10.10 USD" in cost_text(report) and "pays for itself in 10.0 months" in cost_text(report)
    assert report_of(ledger, {}, session="a", last_s=21.5 * 3600).total == 0.6
    assert monthly_limit(ledger, Decimal(10), "").share_used == pytest.approx(0.81)
    assert ledger.usage(SessionRecord("b", "", "", SETUP)) == (7200, 7), "a limit counts all of a session's boxes"


def test_a_box_that_the_guard_stopped_a_week_ago_has_cost_only_its_disk_since(ledger):
    offer = Offer("vast", Decimal(2), stopped_per_hour=Decimal("0.01"))
    box = live(ledger, "a", offer, [(0, "creating"), (0.1, "running")], ends_at=START + 3600)
    at(ledger, 169)
    ledger.save_box(box, BoxState.STOPPED)
    report = report_of(ledger, {})
    assert (report.overall.compute, report.overall.disk) == (2, 1.68)
    assert "the disk of a-0 of a, at 0.24 USD a day" in cost_text(report)
    assert (report.range.low, report.range.high) == (pytest.approx(1.84, abs=0.01), pytest.approx(346.47, abs=0.01))
    assert "The real total is between 1.84 and 346.47 USD" in cost_text(report)
    ledger.move_stop(box, START + 7200)
    assert report_of(ledger, {}).total == 5.67 and report_of(ledger, {}).range


@pytest.mark.parametrize("name", ["=1+1", "+1", "-x", "@SUM(A1)", " =1", "\t=1", 'a,"b"'])
def test_a_name_stays_text_in_a_spreadsheet(ledger, name):
    live(ledger, "a", Offer("vast", Decimal(2)), [(0, "creating"), (1, "destroyed")])
    (row,) = csv.DictReader(cost_csv(report_of(ledger, {"a": name})).splitlines())
    assert row["session"] in (f"'{name}", 'a,"b"') and float(row["total"]) == 2


def test_the_command_on_a_new_laptop(laptop):
    assert laptop.cli("cost").stdout == "Nothing has been spent.\n" and laptop.json("cost")["total"] == 0
    assert laptop.cli("cost", "--csv").stdout.startswith("day,session,provider,")
    assert "--buy: 'cheap' is not an amount" in laptop.refused("cost", "--buy", "cheap", status=2)
    assert "Did you mean 30d?" in laptop.refused("cost", "--last", "30days", status=2)
    assert "one of them" in laptop.cli("cost", "--csv", "--json", status=2).stderr
    assert "no session 'nothing'" in laptop.refused("cost", "nothing")


def test_a_sum_that_is_under_way_neither_holds_up_a_write_nor_sees_it(ledger):
    offer = Offer("vast", Decimal(1))
    live(ledger, "a", offer, [(0, "creating"), (1, "destroyed")])
    with ledger.spans_snapshot() as spans:
        assert len(list(spans.all())) == 1
        live(ledger, "b", offer, [(1, "creating"), (2, "destroyed")])
        assert cost_report(spans, ledger.clock.now(), {}).total == 1
    assert report_of(ledger, {}).total == 2


def test_sessions_of_one_name_are_kept_apart(ledger):
    offer = Offer("vast", Decimal(1))
    live(ledger, "s1", offer, [(0, "creating"), (1, "destroyed")])
    live(ledger, "s2", offer, [(2, "creating"), (5, "destroyed")])
    report = report_of(ledger, {"s1": "Untitled", "s2": "Untitled"})
    assert {one.session: one.total for one in report.by_session} == {"Untitled": 3, "Untitled (s1)": 1}
