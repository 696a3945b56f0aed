"""Run POSIX sh on a box, whatever its login shell is and whatever that prints first."""

from __future__ import annotations

import re
import shlex

from ..model.errors import GpuextError
from ..model.text import last_lines
from .transport import Finished, Transport, run


def quote_path(path: str) -> str:
    """Quoted for sh, but for a leading `~`."""
    if path == "~" or path.startswith("~/"):
        return '"$HOME"' + (shlex.quote(path[1:]) if path[1:] else "")
    return shlex.quote(path)


def sh(script: str) -> str:
    """A command line. Keep `script` to one line with no `!`, which csh would not pass on."""
    return "sh -c " + shlex.quote(script)


def facts(output: str, name: str) -> list[str]:
    """The values that a script printed as `gpuext:NAME=VALUE`."""
    return re.findall(rf"gpuext:{name}=(.+)", output)


class Shell:
    """Runs scripts in one folder of a box."""

    def __init__(self, transport: Transport, folder: str) -> None:
        self._transport = transport
        self._folder = folder

    async def attempt(self, script: str, stdin: bytes = b"") -> Finished:
        return await run(self._transport, sh(f"cd {quote_path(self._folder)} && {{ {script}; }}"), stdin)

    async def must(
        self, script: str, stdin: bytes = b"", *, to: str, otherwise: str, kind: type[GpuextError] = GpuextError
    ) -> str:
        finished = await self.attempt(script, stdin)
        if finished.status:
            reason = last_lines(finished.errors or finished.output) or f"exit status {finished.status}"
            raise kind(f"Could not {to} on the box: {reason}. {otherwise}")
        return finished.output
