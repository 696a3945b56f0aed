"""Cut a cell into its `%gpu` lines, which stay on the laptop, and the code between them. No I/O."""

from __future__ import annotations

import ast
import re
from typing import NamedTuple

_LOCAL = re.compile(r"\A\s*%%local[ \t]*(?:#.*)?(?:\r?\n|\Z)")


class Segment(NamedTuple):
    """A part of a cell: a `%gpu` line, or the code between such lines."""

    code: str
    is_command: bool


def local_body(code: str) -> str | None:
    """What follows `%%local`, if the cell starts with it."""
    match = _LOCAL.match(code)
    return code[match.end() :] if match else None


def split(transformed: str, after_line: int = 0) -> list[Segment]:
    """`transformed` is the cell as IPython turned it into Python, so a `%gpu` inside a string is left alone.

    With `after_line`, only the statements after the one on that line. A cell that does not parse gives nothing.
    """
    segments: list[Segment] = []
    lines = re.findall(r".*\n|.+", transformed)
    start = 0
    for statement in _statements(transformed):
        end = statement.end_lineno or statement.lineno
        if start >= after_line and end > start:
            code = "".join(lines[start:end])
            is_command = _is_command(statement)
            if segments and not is_command and not segments[-1].is_command:
                code = segments.pop().code + code
            segments.append(Segment(code, is_command))
        start = end
    return segments


def is_command_at(transformed: str, line: int) -> bool:
    return all(_is_command(s) for s in _statements(transformed) if s.lineno <= line <= (s.end_lineno or 0))


def _statements(transformed: str) -> list[ast.stmt]:
    try:
        return ast.parse(transformed).body
    except (SyntaxError, ValueError, RecursionError, MemoryError):
        return []


def _is_command(statement: ast.stmt) -> bool:
    """A `%gpu` line, or an `if` that holds nothing else."""
    match statement:
        case ast.If(body=body, orelse=orelse):
            return all(map(_is_command, [*body, *orelse]))
        case ast.Expr(ast.Call(ast.Attribute(attr="run_line_magic" | "run_cell_magic"), [ast.Constant("gpu"), *_])):
            return True
    return False
