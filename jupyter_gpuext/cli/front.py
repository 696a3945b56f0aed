"""The interface through which a verb shows output and asks questions."""

from __future__ import annotations

import threading
from collections.abc import Callable
from typing import Protocol

from ..model.api import Prompt

#: Work that is over sooner shows no progress at all.
QUIET_S = 1.0


class Front(Protocol):
    """Where a verb shows its output and asks its questions: a terminal, a cell or the widget."""

    def say(self, text: str) -> None: ...

    def warn(self, text: str) -> None: ...

    def progress(self, text: str) -> None:
        """Replaces the last such line. Empty text ends it."""

    def ask(self, prompt: Prompt) -> str | None:
        """None where there is nobody to ask."""


def question_text(prompt: Prompt) -> str:
    return f"{prompt.text} [y/N] " if prompt.kind == "confirm" else f"{prompt.text} "


def read_answer(prompt: Prompt, typed: str) -> str:
    if prompt.kind != "confirm":
        return typed
    return "yes" if typed.strip().lower() in ("y", "yes") else "no"


class LateProgress:
    """Holds progress back for the first second. `draw` may be called from a timer's thread."""

    def __init__(self, draw: Callable[[str], None]) -> None:
        self._draw = draw
        self._lock = threading.Lock()
        self._timer: threading.Timer | None = None
        self._text = ""
        self._showing = False

    def set(self, text: str) -> None:
        with self._lock:
            self._text = text
            if self._showing:
                self._draw(text)
            if not text:
                if self._timer:
                    self._timer.cancel()
                self._timer = None
                self._showing = False
            elif not self._timer:
                self._timer = threading.Timer(QUIET_S, self._show)
                self._timer.daemon = True
                self._timer.start()

    def _show(self) -> None:
        with self._lock:
            if self._timer is threading.current_thread():
                self._showing = True
                self._draw(self._text)
