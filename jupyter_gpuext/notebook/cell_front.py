"""A cell's output area as a `Front`."""

from __future__ import annotations

import secrets
import time

from ..cli.front import LateProgress, question_text, read_answer
from ..model.api import Prompt
from ..model.text import printable, stage_of
from .kernel_internals import KernelInternals, Request


class CellFront:
    """A `Front` that writes to one cell. It names that cell in every message, so any thread may use it."""

    def __init__(self, kernel: KernelInternals, request: Request) -> None:
        self._kernel = kernel
        self._request = request
        self._progress = LateProgress(self._draw)
        self._display_id: str | None = None

    @property
    def can_ask(self) -> bool:
        return bool(self._request.message["content"].get("allow_stdin"))

    def say(self, text: str) -> None:
        self._print("stdout", text)

    def say_html(self, html: str, text: str) -> None:
        self.progress("")
        content = {"data": {"text/html": html, "text/plain": text}, "metadata": {}}
        self._kernel.publish("display_data", content, self._request.message)

    def warn(self, text: str) -> None:
        self._print("stderr", printable(text))

    def progress(self, text: str) -> None:
        self._progress.set(text)

    def conclude(self, text: str) -> None:
        """A last line of progress, which stays."""
        self.progress("")
        self._draw(text)
        self._display_id = None

    def ask(self, prompt: Prompt) -> str | None:
        if not self.can_ask:
            return None
        self.pose(prompt)
        while (typed := self._kernel.take_answer()) is None:
            time.sleep(0.01)
        return read_answer(prompt, typed)

    def pose(self, prompt: Prompt) -> None:
        self.progress("")
        for_editors = {"gpuext": {"text": prompt.text, "kind": prompt.kind}}
        self._kernel.ask(self._request, question_text(prompt), password=prompt.kind == "secret", metadata=for_editors)

    def _print(self, stream: str, text: str) -> None:
        self.progress("")
        self._kernel.publish("stream", {"name": stream, "text": text + "\n"}, self._request.message)

    def _draw(self, text: str) -> None:
        kind = "update_display_data" if self._display_id else "display_data"
        self._display_id = self._display_id or secrets.token_hex(8)
        shown = text if text.endswith(".") else text + "…"
        content = {
            "data": {"text/plain": shown} if text else {},
            "metadata": {"gpuext": {"text": text, "stage": stage_of(text)}} if text else {},
            "transient": {"display_id": self._display_id},
        }
        self._kernel.publish(kind, content, self._request.message)
