"""Which names a cell binds and uses, from its source. No I/O."""

from __future__ import annotations

import ast
import types
from collections.abc import Iterator, Mapping
from typing import Any

_SCOPES = (ast.FunctionDef, ast.AsyncFunctionDef, ast.ClassDef)
_LAMBDAS = (ast.Lambda, ast.ListComp, ast.SetComp, ast.DictComp, ast.GeneratorExp)


def statements(source: str) -> list[ast.stmt]:
    try:
        return ast.parse(source).body
    except (SyntaxError, ValueError, RecursionError):
        return []


def binds(source: str) -> set[str]:
    return bound_by(statements(source))


def bound_by(block: list[ast.stmt]) -> set[str]:
    return {name for statement in block for name in _bound(statement)}


def assigns(source: str) -> set[str]:
    """As `binds`, without the imports."""
    kept = (one for one in statements(source) if not isinstance(one, (ast.Import, ast.ImportFrom)))
    return {name for statement in kept for name in _bound(statement)}


def reads(source: str) -> set[str]:
    """The names that it may use before it binds them."""
    found: set[str] = set()
    bound: set[str] = set()
    for statement in statements(source):
        nodes = list(ast.walk(statement))
        loaded = {node.id for node in nodes if isinstance(node, ast.Name) and not isinstance(node.ctx, ast.Store)}
        changed = (node.target for node in nodes if isinstance(node, ast.AugAssign))
        found |= (loaded | {target.id for target in changed if isinstance(target, ast.Name)}) - bound
        if isinstance(statement, (ast.Assign, ast.Import, ast.ImportFrom, *_SCOPES)):  # any other might bind nothing
            bound.update(_bound(statement))
    return found


def through_functions(names: set[str], namespace: Mapping[str, Any]) -> set[str]:
    """With every name, of a global or an attribute, that the functions and classes among them mention."""
    return names | mentioned_by(names, namespace)


def mentioned_by(names: set[str], namespace: Mapping[str, Any]) -> set[str]:
    found: set[str] = set()
    pending = list(names)
    while pending:
        for code in _code_of(namespace.get(pending.pop())):
            pending += set(code.co_names) - found
            found.update(code.co_names)
    return found


def _bound(node: ast.AST) -> Iterator[str]:
    if isinstance(node, _SCOPES):
        yield node.name
    elif isinstance(node, ast.alias):
        yield (node.asname or node.name).partition(".")[0]
    elif isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store):
        yield node.id
    elif not isinstance(node, _LAMBDAS):
        for child in ast.iter_child_nodes(node):
            yield from _bound(child)


def _code_of(value: object) -> Iterator[types.CodeType]:
    kind = value if issubclass(type(value), type) else type(value)
    members = list(vars(kind).values()) if getattr(kind, "__module__", None) == "__main__" else [value]
    pending = [member.__code__ for member in members if type(member) is types.FunctionType]
    while pending:
        code = pending.pop()
        yield code
        pending += [inner for inner in code.co_consts if isinstance(inner, types.CodeType)]
