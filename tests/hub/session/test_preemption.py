"""Spot boxes on the simulated clouds, taken away in each of the ways that clouds have."""

import contextlib
import json
import re
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import psutil
import pytest

from jupyter_gpuext.agent.shutdown.cloud_metadata import announces_preemption
from tests.cli.test_run import write_notebook
from tests.hub.commands.test_drill import IMPORTS, LOOP
from tests.support.clouds import Stock
from tests.support.stops import Stops
from tests.support.waiting import until

A100 = "A100-40GB"


class Metadata(BaseHTTPRequestHandler):
    """All three clouds' services, each answering only a request with its own header."""

    def do_PUT(self):
        self._answer("X-aws-ec2-metadata-token-ttl-seconds" in self.headers and "a-token")

    def do_GET(self):
        is_due, headers = self.server.is_due, self.headers
        if self.path == "/latest/meta-data/spot/instance-action":
            self._answer(is_due and headers["X-aws-ec2-metadata-token"] == "a-token" and '{"action": "terminate"}')
        elif self.path == "/computeMetadata/v1/instance/preempted":
            self._answer(headers["Metadata-Flavor"] == "Google" and str(is_due).upper())
        else:
            events = [{"EventType": "Freeze"}] + [{"EventType": "Preempt"}] * is_due
            self._answer(headers["Metadata"] == "true" and json.dumps({"Events": events}))

    def _answer(self, text):
        self.send_response(200 if text else 404)
        self.end_headers()
        self.wfile.write((text or "").encode())

    def log_message(self, *_):
        pass


@pytest.fixture
def metadata():
    with ThreadingHTTPServer(("127.0.0.1", 0), Metadata) as server:
        server.is_due, server.url = False, f"http://127.0.0.1:{server.server_port}"
        threading.Thread(target=server.serve_forever, args=[0.05], daemon=True).start()
        yield server
        server.shutdown()


def is_home(laptop, place):
    return (info := laptop.session().checkpoint) and info.loop == place


def shut_down(instance):
    """As an operating system does, to the agent and the kernel at once."""
    for process in instance.box.processes(""):
        with contextlib.suppress(psutil.Error):
            if re.search("agent serve|agent.kernel.main", " ".join(process.cmdline())):
                process.terminate()


@pytest.mark.parametrize("kind", ["aws", "gcp", "azure"])
def test_each_clouds_notice_is_understood(metadata, kind):
    assert not announces_preemption(kind, metadata.url)
    metadata.is_due = True
    assert announces_preemption(kind, metadata.url)


def test_a_notice_is_used_for_a_last_save(laptop, metadata):
    laptop.env["GPUEXT_METADATA_URL"] = metadata.url
    kernel = laptop.attached("local --notice-from aws --checkpoint off")
    kernel.run("x = 1")
    metadata.is_due = True
    laptop.reaches("asleep")
    metadata.is_due = False
    assert "preempted, with notice" in kernel.run("assert x == 1").stderr


@pytest.mark.slow
def test_repeated_preemptions_move_on_back_off_and_end_on_demand(clouds, renter):
    vast, shadeform = clouds["vast"], clouds["shadeform"]
    shadeform.stock(Stock(A100, "0.25", spot=True))
    vast.stock(Stock(A100, "0.30", spot=True))
    vast.stock(Stock(A100, "0.45", spot=True))
    vast.stock(Stock(A100, "0.50", spot=True))
    vast.stock(Stock(A100, "0.90"))
    stops, kernel = Stops(renter), renter.attached("A100 --spot --max-price 1 --yes")
    stops.reset(wait=[5, 7, 11])
    kernel.run(IMPORTS)
    cell = kernel.start(LOOP)

    stops.reach(5, kernel)
    order = shadeform.live()[0].box.path(renter.box_folder()).parents[1] / "state" / "loop-order"
    shut_down(shadeform.live()[0])
    until(order.is_symlink)
    stops.go_on(5)

    stops.reach(7, kernel)
    until(lambda: is_home(renter, "item 6 of 10"))
    assert shadeform.live() == []
    vast.preempt(outbid := vast.live()[0])

    stops.reach(11, kernel)
    vast.resume(outbid)
    assert outbid.state == "stopped"
    until(lambda: is_home(renter, "item 9 of 10"))
    vast.preempt(vast.live()[-1])

    assert kernel.finish(cell).stdout == "True 4\n" and "3 preemptions in an hour" in cell.stderr
    until(lambda: len(vast.live()) == 1, what="the outbid boxes' disks to go")
    assert (vast.live()[0].spot, vast.live()[0].stock.price) == (False, "0.90")
    renter.cli("down")


@pytest.mark.slow
def test_a_box_that_comes_back_goes_on_by_itself_with_the_laptop_away(clouds, renter):
    vast = clouds["vast"]
    vast.stock(Stock(A100, "0.30", spot=True))
    stops, kernel = Stops(renter), renter.attached("A100 --spot")
    stops.reset(wait=[5])
    kernel.run(IMPORTS)
    cell = kernel.start(LOOP)
    stops.reach(5, kernel)
    (instance,), hub = vast.live(), renter.hub
    hub.suspend()
    try:
        vast.preempt(instance)
        until(lambda: instance.phase == "stopped")
        vast.resume(instance)
        stops.reach(12)
    finally:
        hub.resume()
    assert kernel.finish(cell).stdout == "True 1\n" and vast.instances == [instance]
    renter.cli("down")


@pytest.mark.slow
def test_a_box_that_was_stopped_with_the_laptop_away_is_collected_and_destroyed(clouds, renter):
    vast = clouds["vast"]
    vast.stock(Stock(A100, "0.30"))
    stops, kernel = Stops(renter), renter.attached("A100")
    stops.reset(wait=[1])
    cell = kernel.start("from stops import step\nstep(); x = 7; print('at night'); open('late.txt', 'w').write('!')")
    stops.reach(1, kernel)
    recent = vast.live()[0].box.path(renter.box_folder()).parents[1] / "state" / "recent-checkpoints"
    before = recent.read_text()
    kernel.process.suspend()
    try:
        renter.kill_hub()
        stops.go_on(1)
        until(lambda: recent.read_text() != before)
        with vast.lock:
            vast.stop(instance := vast.live()[0])
        until(lambda: instance.phase == "stopped")
    finally:
        kernel.process.resume()
    assert kernel.finish(cell).stdout == "at night\n"
    until(lambda: not vast.live())
    assert (renter.folder / "late.txt").read_text() == "!" and len(vast.instances) == 1
    renter.reaches("asleep")
    kernel.run("%gpu pull x --yes")
    assert kernel.run("%%local\nprint(x)").stdout == "7\n"


@pytest.mark.slow
@pytest.mark.parametrize("flags", [[], ["--detach"]], ids=["attached", "detached"])
def test_a_run_outlives_a_box_that_is_lost_as_it_starts_and_leaves_no_disk(clouds, renter, flags):
    vast, stops = clouds["vast"], Stops(renter)
    for price in ("0.30", "0.31", "0.32"):
        vast.stock(Stock(A100, price, spot=True))
    stops.reset(wait=[6, 7])
    write_notebook(renter.folder / "n.ipynb", f"%%gpu setup\n{IMPORTS}step()", LOOP)
    run = renter.spawn("run", "n.ipynb", "--gpu", "A100", "--spot", *flags)
    stops.reach(6)
    until(lambda: is_home(renter, "item 3 of 10"))
    vast.preempt(vast.instances[0])
    stops.reach(7)  # in the set-up cell, on the second box
    vast.preempt(vast.instances[1])
    assert run.wait(100) == 0, run.communicate()
    until(lambda: renter.json("status") == [])
    assert "True 2" in (renter.folder / "n.out.ipynb").read_text() and not vast.live()


@pytest.mark.slow
def test_a_loop_that_was_told_to_stop_rents_no_other_box(clouds, renter):
    vast, stops = clouds["vast"], Stops(renter)
    for price in ("0.30", "0.31"):
        vast.stock(Stock(A100, price, spot=True))
    kernel = renter.attached("A100 --spot")
    kernel.run(IMPORTS)

    code = (
        "seen = []\nfor i in resumable(range(10**6), every='1h'):\n"
        "    step(); seen.append(i); __import__('time').sleep(0.01)\n    if os.path.exists('enough'): break"
    )

    def lose_the_box(holding_up):
        stops.reset(wait=[3])
        cell = kernel.start(code)
        stops.reach(3, kernel)
        until(lambda: (info := renter.session().checkpoint) and info.loop)
        vast.fail(holding_up, "hang", times=None)
        vast.preempt(vast.instances[0])
        return cell

    cell = lose_the_box(holding_up="list")
    renter.reaches("reconnecting")
    kernel.interrupt()
    kernel.wait(lambda: "interrupt waits" in str(cell.messages))
    vast.heal()
    assert "cut short" in kernel.finish(cell).error
    renter.reaches("asleep")

    renter.cli("wake")  # the stopped box takes up the loop as it boots, though nobody waits for it
    assert renter.session().state == "ready"

    cell = lose_the_box(holding_up="stop")
    renter.reaches("recovering")
    sleep = renter.spawn("sleep")
    assert "between two boxes" in kernel.finish(cell).error
    vast.heal()
    assert sleep.wait(100) == 0 and renter.session().state == "asleep"

    (renter.folder / "enough").touch()
    assert "Going on from item" in kernel.run(code).stderr
    assert kernel.value("seen == list(range(len(seen)))") and len(vast.instances) == 1
    renter.cli("down")
