"""Which variables the rest of a cell may use before it binds them anew. No I/O."""

from __future__ import annotations

import ast
import re
from collections.abc import Iterable
from dataclasses import dataclass, field

#: Code that uses one of these may read any variable.
ANY_NAME = ("globals", "locals", "vars", "eval", "exec")
_WORDS = re.compile(r"\w+")
#: These take a tensor's numbers, and leave its graph alone.
_VALUE_ONLY = ("item", "detach", "data", "tolist", "shape", "size")


@dataclass
class Uses:
    """The names that some statements may read."""

    names: set[str] = field(default_factory=set)
    #: Those of which more may be wanted than a tensor's numbers.
    wholly: set[str] = field(default_factory=set)
    #: Those that are changed in place, as by `row[0] = 1` or `row += 1`.
    written: set[str] = field(default_factory=set)

    @property
    def may_be_any(self) -> bool:
        return not self.names.isdisjoint(ANY_NAME)


def uses_of(block: list[ast.stmt]) -> Uses:
    uses = Uses()
    _block(block, set(), uses)
    return uses


def _block(block: list[ast.stmt], bound: set[str], uses: Uses) -> set[str]:
    """Returns the names that are surely bound at its end."""
    bound = set(bound)
    for statement in block:
        if isinstance(statement, ast.For):
            _read([statement.iter, statement.target], bound, uses)
            _block(statement.body, bound | _names(statement.target), uses)
            _block(statement.orelse, bound, uses)
        elif isinstance(statement, (ast.While, ast.If)):
            _read([statement.test], bound, uses)
            in_both = _block(statement.body, bound, uses) & _block(statement.orelse, bound, uses)
            bound = in_both if isinstance(statement, ast.If) else bound
        elif isinstance(statement, ast.With):
            _read(statement.items, bound, uses)
            targets = {name for item in statement.items for name in _names(item.optional_vars)}
            inside = _block(statement.body, bound | targets, uses)
            swallows = any("suppress" in ast.unparse(item.context_expr) for item in statement.items)
            bound = bound | targets if swallows else inside
        elif isinstance(statement, ast.Try):
            _block(statement.orelse, _block(statement.body, bound, uses), uses)
            _read(statement.handlers, bound, uses)
            _block(statement.finalbody, bound, uses)
        else:
            _read([statement], bound, uses)
            if isinstance(statement, ast.Assign):
                bound.update(*map(_names, statement.targets))
            elif isinstance(statement, (ast.FunctionDef, ast.ClassDef)):
                bound.add(statement.name)
    return bound


def _names(target: ast.expr | None) -> set[str]:
    nodes = ast.walk(target) if target else ()
    return {node.id for node in nodes if isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store)}


def _read(roots: Iterable[ast.AST], bound: set[str], uses: Uses) -> None:
    nodes = [node for root in roots for node in ast.walk(root)]
    value_only: set[ast.AST] = set()
    changed = {node.target for node in nodes if isinstance(node, ast.AugAssign)}
    stored_in = (node.value for node in nodes if isinstance(node, ast.Subscript) and isinstance(node.ctx, ast.Store))
    uses.written |= {node.id for node in (*changed, *stored_in) if isinstance(node, ast.Name)} - bound
    for node in nodes:
        if isinstance(node, ast.FormattedValue) or (isinstance(node, ast.Attribute) and node.attr in _VALUE_ONLY):
            value_only.add(node.value)
        elif isinstance(node, ast.Call) and getattr(node.func, "id", "") in ("print", "float"):
            value_only.update(node.args)
    for node in nodes:
        if isinstance(node, ast.Name) and (node in changed or not isinstance(node.ctx, ast.Store)):
            found = {node.id}
            if node.id == "get_ipython":  # a magic or a shell line names variables in its text
                texts = (one.value for one in nodes if isinstance(one, ast.Constant) and isinstance(one.value, str))
                found.update(*map(_WORDS.findall, texts))
            uses.names |= found - bound
            uses.wholly |= set() if node in value_only else found - bound
