"""Runs the code of `exec` so that the notebook's count, `In`, `Out` and `_` stay as they are."""

from __future__ import annotations

import contextlib
import sys
from collections.abc import Iterator
from typing import Any

from ...checkpoint.modules.changes import module_changes


@contextlib.contextmanager
def off_the_record(shell: Any, code: str) -> Iterator[None]:
    """It is a cell in all else. Without `store_history` its loops would not be saved, and it would still set `Out`."""
    count = shell.execution_count
    history = shell.history_manager
    hook = shell.displayhook
    unused = [(history, "store_inputs"), (history, "store_output"), (hook, "update_user_ns"), (hook, "log_output")]
    module_changes.note_cell(shell, code)
    for owner, name in unused:
        setattr(owner, name, lambda *args, **options: None)
    hook.quiet = lambda: code.rstrip().endswith(";")  # IPython would look at the last cell in its history
    # A script's `exit()` would end the notebook's kernel. IPython takes its argument for `keep_kernel`.
    shell.ask_exit = lambda: sys.exit(shell.keepkernel_on_exit or 0)
    shell.events.register("post_run_cell", _accept_clean_exit)
    try:
        yield
    finally:
        shell.events.unregister("post_run_cell", _accept_clean_exit)
        for owner, name in [*unused, (hook, "quiet"), (shell, "ask_exit")]:
            vars(owner).pop(name, None)
        shell.execution_count = count


def _accept_clean_exit(result: Any) -> None:
    if result and isinstance(result.error_in_exec, SystemExit) and result.error_in_exec.code in (None, 0):
        result.error_in_exec = None
