"""A notebook on a real Slurm."""

import contextlib
import re
import sys

import pytest

from jupyter_gpuext.system import box_processes, end_processes
from tests.hub.commands.test_drill import IMPORTS, LOOP
from tests.support.kernel import OLD_PYTHON
from tests.support.proxy import Proxy
from tests.support.sshd import Sshd
from tests.support.stops import Stops
from tests.support.waiting import gate, mark, until

pytestmark = pytest.mark.slow
JOB = "__import__('os').environ['SLURM_JOB_ID']"


def job_of(queue):
    ((id, state),) = queue.ours().values()
    assert state == "RUNNING"
    return id


def test_a_notebook_attaches_sleeps_wakes_and_survives_scancel(laptop, queue, on_slurm):
    (laptop.folder / "data.txt").write_text("from the laptop")
    logins = queue.sshd.logins()
    kernel = laptop.kernel()
    kernel.run("x = 1")
    flags = "--gpus a100:2 --slurm-time 1h --min-cpus 2 --slurm-modules cuda/12.4 --slurm-flags=--comment=mine"
    assert "the job then ends itself" in kernel.run(f"%gpu attach {on_slurm} {flags}").stdout
    first, box = job_of(queue), laptop.session().box_id
    asked = queue.run(f"scontrol show job {first}")
    assert all(text in asked for text in ("gpu:a100:2", "TimeLimit=01:00:00", "CPUs/Task=2", "Comment=mine"))
    kernel.run("import os; x += 1; open('made.txt', 'w').write(open('data.txt').read())")
    seen = kernel.value("[os.environ.get(name) for name in ('LOADED', 'CUDA_VISIBLE_DEVICES', 'SLURM_STEP_ID')]")
    assert (kernel.value(JOB), seen) == (first, ["cuda/12.4", "0,1", None])  # in the batch job, and in no step
    assert (laptop.folder / "made.txt").read_text() == "from the laptop"
    inode = (laptop.box_folder() / "data.txt").stat().st_ino

    kernel.run("%gpu sleep")
    assert (queue.ours(), laptop.session().state) == ({}, "asleep")
    assert kernel.value("x") == 2 and kernel.value(JOB) == job_of(queue) != first
    assert (laptop.box_folder() / "data.txt").stat().st_ino == inode

    kernel.run("x += 1")
    queue.run(f"scancel {job_of(queue)}")
    laptop.reaches("asleep")
    assert "It was preempted, with notice" in laptop.cli("logs").stdout
    assert kernel.value("x") == 3 and laptop.session().box_id == box
    assert queue.sshd.logins() == logins + 1  # so a second factor is asked for once

    kernel.run("%gpu down")
    assert (queue.ours(), queue.sshd.folders()) == ({}, [])


def test_the_queue_is_shown_and_an_interrupt_leaves_it(laptop, queue, on_slurm):
    queue.occupy("running", gpus=2)
    queue.occupy("ahead", gpus=2)
    kernel = laptop.kernel()
    cell = kernel.start(f"%gpu attach {on_slurm}")
    kernel.wait(lambda: "number 2 in gpu, reason Priority" in str(cell.messages))
    kernel.interrupt()
    kernel.finish(cell)
    until(lambda: not queue.ours() and not queue.sshd.folders())
    assert "did not start within 1s" in laptop.refused("attach", *on_slurm.split(), "--wait", "1s")

    cell = kernel.start(f"%gpu attach {on_slurm}")
    kernel.wait(lambda: "reason" in str(cell.messages))
    for name in ("ahead", "running"):
        queue.run(f"scancel -n {name}")
    assert kernel.finish(cell).status == "ok" and kernel.value(JOB) == job_of(queue)


@pytest.mark.parametrize("jumps", [False, True])
def test_a_dropped_login_does_not_end_the_job(laptop, queue, tmp_path, jumps):
    if jumps:
        queue.allow_jumps()
    with contextlib.closing(Proxy(queue.sshd.port)) as proxy:
        config = queue.sshd.config_file(port=proxy.port)
        kernel = laptop.attached(f"slurm://box/short --ssh-config {config} --env {sys.executable} --ssh-client system")
        job = job_of(queue)
        assert bool(re.search(rf"{job}\.\d", queue.run("squeue -hs"))) != jumps  # a step of srun's
        cell = kernel.start(
            mark(tmp_path / "began") + gate(tmp_path / "go") + mark(tmp_path / "ended") + "print('done')"
        )
        until((tmp_path / "began").exists)
        proxy.cut(refuse=True)
        laptop.reaches("reconnecting")
        (tmp_path / "go").touch()
        until((tmp_path / "ended").exists)
        proxy.restore()
        assert kernel.finish(cell).stdout == "done\n" and job_of(queue) == job
        laptop.kill_hub()
        assert kernel.value(JOB) == job
        kernel.run("%gpu down")


@pytest.mark.parametrize("how", ["requeue {}", "update JobId={} TimeLimit=2"])
def test_a_loop_goes_on_after_a_requeue_and_the_time_limit(laptop, queue, on_slurm, how):
    stops, kernel = Stops(laptop), laptop.attached(on_slurm)
    stops.reset(wait=[5])
    kernel.run(IMPORTS)
    job, notice = job_of(queue), laptop.box_folder().parents[1] / "state" / "notice"
    cell = kernel.start(LOOP)
    stops.reach(5, kernel)
    queue.run(f"scontrol {how.format(job)}")
    until(notice.exists)
    stops.go_on(5)
    assert kernel.finish(cell).stdout == "True 1\n", cell.reply
    assert stops.count == 10  # no step ran twice
    assert job_of(queue) != job


def test_an_idle_job_is_cancelled_and_with_the_laptop_away_ends_itself(laptop, queue, on_slurm, tmp_path):
    kernel = laptop.attached(on_slurm)
    kernel.run("x = 1\n%gpu set --idle 2s")
    laptop.reaches("asleep")
    assert queue.ours() == {}

    kernel.run("%gpu set --idle 1h")
    cell = kernel.start(mark(tmp_path / "began") + gate(tmp_path / "go") + "x = 2; print('at night')")
    until((tmp_path / "began").exists)
    laptop.cli("set", "--idle", "5s")
    (hub := laptop.hub).suspend()
    try:
        (tmp_path / "go").touch()
        until(lambda: not queue.ours())
    finally:
        hub.resume()
    assert kernel.finish(cell).stdout == "at night\n" and kernel.value("x") == 2


@pytest.mark.index
def test_the_environment_is_built_before_the_job_is_queued(laptop, queue):
    queue.occupy("running", gpus=2)
    kernel = laptop.kernel(python=OLD_PYTHON)
    cell = kernel.start(f"%gpu attach slurm://box --ssh-config {queue.sshd.config_file()}")
    kernel.wait(lambda: queue.ours() or cell.reply, 200)
    assert not cell.reply, cell.error
    assert list(queue.sshd.folders()[0].glob("env/lib/*/site-packages/tqdm"))
    queue.run("scancel -n running")
    assert kernel.finish(cell).status == "ok"
    assert "Installing" not in kernel.run("import tqdm, numpy").stderr


@pytest.mark.parametrize(
    ("target", "flags", "said"),
    [
        ("box/gpus", "", "invalid partition specified: gpus.*Did you mean gpu\\? .*short \\(gpu:a100:2\\)"),
        ("box", "--gpus h100", "Requested node configuration is not available.*gpu:a100:2"),
        ("box/short", "--slurm-time 1h", "time limit|PartitionTimeLimit"),
        ("box", "--slurm-modules cuda/99", "The module cuda/99 is unknown. Correct --slurm-modules"),
        ("box", "--slurm-flags=--nonsense --ssh-client system", "unrecognized option '--nonsense'"),
    ],
)
def test_a_refusal_has_slurms_reason_and_leaves_nothing(laptop, queue, target, flags, said):
    words = [f"slurm://{target}", "--ssh-config", queue.sshd.config_file(), "--env", sys.executable, *flags.split()]
    assert re.search(said, refusal := laptop.refused("attach", *words, status=None)), refusal
    assert (queue.ours(), queue.sshd.folders()) == ({}, [])


def test_a_host_without_slurm_is_told_apart(laptop, tmp_path):
    with contextlib.closing(Sshd(tmp_path / "host")) as sshd:
        assert "has no sbatch" in laptop.refused("attach", "slurm://box", "--ssh-config", sshd.config_file())


def test_a_folder_that_is_away_for_a_while_is_not_given_up(laptop, queue, on_slurm):
    kernel = laptop.attached(on_slurm)
    kernel.run("x = 1; open('.env', 'w').write('only here')\n%gpu checkpoint")
    (folder,), box = queue.sshd.folders(), laptop.session().box_id
    away = folder.rename(folder.with_name("unmounted"))
    queue.run(f"scancel --full --signal=KILL {job_of(queue)}")
    end_processes(box_processes(box), grace_s=0.1)
    laptop.reaches("asleep")
    until(lambda: not queue.ours())
    away.rename(folder)
    assert kernel.value("x, open('.env').read()") == (1, "only here") and laptop.session().box_id == box
