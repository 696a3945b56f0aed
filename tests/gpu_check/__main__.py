"""Run every GPU test and the GPU benchmark within a time limit, most telling first, with no network.

Exit status: 0 if all ran on a GPU and passed, 1 if any failed or did not run, 3 if there is no GPU.
"""

import argparse
import os
import signal
import subprocess
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from . import install
from .steps import Results, Step, end_all_of, run

NO_GPU = 3
#: Kept back for ending what still runs, and removing its files.
CLEAN_UP_S = 15
#: The tests may take this share of the time. The benchmark gets the rest, with the machine to itself.
TESTS_SHARE = 0.55
FULL_GPU = "tests/ml/test_gpu_tensors.py::test_a_full_gpu_is_still_saved_and_what_does_not_fit_loads_on_the_cpu"
TRAINING = ["test_lora", "test_a_loop_with_workers", "test_lightning", "test_the_example"]
_FIND_GPU = (
    "import torch; assert torch.cuda.is_available(), 'PyTorch ' + torch.__version__ + ' finds none'; "
    "assert torch.ones(2, device='cuda').sum() == 2; print(torch.cuda.get_device_name(), 'with', torch.__version__)"
)


def test_steps(python, scratch):
    def pytest(name, *chosen):
        own = ["-p", "tests.gpu_check.plugin", "-p", "no:cacheprovider", "--basetemp", scratch / f"{len(steps)}/t"]
        steps.append(Step(name, [python, "-m", "pytest", "-q", *own, *chosen]))

    steps = []
    pytest("a full GPU, alone", FULL_GPU)
    pytest("the tests marked gpu", "tests/ml", "-m", "gpu")
    for name in TRAINING:
        pytest(f"training: {name}", "tests/ml/test_training.py", "-k", name)
    return steps


def check(options, results, scratch):
    end_s = options.seconds - min(CLEAN_UP_S, options.seconds / 10)
    try:
        found = subprocess.run([sys.executable, "-c", _FIND_GPU], capture_output=True, text=True, timeout=end_s / 4)
    except subprocess.TimeoutExpired:
        results.say("FAILED: PyTorch did not say in time whether there is a GPU. Nothing was checked.")
        return 1
    if has_gpu := not found.returncode:
        results.say(f"GPU: {found.stdout.strip()}")
    else:
        reason = (found.stderr.strip().splitlines() or ["no answer"])[-1].partition(": ")[2]
        results.say(f"There is no CUDA GPU that {sys.executable} can use ({reason}). Nothing is checked on one.")
        if not options.rehearse:
            return NO_GPU
    try:
        python = install.make_environment(scratch / "env", options.wheels, end_s / 4)
    except (LookupError, subprocess.TimeoutExpired) as error:
        results.say(f"FAILED: packages are missing: {error}. Bring them with --pack and --wheels, or set PYTHON.")
        return 1
    steps, pool = test_steps(python, scratch), ThreadPoolExecutor(max(1, len(os.sched_getaffinity(0)) // 2))
    until_s = TESTS_SHARE * end_s
    try:
        list(pool.map(lambda n: run(steps[n], results, until_s, scratch / str(n), install.ROOT), range(len(steps))))
    finally:
        pool.shutdown(wait=False, cancel_futures=True)
        end_all_of(scratch)
        pool.shutdown()
    benchmark = Step("the benchmark", [python, "-m", "tests.gpu_check.benchmark", "cuda" if has_gpu else "cpu"])
    run(benchmark, results, end_s, scratch / "benchmark", install.ROOT)
    counts = ", ".join(f"{count} {outcome.lower()}" for outcome, count in results.counts.items())
    if not has_gpu:
        results.say(f"NO GPU: this was only a rehearsal on the CPU ({counts}).")
        return NO_GPU
    results.say(f"{'PASSED' if results.are_good else 'FAILED'}: {counts}.")
    return 0 if results.are_good else 1


def main():
    parser = argparse.ArgumentParser("scripts/gpu-check", description=__doc__)
    add = parser.add_argument
    add("--out", type=Path, default=Path("gpu-check-results"), help="the folder for results.txt and log.txt")
    add("--wheels", type=Path, help="a folder that --pack has filled, for a machine that lacks our dependencies")
    add("--seconds", type=float, default=525, help="the limit for the whole run (default: %(default)s)")
    add("--rehearse", action="store_true", help="without a GPU, run what can be run on the CPU")
    add("--pack", type=Path, metavar="FOLDER", help="only fetch the wheels for --wheels, which needs a network")
    add("--python-version", default="3.12", help="for --pack: the other machine's (default: %(default)s)")
    add("--machine", default="x86_64", help="for --pack: its processor (default: %(default)s)")
    options = parser.parse_args()
    if not 0 < options.seconds < 86400 or (options.wheels and not options.wheels.is_dir()):
        parser.error("--seconds must be above 0, and --wheels a folder")
    try:
        if options.pack:
            return install.pack(options.pack, options.python_version, options.machine)
        results = Results(options.out)
    except (OSError, subprocess.CalledProcessError) as error:
        parser.exit(1, f"{error}\n")
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    with tempfile.TemporaryDirectory(prefix="gpu", ignore_cleanup_errors=True) as scratch:
        try:
            return check(options, results, Path(scratch).resolve())
        except KeyboardInterrupt:
            results.say("FAILED: it was interrupted.")
            return 1
        finally:
            end_all_of(Path(scratch).resolve())


if __name__ == "__main__":
    sys.exit(main())
