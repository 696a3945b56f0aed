"""Keeps Python from writing to included paths, where root would pass over the files' modes."""

from __future__ import annotations

import errno
import os
import sys
from pathlib import Path
from typing import Any

_WRITES = os.O_WRONLY | os.O_RDWR


class ReadOnlyIncludes:
    """An audit hook costs every kernel a little, so it is added only once the box has included files."""

    def __init__(self, included: Path) -> None:
        self._prefix = f"{included}/"
        self._is_hooked = False

    def before_cell(self, info: object) -> None:
        if self._is_hooked or not os.path.isdir(self._prefix):
            return
        self._is_hooked = True
        prefix = self._prefix

        def refuse_writes(event: str, arguments: tuple[Any, ...]) -> None:
            is_write = event == "open" and arguments[2] & _WRITES and not isinstance(arguments[0], int)
            if is_write and os.path.realpath(path := os.fsdecode(arguments[0])).startswith(prefix):
                raise OSError(errno.EROFS, "What --include names is read-only on the box", path)

        sys.addaudithook(refuse_writes)
