"""One option of a library, as a checkpoint sees it."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple


class Setting(NamedTuple):
    """How to read one option of a library, and how to set it again."""

    #: It is read only if this is imported already. `read` returns something false if there is nothing to keep.
    module: str
    read: Callable[[Any], Any]
    change: Callable[[Any, Any], object]
    #: The library keeps it in a context variable.
    is_contextual: bool = False
    #: Its value may hold a cell's code, so it travels as a variable does.
    holds_code: bool = False
    #: If there are any, it is kept only if the user's code calls one of these. Otherwise it follows the machine.
    set_by: tuple[str, ...] = ()
