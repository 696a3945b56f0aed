"""Put this checkout into an environment of its own, over the Python that has PyTorch, with no network."""

import importlib.metadata
import re
import shutil
import site
import subprocess
import sys
import venv
from pathlib import Path

if sys.version_info >= (3, 11):
    import tomllib
else:
    from pip._vendor import tomli as tomllib

ROOT = Path(__file__).parents[2]
PROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
FOR_TESTS = ["pytest", "pytest-timeout", "hypothesis"]
#: Too large to carry, so the machine must have them.
BESIDE_PYTORCH = ["accelerate", "lightning", "matplotlib", "numpy", "peft", "transformers"]


def pack(folder, python_version, machine):
    """On a machine with a network: the wheels that one with PyTorch may lack."""
    platforms = [f"manylinux_2_{minor}_{machine}" for minor in (34, 28, 27, 26, 24, 17, 12, 5)]
    command = [sys.executable, "-m", "pip", "download", "-q", "--only-binary=:all:", "-d", folder]
    command += [f"--python-version={python_version}", f"--platform=manylinux2014_{machine}"]
    subprocess.run(
        [*command, *(f"--platform={one}" for one in platforms), *PROJECT["dependencies"], *FOR_TESTS], check=True
    )


def make_environment(place, wheels, timeout_s):
    """Returns its Python. Raises `LookupError` with what it still lacks."""
    venv.EnvBuilder(symlinks=True).create(place)
    python, (packages,) = place / "bin" / "python", place.glob("lib/*/site-packages")
    below = site.getsitepackages() + [site.getusersitepackages()] * bool(site.ENABLE_USER_SITE)
    lines = [str(ROOT), *(f"import site; site.addsitedir({folder!a})" for folder in below)]
    (packages / "gpu-check.pth").write_text("\n".join(lines) + "\n")
    _describe_project(packages)
    for name in PROJECT["scripts"]:
        (place / "bin" / name).write_text(f'#!/bin/sh\nexec "{python}" -m jupyter_gpuext "$@"\n')
        (place / "bin" / name).chmod(0o755)
    shutil.copytree(ROOT / "etc", place / "etc")  # without it, a kernel does not know `%gpu`
    needs = [line for line in (*PROJECT["dependencies"], *FOR_TESTS) if "python_version" not in line]
    if wheels:
        command = [python, "-m", "pip", "install", "-q", "--isolated", "--no-index", "--no-compile", "-f", wheels]
        done = subprocess.run([*command, *needs], capture_output=True, text=True, timeout=timeout_s)
        if done.returncode:
            raise LookupError(done.stderr.strip()[-500:])
    names = [re.match(r"[\w.-]+", line)[0] for line in (*needs, *BESIDE_PYTORCH)]
    path = [str(packages), *sys.path]
    if lacking := [name for name in names if not any(importlib.metadata.distributions(name=name, path=path))]:
        raise LookupError(", ".join(lacking))
    return python


def _describe_project(packages):
    """Providers are found through the entry points."""
    version = re.search(r'__version__ = "(.+)"', (ROOT / "jupyter_gpuext" / "__init__.py").read_text())[1]
    (info := packages / f"jupyter_gpuext-{version}.dist-info").mkdir()
    (info / "METADATA").write_text(f"Metadata-Version: 2.1\nName: {PROJECT['name']}\nVersion: {version}\n")
    groups = (
        f"[{group}]\n" + "".join(f"{name} = {target}\n" for name, target in points.items())
        for group, points in PROJECT["entry-points"].items()
    )
    (info / "entry_points.txt").write_text("\n".join(groups))
