"""On a box: which build of PyTorch its GPU needs, and whether a framework really computes on it."""

from __future__ import annotations

import contextlib
import functools
import importlib.util
import os
import platform
import re
import subprocess
import sys

from ...model import cuda_builds
from ...model.cuda_builds import Build
from ...model.text import last_lines
from . import box_root

CHECK_S = 300
_FOR_CPUS = 77
_NO_IMPORT = 78
#: Each ends with `_FOR_CPUS` if that build is not made for a GPU. The product takes a kernel of its own, and cuBLAS.
_CHECKS = {
    "torch": f"""
import sys, torch
if not (torch.version.cuda or torch.version.hip): sys.exit({_FOR_CPUS})
for index in range(max(1, torch.cuda.device_count())):
    ones = torch.ones(64, 64, device=f"cuda:{{index}}")
    assert (ones @ ones).sum().item() == 64**3, "a product of matrices came out wrong"
""",
    "jax": f"""
import importlib.util, sys, jax
if not importlib.util.find_spec("jax_plugins"): sys.exit({_FOR_CPUS})
ones = jax.device_put(jax.numpy.ones((64, 64)), jax.devices("gpu")[0])
assert (ones @ ones).sum() == 64**3, "a product of matrices came out wrong"
""",
    "tensorflow": f"""
import sys, tensorflow as tf
if not tf.test.is_built_with_gpu_support(): sys.exit({_FOR_CPUS})
assert tf.config.list_physical_devices("GPU"), "it finds no GPU"
with tf.device("/GPU:0"):
    assert tf.reduce_sum(tf.ones((64, 64)) @ tf.ones((64, 64))) == 64**3, "a product of matrices came out wrong"
""",
}
#: A package that cannot even be imported would fail on every other box too.
_IMPORT = f"""
import sys, traceback
try: __import__(sys.argv[1])
except Exception: traceback.print_exc(); sys.exit({_NO_IMPORT})
"""
_MODEST = {"XLA_PYTHON_CLIENT_PREALLOCATE": "false", "TF_FORCE_GPU_ALLOW_GROWTH": "true"}


@functools.cache
def torch_builds(version: str) -> list[Build] | None:
    """Those that run here, best first. None where we cannot tell, as on AMD's GPUs."""
    driver = re.search(r"CUDA[ A-Z]* Version *: *([0-9]+\.[0-9]+)", _nvidia_smi())
    if not driver:
        return None
    listed = re.findall(r"^[0-9]+\.[0-9]+$", _nvidia_smi("--query-gpu=compute_cap", "--format=csv,noheader"), re.M)
    capabilities: list[float | None] = [*map(float, listed)] or [None]
    is_arm = platform.machine() == "aarch64"
    first, *others = (cuda_builds.fitting(version, one, float(driver[1]), is_arm=is_arm) for one in capabilities)
    return first and [build for build in first if all(build in (other or ()) for other in others)]


def try_out() -> tuple[str, str] | None:
    """With the first framework that is installed. Returns `unfit` or `warning`, and why, unless all is well."""
    name = next((name for name in _CHECKS if importlib.util.find_spec(name)), None)
    if not name or os.environ.get("CUDA_VISIBLE_DEVICES") in ("", "-1"):
        return None
    command = [sys.executable, "-c", _IMPORT + _CHECKS[name], name]
    environ = {**os.environ, **_MODEST, box_root.INSTALLING: "1"}
    try:
        done = subprocess.run(command, capture_output=True, env=environ, timeout=CHECK_S, stdin=subprocess.DEVNULL)
    except subprocess.TimeoutExpired:
        return "unfit", f"An operation on its GPU with {name} did not end within {CHECK_S} seconds."
    if done.returncode == _FOR_CPUS:
        return "warning", f"The box's {name} is a build for CPUs, so it will not use the GPU."
    errors = done.stderr.decode(errors="replace")
    reason = last_lines([errors, *re.findall(r"^[\w.]*Error: .*", errors, re.M)][-1], 1)[:300]
    if done.returncode == _NO_IMPORT:
        return "warning", f"{name} cannot be imported on the box ({reason})."
    failure = f"An operation on its GPU with {name} failed ({reason or f'exit status {done.returncode}'})."
    return ("unfit", failure) if done.returncode else None


def _nvidia_smi(*arguments: str) -> str:
    with contextlib.suppress(OSError, ValueError, subprocess.SubprocessError):
        return subprocess.run(["nvidia-smi", *arguments], capture_output=True, text=True, timeout=60).stdout
    return ""
