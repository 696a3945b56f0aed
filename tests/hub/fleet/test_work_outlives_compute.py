"""A cell ends with the hub and the notebook gone, on each provider whose machines cannot simply be stopped."""

import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from jupyter_gpuext.providers.cloud import UPTIME_SLACK_S
from tests.support.clouds import Stock
from tests.support.rentals import new_rentals
from tests.support.waiting import PATIENCE_S, gate, mark, new_signals, until

NAMES = ["runpod", "lambda", "thunder", "aws"]
NIGHT_S = PATIENCE_S + 60
LATE = "y = 2\nopen('late.txt', 'w').write('late')\nopen('/tmp/own', 'w').write('own')\nprint('done')\n"


def billed(cloud):
    return [one for one in cloud.live() if one.state != "stopped"]


@pytest.fixture(scope="module")
def morning(namespaces, tmp_path_factory):
    with new_rentals(tmp_path_factory.mktemp("outlives")) as rentals:
        signals, clouds, laptop = new_signals(), rentals.clouds, rentals.laptop
        clouds["aws"].stock(Stock("H100", "1.00", spot=True))
        clouds["lambda"].stock(Stock("none", "0.10", count=0, name="cpu_4x_general"))
        clouds["thunder"].stock(Stock("A6000", "0.30"))
        with open(laptop.home.config_file, "a") as config:
            config.write("spot = true\n")
        rentals.attach({name: name for name in NAMES})
        assert rentals.instances["aws"].spot
        for name in NAMES:
            rentals.kernels[name].start(mark(signals / f"{name}-in") + gate(signals / "go") + LATE)
            until((signals / f"{name}-in").exists)
            rentals.set(name, idle="4s")
        for kernel in rentals.kernels.values():
            kernel.kill_tree()
        laptop.kill_hub()
        clouds["thunder"].failing_snapshots = 1
        (signals / "go").touch()
        for name in NAMES:
            until(lambda: not billed(clouds[name]), NIGHT_S, f"the guard at {name}")  # noqa: B023
            rentals.instances[name].stock.gone = True
        assert not laptop.hubs() and not list(laptop.folder.glob("*/late.txt"))
        rentals.kept = {name: [str(thing) for thing in clouds[name].leftovers()] for name in NAMES}
        rentals.snapshots = [one.status for one in clouds["thunder"].snapshots]
        laptop.cli("status")
        yield rentals
        assert clouds.violations == []


def test_the_guard_keeps_the_work_and_ends_no_machine_on_a_copy_that_failed(morning):
    for name, thing in zip(NAMES, ("stopped>", "filesystem", "snapshot", "root disk"), strict=True):
        assert any(thing in one for one in morning.kept[name]), morning.kept[name]
    assert morning.snapshots == ["FAILED", "READY"]


@pytest.mark.parametrize("name", NAMES)
def test_the_work_comes_home_though_the_gpu_is_gone_and_nothing_is_left(morning, name):
    laptop, cloud = morning.laptop, morning.clouds[name]
    until(lambda: laptop.client.session(name).state == "asleep", NIGHT_S)
    assert (laptop.folder / name / "late.txt").read_text() == "late"
    assert {"x", "y"} <= set(laptop.client.session(name).checkpoint.variables)
    until(lambda: not cloud.leftovers())
    collector = cloud.instances[-1]
    assert (collector.stock.gpu, collector.box.count) == ("A6000", 1) if name == "thunder" else not collector.box.count
    books = laptop.client.cost(session=name).overall
    billed = sum(cloud.billed(one)[0] for one in cloud.instances)
    a_minute = 2.5 / 60 + 1e-6  # `cost` rounds to millionths
    assert books.disk > 0 and books.compute == pytest.approx(billed, abs=a_minute)


def test_the_variables_are_there_on_the_next_box(morning):
    def resume(name):
        until(lambda: morning.laptop.client.session(name).state == "asleep", NIGHT_S)
        morning.instances[name].stock.gone = False
        kernel = morning.laptop.kernel(f"{name}.ipynb", folder=morning.laptop.folder / name)
        kernel.run(f"%gpu attach H100 --provider {name} --resume --idle 15m")
        morning.kernels[name] = kernel
        return kernel.value("x, y, open('late.txt').read(), open('/tmp/own').read()")

    with ThreadPoolExecutor(2) as pool:
        assert list(pool.map(resume, NAMES)) == [(1, 2, "late", "own")] * len(NAMES)


def lose_with_a_file(rentals, name, mishap):
    """The box writes a file that the laptop never hears of, and its GPU goes to someone else."""
    (instance,) = billed(rentals.clouds[name])
    instance.box.link.silence()
    (next(instance.home.glob(".gpuext/*/work/*")) / "last.txt").write_text("last")
    with rentals.clouds[name].lock:
        mishap(instance)
        instance.stock.gone = True
        instance.box.link.restore()
    until(lambda: rentals.laptop.client.session(name).state == "asleep", NIGHT_S)
    assert not (rentals.laptop.folder / name / "last.txt").exists()


def test_down_collects_from_a_spot_box_that_was_taken_with_no_warning(morning):
    lose_with_a_file(morning, "aws", morning.clouds["aws"].preempt)
    assert "the disk of" in morning.laptop.cli("cost").stdout
    morning.laptop.cli("down", "aws")
    assert (morning.laptop.folder / "aws" / "last.txt").read_text() == "last"


def test_a_pod_that_restarts_is_a_lost_box_and_a_wake_collects_its_work_for_another(morning):
    cloud = morning.clouds["runpod"]
    until(lambda: time.monotonic() - cloud.live()[0].since > 3 * UPTIME_SLACK_S)
    lose_with_a_file(morning, "runpod", cloud.reboot)
    cloud.stock(Stock("H100", "2.50"))
    assert morning.kernels["runpod"].value("y, open('last.txt').read()") == (2, "last")
    morning.laptop.cli("down", "--all")
    until(lambda: not any(cloud.leftovers() for cloud in morning.clouds))
