"""The magics and the display formatters that cells gave IPython. They are code, so they travel as a variable does."""

from __future__ import annotations

import functools
import types
from typing import Any

from IPython.core.getipython import get_ipython

from .pickling.save_context import SaveContext
from .storage.contents import OURS

NAME = OURS + "shell_hooks"
LOST = "The magics and display formatters that cells registered did not come along. Run those cells again."


def capture(namespace: dict[str, Any]) -> dict[str, Any]:
    """As variables: none, if there is nothing to keep."""
    shell: Any = get_ipython()
    if not shell or shell.user_global_ns is not namespace:
        return {}
    magics = [
        (function, kind, name)
        for kind, table in shell.magics_manager.magics.items()
        for name, function in table.items()
        if _is_from_a_cell(function, namespace)
    ]
    printers = [
        (mime, key, printer)
        for mime, formatter in shell.display_formatter.formatters.items()
        for table in (formatter.type_printers, formatter.deferred_printers)
        for key, printer in table.items()
        if _is_from_a_cell(printer, namespace) or _is_a_closure(printer)
    ]
    return {NAME: (magics, printers)} if magics or printers else {}


def restore(hooks: tuple[list[Any], list[Any]]) -> None:
    shell: Any = get_ipython()
    magics, printers = hooks if shell else ([], [])
    for magic in magics:
        shell.register_magic_function(*magic)
    for mime, key, printer in printers:
        if formatter := shell.display_formatter.formatters.get(mime):
            formatter.for_type(".".join(key) if isinstance(key, tuple) else key, printer)


def reduce_shell(shell: Any, context: SaveContext) -> Any:
    return (get_ipython, ()) if shell is get_ipython() else NotImplemented


def reduce_formatter(formatter: Any, context: SaveContext) -> Any:
    is_the_shells = get_ipython() and shells_formatter(formatter.format_type) is formatter
    return (shells_formatter, (formatter.format_type,)) if is_the_shells else NotImplemented


def shells_formatter(mime: str) -> object:
    shell: Any = get_ipython()
    return shell.display_formatter.formatters.get(mime)


def _is_from_a_cell(function: object, namespace: dict[str, Any]) -> bool:
    """No attribute of another object is read, since that would make IPython import each of its lazy magics."""
    while isinstance(function, functools.partial | types.MethodType):
        function = function.func if isinstance(function, functools.partial) else function.__func__
    return isinstance(function, types.FunctionType) and function.__globals__ is namespace


def _is_a_closure(printer: object) -> bool:
    """As `sympy.init_printing` registers. What a library registers as it is imported needs no help."""
    is_ipythons = str(getattr(printer, "__module__", "")).startswith("IPython.")
    return "<locals>" in str(getattr(printer, "__qualname__", "")) and not is_ipythons
