"""Writes into root's folders on a machine that is ours alone, where a cell may have used sudo or have been root."""

from __future__ import annotations

import contextlib
import os
import subprocess
from collections.abc import Callable

from .finder import folders_above


class Borrower(contextlib.ExitStack):
    """Takes over each folder that is in the way, and gives it back when its `with` block ends."""

    def __init__(self, *, may_borrow: bool) -> None:
        super().__init__()
        self._may_borrow = may_borrow

    def write(self, path: str, work: Callable[[], object]) -> None:
        try:
            work()
        except PermissionError:
            folder = next((one for one in folders_above(path) if os.path.isdir(one)), "/")
            owner = os.stat(folder).st_uid
            if not self._may_borrow or owner == os.getuid() or not _give(folder, os.getuid()):
                raise
            self.callback(_give, folder, owner)
            work()


def _give(folder: str, owner: int) -> bool:
    with contextlib.suppress(OSError):
        command = ["sudo", "-n", "chown", str(owner), folder]
        return not subprocess.run(command, stdin=subprocess.DEVNULL, capture_output=True).returncode
    return False
