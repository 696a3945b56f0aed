"""The guard's decisions, the clock, and the settings that hold for the whole laptop."""

import asyncio
import email.utils
import json
import time
from dataclasses import asdict, replace
from types import SimpleNamespace

import pytest

from jupyter_gpuext import guard
from jupyter_gpuext.agent.shutdown.guard_server import GuardServer
from jupyter_gpuext.hub import webhook
from jupyter_gpuext.model.errors import UsageError
from jupyter_gpuext.model.guard import AWAY_S, BOOT_GRACE_S, CANNOT_KEEP, UNDER_WAY, AgentReport, GuardState, Terms
from jupyter_gpuext.protocol.calls import SetTerms
from jupyter_gpuext.protocol.notes import HubIsHere
from jupyter_gpuext.providers.clock import Clock
from jupyter_gpuext.providers.clouds import shadeform
from jupyter_gpuext.settings import resolve

IDLE = Terms(idle_s=100, limit_s=None, cap_s=None, hub_time=0)
BOTH, DESTROY = {"stop", "destroy"}, {"destroy"}
SAFE, WORKING = AgentReport(work_is_safe=True), AgentReport(active_s_ago=0)
IN_MEMORY = AgentReport(stop_loses_work=True)
SPENT, HUB_IS_THERE = replace(IDLE, limit_s=0), replace(WORKING, hub_heard_s_ago=1)


@pytest.mark.parametrize(
    ("terms", "ways", "seconds", "seen", "way"),
    [
        pytest.param(IDLE, BOTH, 99, SAFE, None, id="not idle yet"),
        pytest.param(IDLE, BOTH, 100, SAFE, "destroy", id="idle, with its work home"),
        pytest.param(IDLE, BOTH, 100, AgentReport(), "stop", id="idle, with work or with no agent to ask"),
        pytest.param(IDLE, DESTROY, 1e6, AgentReport(), None, id="work comes before money with --away off"),
        pytest.param(IDLE, BOTH, 1e6, WORKING, None, id="working"),
        pytest.param(IDLE, BOTH, 1e6, replace(SAFE, hub_heard_s_ago=5), None, id="the hub is there"),
        pytest.param(SPENT, BOTH, 719, HUB_IS_THERE, None, id="a hub that is there keeps a limit"),
        pytest.param(SPENT, BOTH, 720, HUB_IS_THERE, "stop", id="or else the guard does"),
        pytest.param(SPENT, DESTROY, 3719, HUB_IS_THERE, None, id="a save that is the only way has longer"),
        pytest.param(SPENT, DESTROY, 3720, HUB_IS_THERE, "destroy", id="but not for ever"),
        pytest.param(replace(IDLE, away_s=900), BOTH, 899, WORKING, None, id="not away for long enough"),
        pytest.param(replace(IDLE, away_s=900), BOTH, 900, WORKING, "stop", id="--away ends an endless cell"),
        pytest.param(replace(IDLE, away_s=900), BOTH, 900, HUB_IS_THERE, None, id="--away with a hub that is there"),
        pytest.param(replace(IDLE, away_s=900), DESTROY, 899, AgentReport(), None, id="work is held for --away"),
        pytest.param(replace(IDLE, away_s=900), DESTROY, 900, AgentReport(), "destroy", id="and no longer"),
        pytest.param(replace(IDLE, away_s=900), BOTH, 899, IN_MEMORY, None, id="so is a variable that failed to save"),
        pytest.param(replace(IDLE, away_s=900), BOTH, 900, IN_MEMORY, "stop", id="and then the rest is kept"),
        pytest.param(replace(IDLE, idle_s=None), BOTH, 1e6, SAFE, None, id="--idle off"),
        pytest.param(
            replace(IDLE, idle_s=None), BOTH, AWAY_S, AgentReport(run_is_over=True), "stop", id="a run is over"
        ),
        pytest.param(replace(IDLE, limit_s=50), BOTH, 50, WORKING, "stop", id="a limit spares the disk if it can"),
        pytest.param(replace(IDLE, limit_s=50), DESTROY, 50, WORKING, "destroy", id="a limit comes before work"),
        pytest.param(replace(IDLE, cap_s=50), BOTH, 50, WORKING, "stop", id="the monthly cap stops"),
        pytest.param(replace(IDLE, cap_s=50), DESTROY, 50, WORKING, "destroy", id="the monthly cap holds as well"),
        pytest.param(replace(IDLE, limit_s=5), BOTH, 50, replace(WORKING, terms=IDLE), None, id="a limit was lifted"),
    ],
)
def test_what_the_guard_does(terms, ways, seconds, seen, way):
    watch = GuardState(terms, frozenset(ways), after_boot=False)
    watch.advance(seconds, seen)
    assert (watch.way if watch.reason else None) == way


@pytest.mark.parametrize("terms", [IDLE, SPENT, replace(IDLE, away_s=0)])
def test_a_box_that_boots_waits_for_the_hub_that_started_it_but_not_for_ever(terms):
    watch = GuardState(terms, frozenset(BOTH), after_boot=True)
    watch.advance(BOOT_GRACE_S - 1, AgentReport())
    assert not watch.reason
    watch.advance(1, AgentReport())
    assert watch.reason and watch.way == "stop"


@pytest.mark.parametrize(
    ("ways", "status", "minutes"),
    [
        pytest.param(BOTH, CANNOT_KEEP, 19, id="a copy that keeps failing"),
        pytest.param(BOTH, UNDER_WAY, 79, id="a copy that is under way"),
        pytest.param(BOTH, 22, None, id="the provider fails"),
        pytest.param(BOTH, None, None, id="the provider does not answer"),
        pytest.param({"stop"}, CANNOT_KEEP, None, id="there is no other way"),
    ],
)
def test_how_long_after_away_the_guard_gives_up_on_keeping_the_work(ways, status, minutes):
    watch, destroyed_after = GuardState(replace(IDLE, away_s=7200), frozenset(ways), after_boot=False), None
    for minute in range(-119, 600):
        watch.advance(60, AgentReport())
        if watch.way == "destroy":
            destroyed_after = minute + 1
            break
        watch.asked("stop", status)
    assert destroyed_after == minutes


def test_each_third_try_is_a_stop_where_a_destroy_fails():
    watch, ways = GuardState(IDLE, frozenset(BOTH), after_boot=False), []
    for _ in range(4):
        watch.advance(100, SAFE)
        ways.append(watch.way)
        watch.asked(watch.way, 22)
    assert ways == ["destroy", "destroy", "stop", "destroy"]


def test_the_guard_asks_after_a_copy_with_no_sync_in_between_and_destroys_the_box_in_the_end(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    guard.FOLDER.mkdir()
    orders = {"box": "none", "ways": list(BOTH), "terms": asdict(SPENT), "problem": None, "environ": {}}
    (guard.FOLDER / "orders.json").write_text(json.dumps(orders))
    (guard.FOLDER / "release.sh").write_text(f"echo $1 >>asked; exit {UNDER_WAY}")
    now, syncs = [0], []
    monkeypatch.setattr(guard, "time", SimpleNamespace(**{**vars(time), "monotonic": lambda: now[0]}))
    monkeypatch.setattr(guard, "_ask_agent", lambda *_: asdict(AgentReport()))
    monkeypatch.setattr(guard.os, "sync", lambda: syncs.append(now[0]))
    running = guard.Guard(after_boot=False)
    for now[0] in range(600, 4801, 600):
        running._tick()
    assert (tmp_path / "asked").read_text().split() == ["stop"] * 7 + ["destroy"] and syncs == [600]


def test_a_limit_from_before_the_boot_does_not_cut_a_long_set_up_short():
    watch = GuardState(SPENT, frozenset(BOTH), after_boot=True)
    watch.advance(7200, HUB_IS_THERE)
    assert not watch.reason
    watch.advance(720, replace(HUB_IS_THERE, terms=SPENT))
    assert watch.reason


def test_only_the_watchdogs_own_note_shows_that_the_hub_is_there():
    async def is_safe():
        return False

    async def heard_after(step):
        activity = SimpleNamespace(active_at=None, is_going_on=False, is_asking=False)
        await step(
            post := GuardServer(activity, SimpleNamespace(work_is_safe=is_safe, stop_loses_work=False), lambda: False)
        )
        return (await post.report()).hub_heard_s_ago

    async def note(post):
        post.hear_hub(HubIsHere())

    terms = SetTerms(IDLE, used_s_ago=0)
    assert asyncio.run(heard_after(lambda post: post.take_terms(terms))) is None
    assert asyncio.run(heard_after(note)) is not None


def test_a_clock_that_jumps_is_put_right_and_one_that_slept_is_not(monkeypatch):
    now = {"wall": 2e9, "steady": 0}
    monkeypatch.setattr(time, "time", lambda: now["wall"])
    monkeypatch.setattr(time, "monotonic", lambda: now["steady"])
    clock = Clock()

    def hear(true_time, **headers):
        clock.hear({"date": email.utils.formatdate(true_time, usegmt=True), **headers}, clock.now())
        return clock.now()

    now["wall"] -= 3600
    assert clock.now() == 2e9
    now["wall"] += 7200
    assert clock.now() == 2e9 + 7200 and not clock.is_confirmed
    assert hear(2e9, age="7200") == 2e9 + 7200 and not clock.is_confirmed, "a cache says nothing about now"
    assert hear(2e9) == 2e9 and clock.is_confirmed
    now["wall"] += 500
    assert hear(2e9 + 500) == 2e9 + 500


@pytest.mark.parametrize("url", ["http://example.com/secret", "ftp://secret", "https://me:secret@host/", "secret"])
def test_a_bad_webhook_is_refused_without_being_repeated(tmp_path, url):
    (config := tmp_path / "config.toml").write_text(f"webhook = {url!r}")
    with pytest.raises(UsageError, match="not a URL to post to") as refusal:
        resolve(config, None, {})
    assert "secret" not in str(refusal.value).replace(str(tmp_path), "")


def test_a_webhook_with_an_impossible_host_is_reported():
    news = {"session": "one", "message": "Done."}
    assert "Its host is not a valid" in asyncio.run(webhook.post("http://127.0.0.999/secret", {}, news))


def test_a_budget_that_lasts_for_ages_sets_no_timer():
    assert shadeform._deadline(None, 1e13) == {"auto_delete": None}


def test_a_folder_cannot_set_what_holds_for_the_laptop(tmp_path):
    (tmp_path / "gpuext.toml").write_text('webhook = "https://example.com/x"\nmonthly_cap = 1e6\nkeep_disk = "300d"')
    values, warnings = resolve(tmp_path / "config.toml", tmp_path, {})
    assert values == {} and len(warnings) == 3
