"""On a box: conda packages, in a prefix of their own under our environment."""

from __future__ import annotations

import io
import os
import platform
import shutil
import subprocess
import sys
import tarfile
import urllib.request
from collections.abc import Sequence
from importlib import metadata

from ...model.errors import GpuextError
from ...model.text import last_lines
from . import site_packages
from .box_root import CONDA, CONDA_SITE, INSTALLING, ROOT, locked, recall, remember

MICROMAMBA = "https://conda.anaconda.org/conda-forge/{}/micromamba-2.9.0-0.tar.bz2"
_PLATFORMS = {
    "Linux x86_64": "linux-64",
    "Linux aarch64": "linux-aarch64",
    "Darwin arm64": "osx-arm64",
    "Darwin x86_64": "osx-64",
}


def install(arguments: Sequence[str], *, for_user: bool) -> str:
    """Returns micromamba's output. Its Python is held to ours, so that what it installs can be imported."""
    python = f"python={sys.version_info[0]}.{sys.version_info[1]}"
    command = [_micromamba(), "install", "--yes", "--no-rc", "-p", str(CONDA), *arguments]
    command += ["-c", "conda-forge"] * ("--override-channels" not in arguments)
    environ = {**os.environ, "MAMBA_ROOT_PREFIX": str(ROOT.parent / "tools" / "mamba"), INSTALLING: "1"}

    def run(*more: str) -> str:
        done = subprocess.run([*command, *more], capture_output=True, text=True, env=environ, stdin=subprocess.DEVNULL)
        if done.returncode:
            raise GpuextError(f"micromamba failed: {last_lines(done.stdout + done.stderr, 6)}.")
        return done.stdout

    with locked():
        (CONDA / "conda-meta" / "pinned").write_text(f"{python}\n")
        output = run()
        before = site_packages.installed()
        for dist in metadata.distributions(path=[str(CONDA_SITE)]):
            site_packages.stand_in_for(dist)
        now = site_packages.installed()
        remember("ours", recall("ours", {}) | {name: now[name] for name in now.keys() - before.keys()})
        if for_user and list(arguments) not in recall("conda", []):
            remember("conda", [*recall("conda", []), list(arguments)])
    return output


def _micromamba() -> str:
    ours = ROOT.parent / "tools" / "bin" / "micromamba"
    if found := shutil.which("micromamba") or shutil.which(ours):
        return str(found)
    try:
        with urllib.request.urlopen(
            MICROMAMBA.format(_PLATFORMS[f"{platform.system()} {platform.machine()}"]), timeout=60
        ) as reply:
            program = tarfile.open(fileobj=io.BytesIO(reply.read())).extractfile("bin/micromamba")  # noqa: SIM115
        assert program
        ours.parent.mkdir(parents=True, exist_ok=True)
        staged = ours.with_suffix(f".{os.getpid()}")
        staged.write_bytes(program.read())
        staged.chmod(0o700)
        return str(staged.replace(ours))
    except (OSError, KeyError, tarfile.TarError) as error:
        raise GpuextError(f"Could not get micromamba: {error}. Install it on the box, or use %pip.") from None
