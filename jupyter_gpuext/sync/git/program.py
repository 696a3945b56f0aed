"""Run git for ourselves, on either side."""

from __future__ import annotations

import os
import shutil
import subprocess
from collections.abc import Iterable, Mapping
from pathlib import Path

from ...model.errors import GpuextError
from ...model.text import last_lines

TIMEOUT_S = 600
#: Others could point git at another repository.
_KEPT = ("GIT_CONFIG_GLOBAL", "GIT_CONFIG_SYSTEM", "GIT_CONFIG_NOSYSTEM", "GIT_EXEC_PATH")
#: No write that was not asked for, and no fetch by a partial clone.
_ENVIRON = {"GIT_OPTIONAL_LOCKS": "0", "GIT_NO_LAZY_FETCH": "1", "GIT_ALLOW_PROTOCOL": "", "LC_ALL": "C"}


class GitFailed(GpuextError):
    """Git is missing, or a command of it failed."""


class Git:
    """Runs git commands in one repository, with no side effects that were not asked for."""

    def __init__(self, place: Path, environ: Mapping[str, str] | None = None, program: str | None = None) -> None:
        program = program or shutil.which("git")
        if not program:
            raise GitFailed("git is not installed")
        self._start = [os.path.abspath(program), "-C", str(place), "--no-replace-objects", "-c", "core.fsmonitor="]
        inherited = {name: text for name, text in os.environ.items() if not name.startswith("GIT_") or name in _KEPT}
        self._environ = {**inherited, **_ENVIRON, **(environ or {})}

    def override(self, setting: str) -> None:
        self._start += ["-c", setting]

    def run(self, *words: str, feed: bytes = b"", may_fail: bool = False) -> bytes:
        try:
            done = subprocess.run(
                [*self._start, *words], env=self._environ, input=feed, capture_output=True, timeout=TIMEOUT_S
            )
        except (OSError, subprocess.TimeoutExpired) as error:
            raise GitFailed(f"git {words[0]} did not run: {error}") from None
        if done.returncode and not may_fail:
            lines = done.stderr.decode(errors="replace").splitlines()
            cause = next((line for line in lines if line.startswith(("fatal:", "error:"))), "\n".join(lines))
            raise GitFailed(f"git {words[0]} failed: {last_lines(cause)}")
        return b"" if done.returncode else done.stdout

    def line(self, *words: str) -> str:
        """Empty if git has no answer."""
        return text_of(self.run(*words, may_fail=True)).removesuffix("\n")

    def fields(self, *words: str, feed: bytes = b"") -> list[str]:
        """The output of a command with `-z`."""
        return text_of(self.run(*words, feed=feed)).split("\0")[:-1]


def text_of(data: bytes) -> str:
    return data.decode(errors="surrogateescape")


def bytes_of(text: str) -> bytes:
    return text.encode(errors="surrogateescape")


def joined(items: Iterable[str], end: str = "\n") -> bytes:
    return bytes_of("".join(item + end for item in items))


def c_quoted(text: str) -> str:
    """As git reads a path or a setting's value."""
    return '"' + text.replace("\\", "\\\\").replace('"', '\\"').replace("\n", "\\n") + '"'
