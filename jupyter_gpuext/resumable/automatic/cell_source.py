"""Which of a cell's statements are its top-level loops, from its source. No I/O."""

from __future__ import annotations

import ast
import re
from collections.abc import Iterator

from ..cell_names import statements

#: The magics that run their body once, as a cell would.
_TRANSPARENT_MAGIC = re.compile(r"\s*%%(time|capture)\b.*\n")
_OTHER_PROCESSES = re.compile(r"\s*%%(gpu[ \t]+torchrun|bash|sh|script|python3?)\b")
_SHELL_LINE = re.compile(r"^([ \t]*)[!%].*$", re.MULTILINE)
_DEFINITIONS = (ast.Import, ast.ImportFrom, ast.FunctionDef, ast.AsyncFunctionDef, ast.ClassDef)
_BLOCKS = (ast.For, ast.While, ast.If, ast.With, ast.Try)
#: Calls that do nothing but make a value.
_HARMLESS = ("list", "dict", "set", "range", "tqdm", "trange", "zeros", "seed", "manual_seed", "time", "print")

Loop = ast.For | ast.While


def without_magics(code: str) -> tuple[str, int]:
    """The body under `%%time` and `%%capture`, and how many of those it has."""
    count = 0
    while found := _TRANSPARENT_MAGIC.match(code):
        code = code[found.end() :]
        count += 1
    return code, count


def runs_in_other_processes(code: str) -> bool:
    return bool(_OTHER_PROCESSES.match(without_magics(code)[0]))


def blocks_of(statement: ast.stmt) -> list[list[ast.stmt]]:
    """Those in which a cell can be taken up again. An exception's handler is not one."""
    if isinstance(statement, ast.Match):
        return [case.body for case in statement.cases]
    if isinstance(statement, _BLOCKS):
        return [statement.body, getattr(statement, "orelse", [])]
    return []


def loops_in(block: list[ast.stmt]) -> Iterator[Loop]:
    for statement in block:
        if isinstance(statement, Loop):
            yield statement
        for inner in blocks_of(statement):
            yield from loops_in(inner)


def has_loop(code: str) -> bool:
    return any(loops_in(_parsed(code)))


def begins_with_loop(code: str) -> bool:
    """Whether what stands above its first loop can run twice with no effect outside the variables."""
    for statement in _parsed(code):
        if any(loops_in([statement])):
            return isinstance(statement, Loop)
        calls = (node.func for node in ast.walk(statement) if isinstance(node, ast.Call))
        names = (getattr(called, "id", None) or getattr(called, "attr", "") for called in calls)
        if not isinstance(statement, _DEFINITIONS) and any(name not in _HARMLESS for name in names):
            return False
    return False


def _parsed(code: str) -> list[ast.stmt]:
    """For the hub, which has no IPython to translate magics."""
    body, _ = without_magics(code)
    if body.lstrip().startswith("%%") or ("for" not in body and "while" not in body):
        return []
    return statements(body) or statements(_SHELL_LINE.sub(r"\1magic()", body))
