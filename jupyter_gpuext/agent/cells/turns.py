"""What a cell of a Run All waits for, once the cell before it has ended."""

from __future__ import annotations

import ast

from ...link.tasks import Changes
from ...protocol.from_client import Request
from ...protocol.notes import GoAhead
from ..host.hub_presence import LOOK_S, HubPresence

#: After a shorter cell, the files that were saved meanwhile are left to the background sync.
LONG_CELL_S = 0.2
_INSTANT = (
    *(ast.Module, ast.Expr, ast.Assign, ast.AugAssign, ast.Pass, ast.Name, ast.Constant, ast.expr_context),
    *(ast.BinOp, ast.operator, ast.UnaryOp, ast.unaryop, ast.Compare, ast.cmpop, ast.Tuple, ast.List, ast.Dict),
    *(ast.JoinedStr, ast.FormattedValue),
)
_LONGEST_INSTANT = 2000


class HubTurn:
    """Lets the hub deliver the laptop's newest files before a cell, for as long as the hub is there."""

    def __init__(self, hub: HubPresence) -> None:
        self._hub = hub
        self._changes = Changes()
        #: The cell that waits for the hub's word.
        self.cell: str | None = None

    def begin(self, request: Request, last_cell_s: float) -> None:
        is_worth_it = request.asks_first or (last_cell_s >= LONG_CELL_S and not is_instant(request.code))
        self.cell = request.id if is_worth_it and self._hub.is_here else None

    def go_ahead(self, note: GoAhead) -> None:
        if note.cell == self.cell:
            self.cell = None
            self._changes.notify()

    async def wait(self, cell: str) -> None:
        while self.cell == cell and self._hub.is_here:
            await self._changes.until(lambda: self.cell != cell, LOOK_S)
        self.go_ahead(GoAhead(cell))


def is_instant(code: str) -> bool:
    """Whether it only assigns, calculates or prints, and so reads no file and has no loop."""
    try:
        return len(code) <= _LONGEST_INSTANT and all(map(_is_instant, ast.walk(ast.parse(code))))
    except (SyntaxError, ValueError, RecursionError, MemoryError):
        return False


def _is_instant(node: ast.AST) -> bool:
    match node:
        case ast.Call(ast.Name("print")):
            return True
    return isinstance(node, _INSTANT)
