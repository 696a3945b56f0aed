"""Work stays on a stopped box where bringing it home is too dear, or the laptop has no room."""

import subprocess

import pytest

from tests.hub.session.test_last_save import HUNGRY
from tests.support.clouds import Stock
from tests.support.waiting import until


@pytest.fixture
def small_disk(namespaces, laptop):
    """For the sessions' checkpoints."""
    (folder := laptop.home.state / "sessions").mkdir(parents=True)
    subprocess.run(["mount", "-t", "tmpfs", "-o", "size=40m", "tmpfs", folder], check=True)
    yield folder
    subprocess.run(["umount", "--lazy", folder], check=True)


def test_a_copy_that_costs_more_than_a_nights_disk_is_left_for_the_next_wake(renter, clouds, signals):
    clouds["vast"].stock(Stock("H100", "2.50", disk_price="0.01"))
    kernel = renter.attached("H100 --provider vast")
    (instance,) = clouds["vast"].live()
    instance.box.link.bytes_per_s = 500_000
    kernel.run("import os\nbig = os.urandom(50_000_000)\nopen('big.bin', 'wb').write(os.urandom(90_000_000))")
    assert "to keep the disk for 12h" in kernel.run("%gpu sleep").stderr
    assert instance.state == "stopped" and "only on the disk of" in renter.cli("status").stdout
    assert "Run `wake`" in kernel.fail("%gpu pull big").error and "Run `wake`" in kernel.fail("%gpu detach").error
    (disk,) = (one for one in renter.json("clean")["holdings"] if one["place"] == "vast")
    assert (disk["fate"], disk["usd_per_day"], instance.state) == (
        "asks",
        pytest.approx(0.01 * 50 / 30, 0.01),
        "stopped",
    )

    assert kernel.value("len(big), os.path.getsize('big.bin')") == (50_000_000, 90_000_000)
    assert "big" not in renter.session().checkpoint.variables, "the cell did not wait for the copy"
    instance.box.link.bytes_per_s = None
    until(lambda: renter.session().guard.work_is_home)
    assert (renter.folder / "big.bin").stat().st_size == 90_000_000

    (short := signals / "short").touch()
    kernel.run(HUNGRY.format(short=str(short)))
    until(lambda: "hungry" in renter.session().checkpoint.skipped and not renter.session().guard.work_is_home)
    for _ in range(2):  # the hub has vouched for that checkpoint by then, and asks the box anew
        renter.cli("sync")
        renter.cli("set", "--idle", "1h")
        assert not renter.session().guard.work_is_home
    short.unlink()
    kernel.run("%gpu attach --keep-disk 1h\n%gpu sleep")
    assert instance.state == "stopped" and renter.session().at_risk == []
    assert "0.02 USD a day" in renter.cli("clean").stdout.splitlines()[-1] and not clouds["vast"].live()


def test_checkpoints_leave_a_reserve_and_the_work_stays_on_the_box(laptop, host, small_disk):
    kernel = laptop.attached(host.target)
    kernel.run("import os\nbig = os.urandom(41_000_000)\nopen('out.txt', 'w').write('x')")
    assert "no room for 41" in laptop.refused_after_warnings("down")
    assert "stays on the disk of" in kernel.run("%gpu sleep").stderr
    assert sum(path.stat().st_size for path in small_disk.rglob("*")) < 2_000_000
    assert kernel.value("len(big)") == 41_000_000
    subprocess.run(["mount", "-o", "remount,size=100m", small_disk], check=True)
    until(lambda: "big" in laptop.session().checkpoint.variables)
