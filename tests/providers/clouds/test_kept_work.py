"""The storage that holds a box's work when its machine has gone: in the adapters, with no hub."""

import subprocess
from dataclasses import replace
from decimal import Decimal

import pytest

from jupyter_gpuext.model.errors import NoCapacity, ProviderError, UsageError
from jupyter_gpuext.model.guard import CANNOT_KEEP, UNDER_WAY
from jupyter_gpuext.providers import rentals
from jupyter_gpuext.providers.emulated_stop import background_copy
from jupyter_gpuext.providers.emulated_stop.background_copy import NotKept
from tests.support.clouds import Stock
from tests.support.harness import only
from tests.support.waiting import until

APART = ("runpod", "lambda", "thunder", "aws")


def with_work(harness):
    harness.configure(spot="true")
    box = harness.rent(spot=harness.name == "aws")
    assert harness.can.can_keep_disk(box.offer) and box.offer.stopped_per_hour > 0
    harness.sh(box, "mkdir -p .gpuext && echo 1 >.gpuext/work && touch -d @1.123456789 .gpuext/work")
    return box


@only(*APART)
def test_the_newest_work_follows_the_box_through_a_start_that_fails_and_a_lost_answer(harness):
    box = with_work(harness)
    harness.do("stop", box)
    harness.sim.stocks[0].gone = True
    with pytest.raises(ProviderError, match=r"no longer has|free GPUs"):
        harness.do("start", box)
    harness.do("stop", box)
    harness.sim.stocks[0].gone = False
    harness.sim.fail("create", "lost_answer")
    harness.restart()
    assert harness.do("start", box) is None
    assert harness.sh(box, "stat -c %.9Y .gpuext/work; echo 2 >>.gpuext/work").output == "1.123456789\n"
    harness.do("stop", box)
    harness.do("start", box)
    assert harness.sh(box, "cat .gpuext/work").output == "1\n2\n" and len(harness.sim.live()) == 1
    harness.release(box)
    assert harness.sim.leftovers() == []


@only("lambda", "thunder", "aws")
def test_storage_is_found_as_a_stray_when_our_files_are_lost(harness):
    box = with_work(harness)
    harness.do("stop", box)
    until(lambda: harness.sim.instances[0].phase == "gone")
    harness.provider.rentals.remove(harness.provider.rentals.find(box.id))
    (stray,) = harness.do("boxes")
    assert (stray.label, stray.state) == (box.label, "stopped") and harness.do("volumes") == []
    harness.do("own", box, stray)
    assert harness.do("look", box) == "stopped"
    harness.release(box)
    assert harness.sim.leftovers() == []


@only("lambda", "thunder")
def test_a_copy_that_fails_leaves_the_box_running(harness):
    box = with_work(harness)
    if harness.name == "thunder":
        harness.sim.failing_snapshots = 1
    else:
        harness.sh(box, "rm -r .gpuext")  # which makes tar fail
    with pytest.raises(NotKept):
        harness.do("stop", box)
    assert harness.do("look", box) == "running"


@pytest.mark.parametrize(("status", "ended"), [(CANNOT_KEEP, "10 11"), (UNDER_WAY, ""), (22, ""), (0, "")])
def test_a_first_stage_whose_copy_keeps_failing_ends_the_machine_all_the_same(status, ended):
    line = background_copy.or_in_the_end(f"(exit {status}) && true", "echo $round")
    done = subprocess.run(["sh", "-c", f"for round in $(seq 11); do {line}; done"], capture_output=True, text=True)
    assert (done.stdout.split(), done.stderr) == (ended.split(), "")


@only(*APART)
def test_a_box_that_was_made_without_such_storage_is_never_told_to_stop(harness):
    box = with_work(harness)
    harness.access = replace(harness.access, only_keys=(replace(harness.do("key"), is_shared=True),))
    harness.provider.rentals.save(replace(harness.provider.rentals.find(box.id), keeps_work_apart=False))
    assert harness.do("guard", box).ways == ["destroy"]
    harness.release(box)
    assert harness.sim.leftovers() == []


@only("runpod")
def test_a_pod_that_comes_back_without_its_gpu_serves_only_to_collect(harness):
    box = with_work(harness)
    harness.do("stop", box)
    harness.sim.stocks[0].gone = harness.sim.starts_without_gpu = True
    with pytest.raises(NoCapacity, match="someone else"):
        harness.do("start", box)
    harness.do("stop", box)
    assert harness.do("start", replace(box, to_collect=True)) == Decimal("0.2139")
    assert harness.sh(box, "cat .gpuext/work").output == "1\n"


@only("runpod")
def test_a_pod_that_is_listed_as_stopped_too_early_is_still_started_to_collect(harness, monkeypatch):
    box, sim = with_work(harness), harness.sim
    sim.stocks[0].gone, sim.transition_s = True, 3600
    harness.do("stop", box)
    mutate, replies = sim._mutate, []

    def settle_after_answering(*arguments):
        replies.append(mutate(*arguments))
        sim.transition_s = 0
        return replies[-1]

    monkeypatch.setattr(sim, "_mutate", settle_after_answering)
    harness.do("start", replace(box, to_collect=True))
    assert "errors" in replies[0] and harness.sh(box, "cat .gpuext/work").output == "1\n"


@only("runpod")
def test_a_pod_stops_itself_through_the_older_api_where_its_key_must(harness):
    box, harness.sim.pod_key_stops = with_work(harness), False
    script = harness.do("guard", box).script(box.label)
    harness.sim.live()[0].box.sandbox.write("~/release.sh", script)
    harness.sim.live()[0].box.sandbox.run("sh release.sh stop", check=False)
    until(lambda: harness.sim.live()[0].state == "stopped")


@only("runpod")
def test_a_pods_price_is_read_back_and_hosts_with_an_old_driver_are_not_listed(harness):
    harness.sim.stock(Stock("A6000", "0.50", cuda="12.4"))
    harness.sim.stock(Stock("MI300X", "2.00", cuda="0"))
    harness.sim.stock(Stock("H100", "2.50"))
    assert sorted(offer.gpu.name for offer in harness.offers("any")) == ["H100", "MI300X"]
    box = harness.box()
    harness.sim.stocks[-1].price = "3.00"
    assert harness.do("create", box) == box.offer.price_per_hour + Decimal("0.50")


@only("lambda")
def test_a_machine_that_is_unhealthy_for_a_while_is_waited_for(harness):
    readings = iter(range(3))

    def ail(reply):
        if reply["data"] and next(readings, None) is not None:
            reply["data"][0]["status"] = "unhealthy"

    harness.sim.mangle("list", ail)
    assert harness.sh(harness.rent(), "true").status == 0 and next(readings, None) is None


@only("vast")
def test_a_disk_that_takes_no_writes_stops_a_rental_and_no_release(harness, monkeypatch):
    def full(*_, **__):
        raise OSError(28, "No space left on device")

    box = harness.rent()
    monkeypatch.setattr(rentals, "write_atomically", full)
    with pytest.raises(UsageError, match="Nothing was rented"):
        harness.rent()
    harness.do("stop", box)
    harness.release(box)
    assert len(harness.sim.instances) == 1 and harness.sim.leftovers() == []
