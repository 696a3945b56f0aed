"""A lid that is closed: the hub is frozen with its connections open, and each box has something else going on."""

import time
from dataclasses import replace

import pytest

from tests.hub.session.test_last_save import HUNGRY
from tests.support.rentals import new_rentals
from tests.support.waiting import PATIENCE_S, gate, mark, new_signals, until

PROVIDERS = {"cell": "vast", "job": "vast", "gpu": "vast", "asking": "vast", "unsafe": "shadeform", "limit": "lambda"}
PROVIDERS |= {"endless": "vast", "hungry": "runpod"}
IDLE_S, LIMIT_S = 6, 25
#: Long enough for the guard, which first waits for the hub.
NIGHT_S = PATIENCE_S + 60
JOB = """
import os, sys, time
while not os.path.exists(sys.argv[1]):
    until = time.process_time() + 0.03
    while time.process_time() < until: pass
    time.sleep(0.05)
"""


@pytest.fixture(scope="module")
def night(namespaces, tmp_path_factory):
    with new_rentals(tmp_path_factory.mktemp("night")) as rentals:
        signals = rentals.signals = new_signals()
        rentals.attach(PROVIDERS)
        kernels, instances, laptop = rentals.kernels, rentals.instances, rentals.laptop
        instances["job"].box.path("/tmp/job.py").write_text(JOB)
        (folder := laptop.folder / "run").mkdir()
        (folder / "train.py").write_text(gate(signals / "go") + "print('trained')")
        laptop.cli("run", "train.py", "--gpu", "H100", "--provider", "vast", "--name", "run", "--detach", cwd=folder)
        instances["run"] = rentals.clouds["vast"].instances[-1]
        kernels["job"].run(f"import os; os.system('setsid nohup python /tmp/job.py {signals}/job-ends >&- 2>&- &')")
        until(lambda: instances["job"].box.processes("job-ends"))
        (signals / "short").touch()
        kernels["hungry"].run(HUNGRY.format(short=str(signals / "short")))
        instances["gpu"].box.report(utilization=90, memory_used=60_000)
        late = (
            "print('before')\n" + gate(signals / "go") + "print('after')\ny = 2\nopen('late.txt', 'w').write('late')\n"
        )
        rentals.cells = {name: kernels[name].start(late + mark(signals / f"{name}-ran")) for name in ("cell", "unsafe")}
        kernels["asking"].start("z = 3\ninput('Sure?')", allow_stdin=True)
        kernels["limit"].start(gate(signals / "never"))
        kernels["endless"].start("w = 4\n" + gate(signals / "never"))
        until(lambda: laptop.client.session("endless").state == "busy")
        rentals.set("endless", away=f"{LIMIT_S}s")
        until(
            lambda: all(laptop.client.session(name).state == "busy" for name in ("cell", "unsafe", "asking", "limit"))
        )
        for name in ("job", "gpu"):
            rentals.wait_until_safe(name, but_for=["whatever a background job is writing"])
        held_s = laptop.client.cost(session="limit").overall.hours * 3600
        rentals.limit_at = time.monotonic() + LIMIT_S
        rentals.set("limit", max_time=f"{held_s + LIMIT_S:.0f}s")
        rentals.wait_until_guard_knows("limit", "limit_s")
        for name in ("cell", "job", "gpu", "unsafe", "asking", "hungry"):
            rentals.set(name, idle=f"{IDLE_S}s")
        laptop.hub.suspend()
        rentals.clouds["lambda"].reboot(instances["limit"])
        (signals / "go").touch()
        yield rentals


def ends(night, name):
    until(lambda: night.instances[name].state in ("stopped", "gone"), NIGHT_S, f"the guard of {name}")
    return night.instances[name].state


def test_agent_and_guard_start_again_on_a_reboot_and_max_time_still_holds(night):
    instance = night.instances["limit"]
    until(lambda: instance.boots == 2 and instance.box.processes("jupyter_gpuext.agent serve"))
    assert ends(night, "limit") == "gone"
    assert instance.history[2][0] == "booting" and instance.history[4][1] >= night.limit_at - 1


def test_the_running_cell_finishes_and_the_box_stops_with_its_disk(night):
    assert ends(night, "cell") == "stopped" and (night.signals / "cell-ran").exists()
    assert "stop the box, since the box is idle" in night.guard_log("cell")


def test_a_cell_that_waits_for_input_does_not_keep_the_box(night):
    assert ends(night, "asking") == "stopped"


def test_a_detached_run_that_is_over_does_not_wait_for_the_idle_time(night):
    assert ends(night, "run") == "stopped" and "since the run has ended" in night.guard_log("run")


def test_a_background_job_and_a_busy_gpu_keep_their_boxes_and_a_model_in_memory_does_not(night):
    """The others are the clock."""
    for name in ("cell", "asking", "limit"):
        ends(night, name)
    assert [night.instances[name].state for name in ("job", "gpu")] == ["running", "running"]
    (night.signals / "job-ends").touch()
    night.instances["gpu"].box.report(utilization=0, memory_used=60_000)
    assert [ends(night, name) for name in ("job", "gpu")] == ["gone", "gone"]


def test_an_endless_cell_is_saved_and_ended_after_the_away_time(night):
    assert ends(night, "endless") == "stopped" and "for its --away time" in night.guard_log("endless")


def test_a_box_that_cannot_stop_is_held_for_its_work(night):
    ends(night, "cell")
    assert (night.signals / "unsafe-ran").exists() and night.instances["unsafe"].state == "running"
    assert night.clouds["shadeform"].count("destroy") == 0


def test_a_variable_that_is_short_of_memory_holds_a_box_that_could_stop(night):
    for name in ("cell", "endless"):
        ends(night, name)
    assert night.instances["hungry"].state == "running" and "Asking to" not in night.guard_log("hungry")
    (night.signals / "short").unlink()


def test_in_the_morning_the_work_is_collected_and_the_boxes_are_destroyed(night):
    laptop = night.laptop
    for name in ("cell", "asking", "run", "endless"):
        ends(night, name)
    taken = night.instances["asking"]
    taken.stock = replace(taken.stock, gone=True)
    laptop.hub.resume()
    for name, cell in night.cells.items():
        assert night.kernels[name].finish(cell).status == "ok" and cell.stdout == "before\nafter\n"
        until(lambda: night.instances[name].state == "gone", what=f"{name} to be destroyed")  # noqa: B023
        assert (laptop.folder / name / "late.txt").read_text() == "late"
        assert (night.signals / f"{name}-ran").read_text() == "x"
        assert {"x", "y"} <= set(laptop.client.session(name).checkpoint.variables)
    until(lambda: night.instances["run"].state == "gone" and (laptop.folder / "run" / "train.out.txt").exists())
    assert (laptop.folder / "run" / "train.out.txt").read_text() == "trained\n"
    until(lambda: night.instances["endless"].state == "gone")
    assert "w" in laptop.client.session("endless").checkpoint.variables
    assert len(night.clouds["vast"].instances) == 6, "nothing was rented for that"
    assert "set --max-time" in night.kernels["limit"].fail("x").error


def test_a_stopped_box_whose_gpu_was_taken_keeps_its_disk_and_shows_its_cost(night):
    laptop, taken = night.laptop, night.instances["asking"]
    until(lambda: laptop.client.session("asking").state == "asleep")
    assert "the disk is billed at 0.17 USD a day, until its work is home" in laptop.cli("status", "asking").stdout
    assert "Still billed: the disk of" in laptop.cli("cost").stdout
    assert "--yes" in laptop.cli("down", "asking", status=1).stderr and taken.state == "stopped"
    taken.stock.gone = False
    assert night.kernels["asking"].value("z") == 3
    laptop.cli("down", "asking")
    assert taken.state == "gone"
