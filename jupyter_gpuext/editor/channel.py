"""The extension as a `Front`: one JSON object a line, each way. `vscode/src/magic-cell.ts` is the other end."""

from __future__ import annotations

import sys
import threading
from typing import Any

import msgspec

from ..cli.front import LateProgress
from ..model.api import Prompt
from ..model.text import printable


class Channel:
    """A `Front` on the standard streams, with the extension behind them."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._progress = LateProgress(lambda text: self.send("progress", text=text))

    def send(self, kind: str, **fields: object) -> None:
        with self._lock:
            sys.stdout.buffer.write(msgspec.json.encode({"kind": kind, **fields}) + b"\n")
            sys.stdout.buffer.flush()

    def receive(self) -> Any:
        if not (line := sys.stdin.buffer.readline()):
            raise BrokenPipeError
        return msgspec.json.decode(line)

    def call(self, kind: str, **fields: object) -> Any:
        self.progress("")
        self.send(kind, **fields)
        return self.receive()

    def say(self, text: str) -> None:
        self.progress("")
        self.send("stream", name="stdout", text=text + "\n")

    def warn(self, text: str) -> None:
        self.progress("")
        self.send("stream", name="stderr", text=printable(text) + "\n")

    def progress(self, text: str) -> None:
        self._progress.set(text)

    def ask(self, prompt: Prompt) -> str | None:
        answer: str | None = self.call("ask", prompt=prompt)
        return answer
