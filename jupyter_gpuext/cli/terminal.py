"""The terminal as a `Front`. Results go to standard output, and all else to standard error."""

from __future__ import annotations

import functools
import getpass
import os
import sys
from typing import TYPE_CHECKING

from ..model.api import Prompt
from ..model.text import stage_of
from .front import LateProgress, question_text, read_answer

if TYPE_CHECKING:
    from rich.console import Console
    from rich.status import Status


class Terminal:
    """A `Front` on the standard streams."""

    def __init__(self) -> None:
        self._progress = LateProgress(self._draw)
        self._spinner: Status | None = None
        self._subject = ""

    @functools.cached_property
    def _errors(self) -> Console:
        from rich.console import Console  # slow to load, and most commands have nothing for it

        return Console(stderr=True, soft_wrap=True)

    def say(self, text: str) -> None:
        self.progress("")
        print(text, flush=True)

    def warn(self, text: str) -> None:
        self.progress("")
        self._errors.out(text, style="yellow", highlight=False)

    def fail(self, text: str) -> None:
        self.progress("")
        self._errors.out(text, style="red", highlight=False)

    def progress(self, text: str) -> None:
        self._progress.set(text)

    def ask(self, prompt: Prompt) -> str | None:
        if not sys.stdin or not sys.stdin.isatty():
            return None
        if "JPY_PARENT_PID" in os.environ:  # a cell's `!` line has a terminal, but nobody can type into it
            self.warn("A notebook's `!` line cannot take an answer. Run this command in a terminal.")
            return None
        self.progress("")
        try:
            if prompt.kind == "secret":
                return getpass.getpass(question_text(prompt))
            print(question_text(prompt), end="", file=sys.stderr, flush=True)
            return read_answer(prompt, input())
        except EOFError:
            return None

    def _draw(self, text: str) -> None:
        if not self._errors.is_terminal:  # a log gets one line for each stage
            subject = stage_of(text)
            if subject and subject != self._subject:
                print(f"{text}…", file=sys.stderr, flush=True)
            self._subject = subject
        elif text:
            from rich.text import Text

            self._spinner = self._spinner or self._errors.status("")
            self._spinner.update(Text(text))
            self._spinner.start()
        elif self._spinner:
            self._spinner.stop()
            self._spinner = None
