"""`output`: what a session's cells have shown, as text."""

from __future__ import annotations

import re
import time
from collections.abc import Callable
from typing import Any

from ..client import HubClient
from ..model.api import EXEC, CellRun
from ..model.text import first_line, printable

POLL_S = 0.3
_COLOUR = re.compile(r"\x1b\[[0-9;]*[A-Za-z]")
_ENDINGS = {"error": "It failed.", "not_run": "It never ran."}
_UNFINISHED = {"waiting": "It is waiting.", "running": "It is still running."}


def render(runs: list[CellRun]) -> str:
    texts = ["\n".join([*_lines(run), _UNFINISHED.get(run.state, "")]).rstrip("\n") for run in runs]
    return "\n".join(texts) or "No cell has run on a box yet."


def plain(text: str) -> str:
    """Without colours, and without what else could drive a terminal. A progress bar still redraws its line."""
    return "\r".join(map(printable, _COLOUR.sub("", text).split("\r")))


def follow(
    client: HubClient,
    session: str,
    say: Callable[[str], None] | None,
    *,
    only_last: bool,
    deadline: float | None = None,
) -> tuple[list[CellRun], bool]:
    """Say each line once it is whole, until every cell has ended. Returns them, and whether that was in time.

    With `only_last`, what others run meanwhile is left out.
    """
    runs: dict[str, CellRun] = {}
    said: dict[str, int] = {}
    ended: set[str] = set()
    version = 0
    is_of_run = False
    while True:
        news = client.output(session, since=version, only_last=only_last and not runs)
        is_of_run |= news.is_run_going
        is_new = not runs or not only_last or is_of_run
        has_cells = any(not run.id.startswith(EXEC) for run in runs.values())
        found = _of_one_sender(news.runs) if only_last and not runs and not is_of_run else news.runs
        runs |= {run.id: run for run in found if is_new or run.id in runs or (run.follows and has_cells)}
        runs = {name: run for name, run in runs.items() if name in news.ids}
        version = news.version
        for run in runs.values():
            if say and run.id not in ended and run.state != "waiting":
                lines = _lines(run, whole_only=run.state == "running")
                if unsaid := lines[said.get(run.id, 0) :]:
                    say("\n".join(unsaid))
                said[run.id] = len(lines)
            if run.state in _UNFINISHED:
                break
            ended.add(run.id)
        may_get_more = news.is_run_going or (news.is_busy and is_new and not (runs and only_last))
        if not any(run.state in _UNFINISHED for run in runs.values()) and not may_get_more:
            return list(runs.values()), True
        if deadline is not None and time.monotonic() > deadline:
            return list(runs.values()), False
        time.sleep(POLL_S)


def _of_one_sender(runs: list[CellRun]) -> list[CellRun]:
    """One `exec`, or the notebook's cells, whichever come first."""
    cells = [run for run in runs if not run.id.startswith(EXEC)]
    return cells if cells and cells[0] is runs[0] else runs[:1]


def _lines(run: CellRun, *, whole_only: bool = False) -> list[str]:
    *lines, rest = printable(_COLOUR.sub("", "".join(map(text_of, run.outputs))).replace("\r", "")).split("\n")
    lines += [rest] * bool(rest and not whole_only)
    label = "exec" if run.id.startswith(EXEC) else run.count or " "
    ending = [_ENDINGS[run.state]] if run.state in _ENDINGS else []
    return [f"[{label}] {first_line(run.code)}", *lines, *ending]


def text_of(output: dict[str, Any]) -> str:
    """A box may have sent anything."""
    match output:
        case {"text": str(text)}:
            return text
        case {"traceback": [*lines]} if lines:
            return "".join(f"{line}\n" for line in lines)
        case {"ename": name, "evalue": value}:
            return f"{name}: {value}\n"
        case {"data": {"text/plain": str(text)}}:
            return f"{text}\n"
    return "[A display that is not text.]\n"
