"""The laptop's state folder is on a small disk of its own, which fills up or turns read-only."""

import contextlib
import shutil
import subprocess

import pytest

from tests.support.clouds import Stock
from tests.support.waiting import gate, until


class Disk:
    def __init__(self, path):
        self.path = path

    def fill(self):
        with contextlib.suppress(OSError), open(self.path / "filler", "ab", buffering=0) as file:
            while file.write(bytes(1 << 16)):
                pass
        assert shutil.disk_usage(self.path).free == 0

    def make_room(self):
        (self.path / "filler").unlink()

    def make_read_only(self):
        """Which the system refuses until every file is closed."""
        until(lambda: not subprocess.run(["mount", "-o", "remount,ro", self.path], capture_output=True).returncode, 20)


@pytest.fixture
def disk(namespaces, clouds, renter):
    state, config = renter.home.state, renter.home.config_file.read_text()
    subprocess.run(["mount", "-t", "tmpfs", "-o", "size=64m,mode=700", "state", state], check=True)
    try:
        renter.home.config_file.write_text(config)
        clouds["vast"].stock(Stock("H100", "3.60", disk_price="0.10"))
        yield Disk(state)
        elsewhere = renter.home.with_hub_elsewhere.hub_log
        assert "Traceback" not in "".join(log.read_text() for log in (renter.home.hub_log, elsewhere) if log.exists())
    finally:
        subprocess.run(["umount", "--lazy", state], check=True)
        shutil.rmtree(renter.home.with_hub_elsewhere.hub_folder, ignore_errors=True)


def with_its_work_home(laptop):
    kernel = laptop.attached("H100")
    kernel.run("x = 1")
    until(lambda: (info := laptop.session()).guard.work_is_home and "x" in info.checkpoint.variables)
    return kernel


def test_a_limit_holds_on_a_full_disk_and_the_books_catch_up(clouds, renter, disk):
    kernel = with_its_work_home(renter)
    disk.fill()
    renter.cli("set", "--max-time", "1s")
    renter.reaches("asleep")
    assert not clouds["vast"].live()
    renter.cli("set", "--max-time", "2h")
    assert "Make room" in renter.cli("wake", status=1).stderr and len(clouds["vast"].instances) == 1
    disk.make_room()
    assert kernel.value("x") == 1
    renter.kill_hub()
    assert renter.json("status")[0]["max_time_seconds"] == 7200


def test_work_that_a_full_disk_cannot_take_is_kept_on_the_stopped_box(clouds, renter, disk, signals):
    kernel = with_its_work_home(renter)
    cell = kernel.start(gate(signals / "go") + "import os\ny = os.urandom(100_000)")
    renter.reaches("busy")
    disk.fill()
    (signals / "go").touch()
    kernel.wait(lambda: renter.session().state == "ready")
    renter.cli("set", "--idle", "1s")
    renter.reaches("asleep")
    assert [one.state for one in clouds["vast"].instances] == ["stopped"]
    disk.make_room()
    kernel.finish(cell)
    renter.cli("set", "--idle", "1h")
    assert kernel.value("x, len(y)") == (1, 100_000)


@pytest.mark.parametrize("mishap", ["fill", "fill without a hub", "make_read_only without a hub"])
def test_down_works(clouds, renter, disk, mishap):
    kernel = with_its_work_home(renter)
    if "without" in mishap:
        kernel.kill_tree()
        renter.kill_hub()
    getattr(disk, mishap.split()[0])()
    assert "has ended" in renter.cli("down").stdout
    assert not clouds["vast"].live()
