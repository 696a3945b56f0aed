"""One terminal for the threads of a sweep's boxes."""

from __future__ import annotations

import queue
import threading
from concurrent.futures import Future

from ...model.api import Prompt
from ..front import Front


class SharedFront:
    """What several boxes have to say or ask is said or asked once. The main thread asks, since it gets Ctrl+C."""

    def __init__(self, front: Front) -> None:
        self._front = front
        self._lock = threading.RLock()
        self._questions = queue.SimpleQueue[tuple[Prompt, Future[str | None]]]()
        self._answers: dict[str, str | None] = {}
        self._warned: set[str] = set()
        #: Only the main thread's progress is shown.
        self.is_quiet = False

    def say(self, text: str) -> None:
        with self._lock:
            self._front.say(text)

    def warn(self, text: str) -> None:
        with self._lock:
            if text not in self._warned:
                self._warned.add(text)
                self._front.warn(text)

    def progress(self, text: str) -> None:
        if _is_main_thread() or not self.is_quiet:
            with self._lock:
                self._front.progress(text)

    def ask(self, prompt: Prompt) -> str | None:
        if not _is_main_thread():
            answer = Future[str | None]()
            self._questions.put((prompt, answer))
            return answer.result()
        with self._lock:
            if prompt.text not in self._answers:
                self._answers[prompt.text] = None  # which stands if the question is interrupted
                self._answers[prompt.text] = self._front.ask(prompt)
            return self._answers[prompt.text]

    def wait(self, seconds: float) -> None:
        """For the main thread, which meanwhile asks another's question."""
        try:
            prompt, answer = self._questions.get(timeout=seconds)
        except queue.Empty:
            return
        try:
            self.ask(prompt)
        finally:
            answer.set_result(self._answers.get(prompt.text))


def _is_main_thread() -> bool:
    return threading.current_thread() is threading.main_thread()
