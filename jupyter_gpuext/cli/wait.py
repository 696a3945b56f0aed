"""`gpuext wait`: returns when the running or last cell or run has ended, and fails if that did."""

from __future__ import annotations

import contextlib
import time
from argparse import Namespace

from ..model import api, hints
from ..model.errors import GpuextError, Refused, TimedOut
from ..model.states import State
from ..model.text import counted, first_line, last_lines
from ..model.units import format_duration
from . import cell_output
from .grammar import parse_timeout
from .json_output import PartialFailure
from .verbs import Report, Verbs


def wait(verbs: Verbs, args: Namespace) -> Report:
    timeout_s = parse_timeout(args.timeout)
    deadline = None if timeout_s is None else time.monotonic() + timeout_s
    session = verbs.session(args, or_ended=True)
    verbs.front.progress("Waiting")
    runs, has_ended = cell_output.follow(verbs.client, session, None, only_last=True, deadline=deadline)
    info = verbs.client.session(session)
    if has_ended and runs and info.state in (State.READY, State.BUSY) and not info.run:
        with contextlib.suppress(GpuextError):  # so that what it wrote is home when this returns
            info = verbs.act(args, "sync", api.Action(), session).session or info
    failure = _failure(info, runs) if has_ended else _still_going(info, timeout_s)
    cells = [{"id": run.id, "count": run.count, "code": first_line(run.code), "state": run.state} for run in runs]
    text = f"Finished: {first_line(runs[0].code) if len(runs) == 1 else counted(len(runs), 'cell')}"
    data = {"ok": not failure, "cells": cells, "session": info}
    if failure:
        return Report(data, "", PartialFailure.of(failure.info))
    return Report(data, text if runs else cell_output.render(runs))


def _still_going(info: api.SessionInfo, timeout_s: float | None) -> TimedOut:
    hint = hints.again(f"Wait again, or stop it with `gpuext interrupt {info.name}`.")
    return TimedOut(f"{info.name} is still at work after {format_duration(timeout_s)}.", hint=hint)


def _failure(info: api.SessionInfo, runs: list[api.CellRun]) -> GpuextError | None:
    if info.run:
        return Refused(f"The detached run {info.run}.")
    failed = next((run for state in ("error", "not_run") for run in runs if run.state == state), None)
    if not failed:
        return None
    what = f"`{first_line(failed.code)}`"
    hint = hints.run(f"`gpuext output {info.name}` shows more.", "Show the output", "output", info.name)
    match [one for one in failed.outputs if one.get("output_type") == "error"]:
        case [*_, {"ename": "KeyboardInterrupt"}]:
            return GpuextError(f"{what} was interrupted.", code="interrupted", hint=hint)
        case [*_, {"ename": name, "evalue": value}]:
            cause = last_lines(str(value) if name == "GpuextError" else f"{name}: {value}")
            return GpuextError(f"{what} failed: {cause}.", code="cell_failed", hint=hint)
    ending = "failed" if failed.state == "error" else "never ran"
    return GpuextError(f"{what} {ending}.", code="cell_failed", hint=hint)
