"""Threads that hash, read and write chunks. They end with the save or load, so no later fork inherits one."""

from __future__ import annotations

import os
from collections import deque
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor

#: The chunks of one task: enough to hide the cost of handing it over.
BATCH = 8
_THREADS = min(8, len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1)


class Workers:
    """A thread pool with a bounded number of waiting tasks."""

    def __init__(self, between_tasks: Callable[[], None] = lambda: None) -> None:
        self._pool = ThreadPoolExecutor(_THREADS, "gpuext-chunks")
        self._pending: deque[Future[None]] = deque()
        self._between_tasks = between_tasks

    def submit(self, task: Callable[[], None]) -> None:
        """Waits for room, which bounds the memory that tasks hold."""
        self.wait(leaving=2 * _THREADS)
        self._between_tasks()
        self._pending.append(self._pool.submit(task))

    def wait(self, leaving: int = 0) -> None:
        while len(self._pending) > leaving:
            self._pending[0].result()
            self._pending.popleft()
            self._between_tasks()

    def close(self) -> None:
        """After this, no thread touches the memory that a task was given."""
        self._pool.shutdown(cancel_futures=True)
