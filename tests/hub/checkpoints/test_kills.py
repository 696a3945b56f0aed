"""Whatever dies or fills up, and when, the last good checkpoint stays usable."""

import contextlib
import resource

import psutil
import pytest

from tests.support.waiting import gate, mark, until

LARGE = "import os\nx, large = 2, os.urandom(3_000_000)"


def slow_object(signals, method):
    """It stops at a gate the first time that it is saved, or that it is loaded."""
    wait = f"exec({mark(signals / 'reached') + gate(signals / 'go')!r}, {{}})"
    return f"class Slow:\n    def {method}(self, *_):\n        {wait}\n        return {{}}\nslow = Slow(); slow.a = 1\n"


@contextlib.contextmanager
def full_disk(process):
    """A write past the limit fails, as one past the end of a disk does."""
    before = process.rlimit(resource.RLIMIT_FSIZE)
    process.rlimit(resource.RLIMIT_FSIZE, (400_000, before[1]))
    yield
    with contextlib.suppress(psutil.NoSuchProcess):
        process.rlimit(resource.RLIMIT_FSIZE, before)


def test_a_kill_during_a_checkpoint(laptop, host, signals):
    kernel = laptop.attached(host.target)
    kernel.run("x = 1\n%gpu checkpoint")
    kernel.run(f"{LARGE}\n{slow_object(signals, '__getstate__')}")
    until((signals / "reached").exists)
    laptop.kill_box_kernel()
    assert "The kernel on the box died" in kernel.run("assert x == 1 and 'large' not in globals()").stderr
    kernel.run("%gpu sleep")
    host.wipe()
    assert kernel.value("x") == 1


@pytest.mark.slow
def test_a_kill_during_a_restore(laptop, signals):
    kernel = laptop.attached()
    kernel.run(f"{LARGE}\n{slow_object(signals, '__setstate__')}\n%gpu sleep")
    for count, kill in enumerate([lambda: laptop.box_kernel().kill(), laptop.kill_hub], 1):
        wake = laptop.spawn("wake")
        until(lambda: (signals / "reached").exists() and (signals / "reached").stat().st_size == count)  # noqa: B023
        kill()
        assert wake.wait(100) == 1
    (signals / "go").touch()
    assert kernel.value("x, len(large), type(slow).__name__") == (2, 3_000_000, "Slow") and len(laptop.boxes()) == 1


@pytest.mark.slow
def test_a_kill_during_the_upload(laptop, host):
    kernel = laptop.attached(host.target)
    kernel.run("x = 1\n%gpu checkpoint")
    good, chunks = laptop.session().checkpoint.id, next(laptop.home.state.glob("sessions/*/checkpoints/chunks"))
    host.link.bytes_per_s = 2_000_000
    kernel.run("import os\nx, large = 2, os.urandom(40_000_000)")
    until(lambda: any(path.stat().st_size > 100_000 for path in chunks.glob("[!.]*")))
    kernel.process.suspend()
    laptop.kill_hub()
    host.wipe()
    host.link.bytes_per_s = None
    kernel.process.resume()
    assert laptop.json("checkpoints")[0]["id"] == good
    laptop.reaches("asleep")
    assert kernel.value("x, 'large' in globals()") == (1, False)


def test_a_full_disk_on_either_side(laptop, host):
    kernel = laptop.attached(host.target)
    kernel.run("x = 1\n%gpu checkpoint")
    good = laptop.session().checkpoint.id
    with full_disk(laptop.box_kernel()):
        kernel.run(LARGE)
        assert "Cannot write a checkpoint on the box" in kernel.fail("%gpu sleep", allow_stdin=False).error
        assert laptop.json("checkpoints")[0]["id"] == good
        kernel.run(f"del large\n%gpu restore {good}")
        assert kernel.value("x") == 1

    with full_disk(laptop.hub):
        kernel.run(LARGE)
        assert "The box was kept" in kernel.fail("%gpu sleep", allow_stdin=False).error
        assert "large" not in laptop.session().checkpoint.variables
    kernel.run("%gpu sleep")
    host.wipe()
    assert kernel.value("x, len(large)") == (2, 3_000_000)
    kernel.run(f"%gpu restore {good}")
    assert kernel.value("x") == 1
