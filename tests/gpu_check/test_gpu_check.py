"""`scripts/gpu-check` keeps to its time, and calls nothing a success that was not one."""

import os
import subprocess
import sys

import psutil

from tests.support.kernel import ROOT
from tests.support.laptop import Laptop
from tests.support.waiting import until

from . import install
from .steps import Results, Step, run

TESTS = """
import os, subprocess, time, pytest
def test_good(): pass
def test_bad(): assert 1 == 2
def test_skips(): pytest.skip("no GPU")
def test_hangs(tmp_path):
    hub = subprocess.Popen(["sleep", "999"], cwd=tmp_path, env={}, start_new_session=True)
    open("pid", "w").write(str(hub.pid))
    time.sleep(999)
def test_never_begins(): pass
"""


def test_with_no_gpu_it_says_so_and_fails(tmp_path):
    environ = {**os.environ, "PYTHON": sys.executable, "CUDA_VISIBLE_DEVICES": ""}
    done = subprocess.run([ROOT / "scripts/gpu-check"], cwd=tmp_path, env=environ, capture_output=True, text=True)
    assert done.returncode == 3 and "There is no CUDA GPU" in done.stdout and "PASSED" not in done.stdout
    assert (tmp_path / "gpu-check-results/results.txt").read_text() == done.stdout


def test_results_are_written_as_they_come_and_the_limit_ends_all(tmp_path):
    class TimeEndsOnceItHangs(Results):
        seconds = property(lambda self: 100 * ((tmp_path / "pid").exists() and self.counts.total() >= 3))

    (tmp_path / "test_some.py").write_text(TESTS)
    results = TimeEndsOnceItHangs(tmp_path / "out")
    step = Step("some", [sys.executable, "-m", "pytest", "-p", "tests.gpu_check.plugin", "-o", f"pythonpath={ROOT}"])
    run(step, results, 50, tmp_path / "step", tmp_path)
    run(step._replace(name="later"), results, 50, tmp_path / "later", tmp_path)
    lines = (tmp_path / "out/results.txt").read_text().splitlines()
    assert [" ".join(line.replace("test_some.py::", "").partition("  (")[0].split()[2:]) for line in lines] == [
        *("passed test_good", "FAILED test_bad", "SKIPPED test_skips", "NOT RUN test_hangs"),
        *("NOT RUN test_never_begins", "CUT SHORT some", "NOT RUN later"),
    ]
    assert not results.are_good and "assert 1 == 2" in (tmp_path / "out/log.txt").read_text()
    pid = int((tmp_path / "pid").read_text())
    until(lambda: not psutil.pid_exists(pid) or psutil.Process(pid).status() == psutil.STATUS_ZOMBIE)


def test_a_kernel_of_its_environment_knows_the_magic(tmp_path, monkeypatch):
    monkeypatch.setattr(install, "BESIDE_PYTORCH", [])
    python, laptop = install.make_environment(tmp_path / "env", None, 60), Laptop(tmp_path)
    try:
        assert "attach" in laptop.kernel(python=python).run("%gpu --help").stdout
    finally:
        laptop.close()
