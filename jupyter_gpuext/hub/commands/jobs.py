"""The names of what runs in a session."""

from __future__ import annotations

import re

from ...model.api import Job
from ...model.text import first_line, printable
from ...protocol.jupyter import is_exec
from ..session.session import Session

#: The cell with which `run` starts a script.
_STARTS_SCRIPT = re.compile(r"from jupyter_gpuext\.agent import script\n.{0,200}?\[(['\"])(.{1,255}?)\1", re.DOTALL)


def running_jobs(session: Session) -> list[Job]:
    usage = session.lease and session.lease.meter.usage
    beside = [job for job in usage.jobs if job.kind in ("shell", "terminal")] if usage else []
    if not (cell := session.cell):
        return beside
    code = session.output.log.code_of(cell)
    script = script_in(code)
    return [Job("script", script) if script else Job("exec" if is_exec(cell) else "cell", first_line(code)), *beside]


def script_in(code: str) -> str | None:
    found = _STARTS_SCRIPT.match(code)
    return printable(found[2]) if found else None
