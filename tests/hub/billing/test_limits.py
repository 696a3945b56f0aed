"""Limits, kept disks and news, with the laptop there."""

import contextlib
import json
import time
from datetime import datetime

import pytest

from jupyter_gpuext.hub.billing.limits import month_around
from tests.support.clouds import Stock
from tests.support.clouds.api.listener import Listener, Reply
from tests.support.rentals import guards_terms
from tests.support.waiting import gate, until


@pytest.fixture
def posts(renter):
    """What reaches the webhook. Its first answer is a failure."""
    answers, received = iter([500]), []

    def answer(request):
        if (status := next(answers, 200)) == 200:
            received.append(json.loads(request.raw))
        return Reply(status)

    with contextlib.closing(Listener(answer)) as listener:
        configure(renter, f'webhook = "{listener.origin}/hook/a-secret-path"\nnotify_after = "1s"')
        yield received
    assert [path.name for path in renter.state_files_holding(b"a-secret-path")] == ["config.toml"]


def configure(laptop, text):
    with open(laptop.home.config_file, "a") as file:
        file.write(text + "\n")


def test_a_budget_warns_can_be_raised_under_a_cell_and_saves_the_work_before_it_ends(clouds, renter, posts, signals):
    vast = clouds["vast"]
    vast.stock(Stock("H100", "3.60"))  # a tenth of a cent a second
    kernel = renter.kernel()
    assert "or at --budget" in kernel.run("%gpu attach H100 --budget 1").stderr
    (instance,) = vast.live()
    cell = kernel.start("x = 1\nprint('in', flush=True)\n" + gate(signals / "never"))
    kernel.wait(lambda: cell.stdout)
    renter.cli("set", "--budget", "50", "--idle", "2h")
    until(lambda: guards_terms(instance)["idle_s"] == 7200)
    assert 49_000 < guards_terms(instance)["limit_s"] < 50_000 and renter.session().state == "busy"

    renter.set(budget=f"{renter.session().cost + 0.006:.4f}")
    assert "It goes to sleep, with its work saved" in kernel.finish(cell).stderr
    assert "of the --budget" in cell.stderr and "set --budget" in cell.stderr
    renter.reaches("asleep")
    assert instance.state == "gone" and "x" in renter.session().checkpoint.variables
    assert "set --budget" in kernel.fail("x").error and len(vast.instances) == 1
    until(lambda: {post["event"] for post in posts} >= {"near_limit", "limit_reached"})
    assert all(post["text"].startswith("notebook: ") for post in posts)


def test_the_monthly_cap_holds_for_every_session_and_is_read_as_it_is_now(clouds, renter):
    clouds["vast"].stock(Stock("H100", "3.60"))
    configure(renter, "monthly_cap = 100")
    renter.cli("attach", "H100", "--name", "first")
    terms = guards_terms(clouds["vast"].live()[0])
    month_left_s = month_around(terms["hub_time"])[1] - terms["hub_time"]
    assert 99_000 < terms["cap_s"] - month_left_s * (month_left_s < terms["cap_s"]) < 100_001  # a new month starts anew
    config = renter.home.config_file
    config.write_text(config.read_text().replace("= 100", "= 0.001"))
    renter.reaches("asleep")
    (renter.folder / "gpuext.toml").write_text("monthly_cap = 1000\n")
    assert "Raise monthly_cap" in renter.cli("attach", "H100", "--name", "second", status=1).stderr
    assert "of a cap of 0.00" in renter.cli("cost").stdout
    config.write_text("monthly_cap = = 1")
    renter.cli("hub", "stop")
    assert "monthly cap is not known" in renter.cli("wake", status=1).stderr and len(clouds["vast"].instances) == 1


def test_a_providers_timer_follows_the_limits(clouds, renter):
    def hours_left():
        date = (instance.asked.get("auto_delete") or {}).get("date_threshold")
        return date and round((datetime.fromisoformat(date.replace("Z", "+00:00")).timestamp() - time.time()) / 3600)

    clouds["shadeform"].stock(Stock("H100", "2.00"))
    said = renter.cli("attach", "H100", "--yes", "--max-time", "2h").stderr
    (instance,) = clouds["shadeform"].live()
    assert "unguarded" in said and "deletes it, disk and all" in said and "--share-key" in said
    assert hours_left() == 2 and "UNGUARDED" in renter.cli("status").stdout
    assert not any(clouds["shadeform"].key in path.read_text() for path in instance.home.rglob("*.sh"))
    renter.cli("set", "--max-time", "off", "--budget", "10")
    assert hours_left() == 5
    renter.cli("set", "--budget", "off")
    assert hours_left() == 25, "--away, since nothing else would end it"
    renter.cli("set", "--away", "off")
    assert hours_left() is None


def test_a_guard_whose_key_does_not_work_is_loud_and_so_is_a_failed_release(clouds, renter, posts):
    vast = clouds["vast"]
    vast.stock(Stock("H100", "2.00"))
    vast.key_holder = lambda request: None
    kernel = renter.kernel()
    assert "is UNGUARDED" in kernel.run("%gpu attach H100").stderr
    (status,) = renter.json("status")
    assert status["guard"]["state"] == "unguarded" and "401" in status["problem"]
    kernel.run("import time; time.sleep(2)")
    vast.fail("destroy", "error", times=None)
    renter.cli("sleep", status=None)
    until(lambda: {post["event"] for post in posts} == {"unguarded", "finished", "release_failed"})
    renter.kill_hub()
    assert renter.json("status")[0]["unreleased"] == [status["box_id"]]
    vast.heal()
    until(lambda: not vast.live() and not renter.session().unreleased)


@pytest.mark.parametrize(("last_line", "outcome"), [("pass", "has finished."), ("1 / 0", "has failed.")])
def test_a_long_cell_is_news_also_if_the_box_is_gone_before_the_next_tick(renter, posts, last_line, outcome):
    renter.start_hub({"jupyter_gpuext.hub.billing.watchdog.TICK_S": 3600})
    kernel = renter.attached("local")
    kernel.execute(f"import time; time.sleep(2)\n{last_line}")
    kernel.run("%gpu down --yes")
    until(lambda: any(post["event"] == "finished" and post["message"].endswith(outcome) for post in posts))


def test_an_agent_that_has_not_heard_from_the_guard_does_not_call_the_box_guarded(clouds, renter):
    vast = clouds["vast"]
    vast.stock(Stock("H100", "2.00"))
    vast.key_holder = lambda request: None
    kernel = renter.attached("H100")
    box = vast.live()[0].box
    (guard,) = until(lambda: box.processes("jupyter_gpuext.guard watch armed"))
    (agent,) = box.processes("jupyter_gpuext.agent serve")
    guard.suspend()
    try:
        agent.kill()
        until(lambda: set(box.processes("jupyter_gpuext.agent serve")) - {agent})
        kernel.run("pass")
        renter.cli("set", "--idle", "20m")  # which exchanges the terms at once
        assert renter.json("status")[0]["guard"]["state"] == "unguarded"
    finally:
        guard.resume()


def test_sleep_keeps_the_disk_for_a_time_and_a_wake_takes_it_or_goes_elsewhere(clouds, renter, tmp_path):
    vast = clouds["vast"]
    first = vast.stock(Stock("H100", "2.00", disk_price="0.72"))
    vast.stock(Stock("H100", "2.20", disk_price="0.72"))
    kernel = renter.attached("H100 --keep-disk 1h")
    kernel.run("x = 1\nopen('.env', 'w').write('not synced')\n%gpu sleep")
    (instance,) = vast.live()
    (stopped,) = renter.json("status")[0]["stopped"]
    assert instance.state == "stopped" and stopped["price_per_hour"] == pytest.approx(0.05, rel=0.02)
    assert "Still billed: the disk of" in renter.cli("cost").stdout
    assert kernel.value("x, open('.env').read()") == (1, "not synced") and vast.live() == [instance]

    kernel.run("%gpu sleep")
    first.gone = True
    assert "will not start" in kernel.run("%gpu attach H100 --keep-disk 2s").stderr
    assert kernel.value("x") == 1 and instance.state == "gone"
    kernel.run("%gpu sleep")
    until(lambda: not vast.live())
    assert [phase for phase, _ in vast.instances[-1].history][2:5] == ["stopping", "stopped", "deleting"]
    assert renter.json("cost")["overall"]["disk"] > 0


def test_a_warning_comes_before_sleep_and_a_cell_that_waits_for_input_is_idle(laptop):
    kernel = laptop.attached()
    cell = kernel.start("x = 1\ninput('Sure?')", allow_stdin=True)
    kernel.wait(lambda: cell.questions)
    laptop.cli("set", "--idle", "8s")  # the warning is due only in its last quarter
    laptop.reaches("asleep")
    said = [line["text"] for line in laptop.json("logs")]
    warned, slept = (next(n for n, line in enumerate(said) if text in line) for text in ("keep it awake", "Idle for"))
    assert warned < slept and "x" in laptop.session().checkpoint.variables
