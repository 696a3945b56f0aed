"""What a kernel's debugger has to know of code that came from a checkpoint, and of ours. For both sides."""

from __future__ import annotations

import contextlib
import sys
import threading
from collections.abc import Callable, Iterator
from typing import Any

from ..protocol.debugger import digest_in_file


def running_debugger() -> Any:
    """pydevd, which is debugpy's core, once it has been started in this process."""
    pydevd = sys.modules.get("pydevd")
    return pydevd and pydevd.get_global_debugger()


def name_cells(name_of: Callable[[str], str]) -> None:
    """A function keeps the file name that the kernel which compiled it gave to its cell. Have all those be one file."""
    files: Any = sys.modules["pydevd_file_utils"]
    original = files._abs_and_canonical_path

    def paths_of(filename: str, *more: Any) -> Any:
        digest = digest_in_file(filename)
        return original(name_of(digest) if digest else filename, *more)

    files._abs_and_canonical_path = paths_of


def never_pause(thread: threading.Thread) -> threading.Thread:
    """A breakpoint stops every thread, but for those with these marks."""
    vars(thread).update(pydev_do_not_trace=True, is_pydev_daemon_thread=True)
    return thread


class _Tracing(threading.local):
    is_on = False


_tracing = _Tracing()


def trace(is_on: bool) -> None:
    """Whether this thread stops at breakpoints from now on."""
    if debugger := running_debugger():
        _tracing.is_on = is_on
        debugger.enable_tracing() if is_on else debugger.disable_tracing()


@contextlib.contextmanager
def untraced() -> Iterator[None]:
    """For a save or a load in the middle of a cell, which runs the user's `__getstate__` and raises freely."""
    was_on = _tracing.is_on
    if was_on:
        trace(False)
    try:
        yield
    finally:
        if was_on:
            trace(True)
