"""`output`: what a session's cells have shown, as text."""

from __future__ import annotations

import re
import time
from collections.abc import Callable
from typing import Any

from ..client import HubClient
from ..model.api import CellRun
from ..model.text import first_line, printable

POLL_S = 0.3
_COLOUR = re.compile(r"\x1b\[[0-9;]*[A-Za-z]")
_ENDINGS = {"error": "It failed.", "not_run": "It never ran."}
_UNFINISHED = {"waiting": "It is waiting.", "running": "It is still running."}


def render(runs: list[CellRun]) -> str:
    texts = ["\n".join([*_lines(run), _UNFINISHED.get(run.state, "")]).rstrip("\n") for run in runs]
    return "\n".join(texts) or "No cell has run on a box yet."


def follow(client: HubClient, session: str, say: Callable[[str], None], *, only_last: bool) -> list[CellRun]:
    """Say each line once it is whole, until every cell has ended. Returns them."""
    runs: dict[str, CellRun] = {}
    said: dict[str, int] = {}
    ended: set[str] = set()
    version = 0
    while True:
        news = client.output(session, since=version, only_last=only_last and not runs)
        is_new = not runs or not only_last
        runs |= {run.id: run for run in news.runs if is_new or run.id in runs or run.follows}
        runs = {name: run for name, run in runs.items() if name in news.ids}
        version = news.version
        for run in runs.values():
            if run.id not in ended and run.state != "waiting":
                lines = _lines(run, whole_only=run.state == "running")
                if unsaid := lines[said.get(run.id, 0) :]:
                    say("\n".join(unsaid))
                said[run.id] = len(lines)
            if run.state in _UNFINISHED:
                break
            ended.add(run.id)
        if not any(run.state in _UNFINISHED for run in runs.values()) and not news.is_busy:
            return list(runs.values())
        time.sleep(POLL_S)


def _lines(run: CellRun, *, whole_only: bool = False) -> list[str]:
    *lines, rest = printable(_COLOUR.sub("", "".join(map(_text, run.outputs))).replace("\r", "")).split("\n")
    lines += [rest] * bool(rest and not whole_only)
    ending = [_ENDINGS[run.state]] if run.state in _ENDINGS else []
    return [f"[{run.count or ' '}] {first_line(run.code)}", *lines, *ending]


def _text(output: dict[str, Any]) -> str:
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
