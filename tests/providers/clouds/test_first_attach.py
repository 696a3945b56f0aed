"""What a first attach meets on a marketplace."""

import contextlib
from dataclasses import replace

import asyncssh
import pytest

from jupyter_gpuext.hub.box import health
from jupyter_gpuext.model.errors import BoxStopped, NoCapacity, NoCredit, Unhealthy, Unreachable
from jupyter_gpuext.model.gpus import identify
from jupyter_gpuext.model.offers import Offer
from jupyter_gpuext.providers import cloud
from jupyter_gpuext.providers.clouds.vast import search as vast_search
from jupyter_gpuext.settings import Settings
from tests.support.clouds import Stock
from tests.support.clouds.vendors.vast import ROWS_A_DAY
from tests.support.harness import only
from tests.support.index import Index
from tests.support.waiting import until

A100 = "A100-40GB"
at_vast = only("vast")


def let_time_pass(harness, monkeypatch, seconds):
    then = harness.access.clock.now() + seconds
    monkeypatch.setattr(type(harness.access.clock), "now", lambda self: then)


@at_vast
def test_searches_are_narrow_and_kept_for_a_minute(harness, monkeypatch):
    for number in range(600):
        harness.sim.stock(Stock("H100", f"1.{number:03}", region="Bavaria, DE" if number > 550 else "Texas, US"))
    for _ in range(3):
        assert len(harness.offers()) == harness.sim.rows_returned == 64
    harness.configure(region="eu")
    assert len(harness.offers()) == 49 and harness.sim.rows_returned == 64 + 49
    let_time_pass(harness, monkeypatch, vast_search.FRESH_S + 1)
    assert harness.offers() and harness.sim.rows_returned == 64 + 2 * 49
    harness.sim.rows_returned = ROWS_A_DAY
    with pytest.raises(NoCredit, match="20,000 offers a day"):
        harness.offers("A100")


@at_vast
def test_a_gpu_is_found_behind_hundreds_of_cheaper_ones_with_its_figures(harness):
    for number in range(600):
        harness.sim.stock(Stock("L4", f"0.1{number:03}"))
    harness.sim.stock(Stock("RTX4090", "0.40"))
    assert len(harness.offers("RTX4090")) == 1 and harness.sim.rows_returned == 65


@at_vast
def test_a_day_of_waiting_for_a_lower_price_stays_within_the_quota(harness, monkeypatch):
    for number in range(100):
        harness.sim.stock(Stock("H100", f"2.{number:02}"))
    harness.configure(max_price="1")
    for _ in range(60):
        harness.offers()
        let_time_pass(harness, monkeypatch, 61)
    assert 24 * harness.sim.rows_returned <= ROWS_A_DAY


def test_slow_hosts_and_those_with_no_port_are_left_out(clouds, stranger):
    clouds["vast"].stock(Stock(A100, "0.30", net_mbit=20))
    clouds["vast"].stock(Stock(A100, "0.40", direct_ports=0))
    assert "passes --min-net 200" in stranger.cli("offers", "A100", "--provider", "vast", status=1).stderr
    clouds["vast"].stock(Stock(A100, "0.50"))
    assert [one["price_per_hour"] for one in stranger.json("offers", "A100", "--provider", "vast")] == [0.5]


@at_vast
def test_an_image_that_cannot_be_pulled_fails_at_once(harness):
    with pytest.raises(NoCapacity, match="pull access denied"):
        harness.rent(boot="bad_image")


@at_vast
@pytest.mark.parametrize("fault", ["bad_modes", "loses_key"])
def test_a_key_that_the_host_spoils_is_put_right(harness, fault, monkeypatch):
    monkeypatch.setattr("jupyter_gpuext.providers.clouds.vast.provider.ONSTART_S", 0)
    assert harness.sh(harness.rent(boot=fault), "echo in").output == "in\n"
    assert harness.sim.count("keys") <= 2


@at_vast
def test_a_create_that_says_no_success_may_have_rented(harness):
    harness.sim.mangle("create", lambda body: {"success": False})
    box = harness.rent()
    assert len(harness.sim.live()) == 1 and harness.sh(box, "true").status == 0


@at_vast
def test_the_direct_port_is_taken_once_it_appears(harness):
    harness.sim.lists_direct_ports = False
    box = harness.rent()
    (proxy,) = harness.sim.proxies.values()
    harness.sim.lists_direct_ports, before = True, proxy.bytes_passed
    harness.sh(box, "head -c 100000 /dev/urandom")
    assert 0 < before <= proxy.bytes_passed < before + 50_000


@at_vast
def test_a_box_may_have_another_host_key_after_a_stop(harness):
    box = harness.rent()
    harness.do("stop", box)
    harness.sim.instances[0].box._sshd.host_key = asyncssh.generate_private_key("ssh-ed25519")
    harness.do("start", box)
    assert harness.sh(box, "true").status == 0


@at_vast
def test_a_host_is_given_ten_minutes_offline(harness, monkeypatch):
    box = harness.rent()
    harness.access = replace(harness.access, settings=Settings())
    harness.sim.go_offline(harness.sim.instances[0])
    for seconds in (0, cloud.OFFLINE_S - 60):
        let_time_pass(harness, monkeypatch, seconds)
        with pytest.raises(Unreachable, match="offline"):
            harness.sh(box, "true")
    let_time_pass(harness, monkeypatch, 61)
    with pytest.raises(BoxStopped, match="offline for 10m"):
        harness.sh(box, "true")


def test_a_host_that_stays_offline_is_replaced_and_its_disk_stays_on_the_books(clouds, renter, signals):
    vast = clouds["vast"]
    vast.stock(Stock(A100, "0.50", disk_price="0.2"))
    kernel = renter.attached("A100")
    kernel.run("x = 1\n%gpu checkpoint")
    cell = kernel.start("import time; print(1, flush=True); time.sleep(999)")
    kernel.wait(lambda: cell.stdout)
    vast.go_offline(lost := vast.instances[0])
    (rental,) = until(
        lambda: [p for p in renter.home.state.rglob("vast-*.json") if '"offline_since":1' in p.read_text()]
    )
    rental.write_text(rental.read_text().replace('"offline_since":1', '"offline_since":'))  # long ago
    assert "offline" in kernel.finish(cell).error and "Its disk is kept" in cell.error
    assert kernel.value("x") == 1 and len(vast.instances) == 2
    assert lost.state == "stopped" and renter.json("status")[0]["kept_disks"]


def test_a_useless_machine_is_tried_last_by_later_sessions_under_any_offer(clouds, renter):
    vast = clouds["vast"]
    for price in ("0.30", "0.31"):
        vast.stock(Stock(A100, price, machine=7, boot="bad_image"))
    vast.stock(Stock(A100, "0.50"))
    assert "pull access denied" in renter.cli("attach", "A100").stderr
    assert [one.stock.price for one in vast.instances] == ["0.30", "0.50"]
    renter.cli("down")
    renter.cli("hub", "stop")
    vast.stock(Stock(A100, "0.20", machine=7))
    assert "0.50 USD an hour" in renter.cli("attach", "A100", "--dry-run").stdout


def test_the_time_in_which_an_image_loads_is_not_counted(clouds, renter):
    clouds["vast"].stock(Stock(A100, "3600", boot="never"))  # a dollar a second
    renter.cli("attach", "A100", "--max-price", "4000", "--boot-timeout", "8s", "--yes", status=1)
    (instance,) = clouds["vast"].instances
    assert clouds["vast"].billed(instance) == (0, 0)
    assert renter.json("status", "--all")[0]["cost"] <= sum(instance.stretches("booting")) - 6


def test_being_outbid_during_the_first_attach_takes_the_next_offer(clouds, renter, signals):
    vast = clouds["vast"]
    for price in ("0.30", "0.40"):
        vast.stock(Stock(A100, price, spot=True))
    script = f"[ -e {signals}/first ] || {{ touch {signals}/first; sleep 999; }}"
    attaching = renter.spawn("attach", "A100", "--spot", "--max-price", "0.5", "--setup", script)
    until((signals / "first").exists)
    vast.preempt(vast.instances[0])
    assert "outbid" in attaching.communicate()[1] and attaching.returncode == 0
    assert [one.stock.price for one in vast.live()] == ["0.40"]


def test_a_containers_share_is_reported_and_caps_the_thread_pools(clouds, renter, tmp_path):
    (limits := tmp_path / "cgroup").mkdir()
    for name, text in {"cpu.max": "100000 100000", "memory.max": str(10**9), "memory.current": str(10**8)}.items():
        (limits / name).write_text(text)
    vast = clouds["vast"]
    vast.equip = lambda instance: instance.box.sandbox.volumes.update({"/sys/fs/cgroup": limits})
    vast.stock(Stock(A100, "0.50"))
    kernel = renter.kernel()
    assert "1 CPU, 1.0 GB" in kernel.run("%gpu attach A100").stdout
    assert kernel.run("!echo $OMP_NUM_THREADS $RAYON_NUM_THREADS").stdout.split() == ["1", "1"]
    assert until(lambda: renter.session().usage).memory_total == 10**9


@at_vast
@pytest.mark.parametrize("status", [None, 403, "closed"])
def test_the_boxs_own_index_is_probed(harness, tmp_path, status):
    async def probe(box):
        with contextlib.closing(await harness.provider.connect(box, harness.access)) as transport:
            await health.check_index(transport)

    with contextlib.closing(Index(tmp_path / "index")) as index:
        index.status, harness.sim.box_environ["UV_DEFAULT_INDEX"] = status, index.url
        box = harness.rent()
        if status == "closed":
            index.close()
        with pytest.raises(Unhealthy, match="package index") if status else contextlib.nullcontext():
            harness.wait(probe(box))


@pytest.mark.parametrize(
    ("sold", "found", "is_kept"),
    [
        ("A100 40GB", "NVIDIA H100 80GB HBM3, 81559", True),
        ("A10G", "NVIDIA A10, 23028", True),
        ("L40", "NVIDIA L40S, 46068", True),
        ("A100 40GB", "NVIDIA L40S, 46068", False),
        ("RTX4090", "NVIDIA L4, 23034", False),
        ("A100 80GB", "NVIDIA A100-SXM4-40GB, 40960", False),
    ],
)
def test_a_like_or_better_gpu_is_kept(sold, found, is_kept):
    offer = Offer("vast", 1, gpu=identify(sold), gpu_count=1)
    with contextlib.nullcontext() if is_kept else pytest.raises(Unhealthy, match="was sold"):
        health.judge(f"gpuext:gpu={found}, 580.65.06", offer, Settings())
