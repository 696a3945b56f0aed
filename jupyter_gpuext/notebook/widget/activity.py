"""The part of the widget that shows a verb in progress."""

from __future__ import annotations

import queue
import time
from collections.abc import Callable, Mapping

import ipywidgets as widgets

from ...model.api import Prompt
from ...model.text import stage_of
from ...model.units import format_duration
from ..tags import Markup, tag
from .markup import button, faint, note, row, show

SHOWN_STAGES = 6


class Activity:
    """A `Front` that shows a verb's stages, its questions, its outcome, and the buttons of an error."""

    def __init__(self) -> None:
        self._stages: list[tuple[str, float]] = []
        self._notes: list[Markup] = []
        self._answers: queue.SimpleQueue[str | None] = queue.SimpleQueue()
        self._on_cancel: Callable[[], None] | None = None
        #: The last question of this verb was answered with No.
        self.was_declined = False
        self._text = widgets.HTML()
        self._question = widgets.HTML()
        self._typed = widgets.Text(description="Answer")
        self._secret = widgets.Password(description="Answer")
        self._kind = "confirm"
        self._yes = button("Yes", self._agree, button_style="warning")
        answers = row(self._typed, self._secret, self._yes, button("No", lambda: self._answers.put(None)))
        self._asking = widgets.VBox([self._question, answers])
        self._cancel = button("Cancel", self.cancel)
        self._next_steps = row()
        self.view = widgets.VBox([self._text, self._next_steps, self._asking, row(self._cancel)])
        self.end()

    def begin(self, on_cancel: Callable[[], None] | None) -> None:
        self._stages = []
        self._notes = []
        self._on_cancel = on_cancel
        self.was_declined = False
        self._next_steps.children = []
        show(self._cancel, on_cancel)
        self.draw()

    def end(self, error: str | None = None, buttons: Mapping[str, Callable[[], None]] = {}) -> None:
        self._stages = []
        self._on_cancel = None
        self._notes += [note(error, "error")] if error else []
        self._next_steps.children = [button(label, on_click) for label, on_click in buttons.items()]
        show(self._cancel, False)
        show(self._asking, False)
        self.draw()

    def cancel(self) -> None:
        if on_cancel := self._on_cancel:
            on_cancel()
            self._answers.put(None)

    def say(self, text: str) -> None:
        self._notes.append(note(text, "done"))

    def warn(self, text: str) -> None:
        self._notes.append(note(text))
        self.draw()

    def progress(self, text: str) -> None:
        """A stage that only counts on, such as an upload, stays one line."""
        if text and self._stages and stage_of(self._stages[-1][0]) == stage_of(text):
            self._stages[-1] = text, self._stages[-1][1]
        elif text:
            self._stages.append((text, time.monotonic()))
        self.draw()

    def ask(self, prompt: Prompt) -> str | None:
        self._answers = queue.SimpleQueue()
        self._kind = prompt.kind
        self._question.value = note(prompt.text)
        self._yes.description = "Yes" if prompt.kind == "confirm" else "Send"
        show(self._typed, prompt.kind == "text")
        show(self._secret, prompt.kind == "secret")
        show(self._asking, True)
        answer = self._answers.get()
        self.was_declined = answer is None
        self._typed.value = self._secret.value = ""
        show(self._asking, False)
        return "no" if answer is None and prompt.kind == "confirm" else answer

    def draw(self) -> None:
        stages = self._stages[-SHOWN_STAGES:]
        ends = [since for _, since in stages[1:]] + [time.monotonic()]
        lines = (
            tag(
                "div", "✓ " if index + 1 < len(stages) else "… ", text, faint(f" {format_duration(round(end - since))}")
            )
            for index, ((text, since), end) in enumerate(zip(stages, ends, strict=False))
        )
        self._text.value = "".join([*self._notes, *lines])

    def _agree(self) -> None:
        self._answers.put({"confirm": "yes", "text": self._typed.value, "secret": self._secret.value}[self._kind])
