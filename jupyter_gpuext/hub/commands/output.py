"""`output` and `interrupt`, for whoever is not the session's notebook, or has missed what it showed."""

from __future__ import annotations

import secrets
from collections.abc import Mapping
from dataclasses import replace

from ...model import api
from ...model.errors import UsageError
from ...protocol.from_client import Interrupt
from ..session.lifecycle import Lifecycle
from .shared import outcome_of


async def output(lifecycle: Lifecycle, query: Mapping[str, str]) -> api.SessionOutput:
    since = query.get("since", "0")
    if not (since.isascii() and since.isdigit() and len(since) < 19):
        raise UsageError("`since` is not a version. Give that of an earlier answer, or 0.")
    session = lifecycle.session
    only_last = query.get("last") in ("1", "true")
    found = session.output.log.read(
        has_kernel=session.output.client is not None,
        since=int(since),
        only_last=only_last,
        only_unsettled=query.get("unsettled") in ("1", "true"),
    )
    is_run_going = bool(session.record.run_output and (session.lease or session.detached_run.waits_for_box))
    return replace(found, is_busy=bool(session.cell) or any(session.requests.cells) or is_run_going)


async def seen(lifecycle: Lifecycle, request: api.SeenRequest) -> api.SeenRequest:
    lifecycle.session.output.log.note_seen(request.shown, request.settled)
    return request


async def interrupt(lifecycle: Lifecycle, request: api.Action) -> api.Outcome:
    session = lifecycle.session
    if session.lease and not session.lease.box.about:  # a new hub does not know yet whether a cell runs
        await session.lease.box.link.ready()
    cell = session.cell or next((cell.id for cell in session.requests.cells), None)
    if not cell:
        return outcome_of(lifecycle, f"No cell of {session.record.name} is running.")
    session.requests.interrupt(Interrupt(cell, secrets.token_hex(4)))
    return outcome_of(lifecycle, "The cell was interrupted. Any that were queued behind it will not run.")
