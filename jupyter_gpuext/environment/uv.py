"""Get uv onto a box that may have nothing but sh."""

from __future__ import annotations

import asyncio
import platform
import shlex
import subprocess
import sys
import tempfile
from importlib import metadata
from pathlib import Path

from uv import find_uv_bin

from ..link.shell import Shell, facts
from ..link.tasks import Progress
from ..model.errors import GpuextError
from ..model.text import last_lines, quoted

#: Beside the boxes' folders, so that all of them on one host share it.
_OURS = "../tools/bin/uv"
_FIND = (
    f'for uv in "$PWD/{_OURS}" "$(command -v uv)" "$HOME/.local/bin/uv"; do '
    'if "$uv" --version >/dev/null 2>&1; then echo "gpuext:uv=$uv"; break; fi; done'
)
_INSTALL_IT = "Install uv on the host yourself, or name a Python there that has the packages with --env PYTHON."
#: By `uname -sm`. The musl builds are static, so they run on any Linux.
_PLATFORMS = {
    "Linux x86_64": "x86_64-unknown-linux-musl",
    "Linux aarch64": "aarch64-unknown-linux-musl",
    "Darwin arm64": "aarch64-apple-darwin",
    "Darwin x86_64": "x86_64-apple-darwin",
}


async def ensure_uv(shell: Shell, system: str, progress: Progress, *, is_here: bool = False) -> str:
    """Returns its path. The box's own network is tried before the laptop's uplink."""

    async def find(first: str = "true") -> list[str]:
        return facts((await shell.attempt(f"{first}; {_FIND}")).output, "uv")

    async def upload(program: bytes) -> list[str]:
        script = f"mkdir -p ../tools/bin && cat > uv.part && chmod 700 uv.part && mv uv.part {_OURS}"
        await shell.must(script, program, to="store uv", otherwise="Free some space there, or use --remote-dir.")
        return await find()

    if is_here:
        return str(find_uv_bin())
    if found := await find():
        return found[0]
    progress("Installing uv on the box")
    wanted = shlex.quote(_requirement())
    found = await find(f"python3 -m pip install -q --retries 1 --only-binary :all: --target ../tools {wanted}")
    if not found and system == f"{platform.system()} {platform.machine()}":
        found = await upload(await asyncio.to_thread(Path(find_uv_bin()).read_bytes))
    if not found:
        found = await upload(await asyncio.to_thread(download_uv, system))
    if not found:
        raise GpuextError(f"uv does not run on the box. {_INSTALL_IT}")
    return found[0]


def download_uv(system: str) -> bytes:
    """The build for another platform, from the laptop's package index."""
    if system not in _PLATFORMS:
        raise GpuextError(f"There is no uv for the box's system, {quoted(system)}. {_INSTALL_IT}")
    with tempfile.TemporaryDirectory() as target:
        arguments = ["--target", target, "--python-platform", _PLATFORMS[system], "--python", sys.executable]
        command = [find_uv_bin(), "pip", "install", "--only-binary", ":all:", *arguments, _requirement()]
        fetched = subprocess.run(command, capture_output=True, text=True)
        if fetched.returncode:
            raise GpuextError(f"Could not download uv for the box: {last_lines(fetched.stderr)}. {_INSTALL_IT}")
        return next(path for path in Path(target).rglob("uv") if path.is_file()).read_bytes()


def _requirement() -> str:
    return f"uv=={metadata.version('uv')}"
