"""Refuse the uses of `resumable` that would quietly give another result once resumed."""

from __future__ import annotations

import ast
import functools
import linecache
import types

from ..model.errors import UsageError
from .cell_names import statements

#: They would count from the first item that is left, or pair it with the wrong one.
_COUNTERS = ("enumerate", "zip", "zip_longest", "islice", "batched", "pairwise", "tenumerate")
_COLLECTORS = ("list", "tuple", "sorted", "reversed")


def check(frame: types.FrameType, has_state: bool, cell: str) -> None:
    """`frame` is asking for the first item, while the code `cell` runs."""
    if is_function(frame) and not has_state:
        raise UsageError(
            f"resumable() is inside {frame.f_code.co_name}(), whose local variables cannot be saved. Name the objects "
            "that the loop changes, as in resumable(batches, state=[model, optimizer]), or move the loop into a cell."
        )
    file = frame.f_code.co_filename
    is_timed = file == "<timed exec>" and not is_function(frame)  # `%%time` keeps no source
    source = cell if is_timed else "".join(linecache.getlines(file))
    if source:
        _check_statement(source, frame.f_lineno)


def is_function(frame: types.FrameType) -> bool:
    return frame.f_locals is not frame.f_globals


@functools.lru_cache(maxsize=16)
def steering(source: str) -> frozenset[str]:
    """The names that drive ordinary loops, which have to count up to where they were."""
    loops = (node for statement in statements(source) for node in ast.walk(statement))
    heads = (
        n.test if isinstance(n, ast.While) else n.target
        for n in loops
        if isinstance(n, (ast.While, ast.For)) and _has_loop(n)
    )
    return frozenset(node.id for head in heads for node in ast.walk(head) if isinstance(node, ast.Name))


def _has_loop(loop: ast.While | ast.For) -> bool:
    return any(isinstance(node, (ast.For, ast.Call)) for statement in loop.body for node in ast.walk(statement))


@functools.lru_cache(maxsize=64)
def _check_statement(source: str, line: int) -> None:
    parsed = statements(source)
    if not parsed:
        return
    nodes = [node for statement in parsed for node in ast.walk(statement)]
    loops = (node for node in nodes if isinstance(node, ast.For))
    loop = next((node for node in loops if node.lineno <= line <= (node.iter.end_lineno or 0)), None)
    wrappers = _wrappers(loop.iter, _values_before(nodes, loop.lineno)) if loop else []
    counter = next((name for name in wrappers if name in _COUNTERS), None)
    if counter:
        raise UsageError(
            f"{counter}() around resumable() would start again from its beginning after a resume. "
            f"Put it inside: resumable({counter}(...))."
        )
    if not loop or any(name in _COLLECTORS for name in wrappers):
        raise UsageError(
            "resumable() is not what a `for` statement loops over here, so the results so far could not be saved. "
            "Write `for item in resumable(items):`, and keep the results in a variable."
        )


def _values_before(nodes: list[ast.AST], line: int) -> dict[str, ast.expr]:
    """What each name was last given, as in `bar = tqdm(...)` and `with tqdm(...) as bar`, if that made a loop."""
    pairs = [(target, node.value) for node in nodes if isinstance(node, ast.Assign) for target in node.targets]
    pairs += [
        (node.optional_vars, node.context_expr)
        for node in nodes
        if isinstance(node, ast.withitem) and node.optional_vars
    ]
    pairs.sort(key=lambda pair: pair[0].lineno)
    values = {name.id: value for name, value in pairs if isinstance(name, ast.Name) and name.lineno < line}
    return {name: value for name, value in values.items() if "resumable(" in ast.unparse(value)}


def _wrappers(node: ast.expr, values: dict[str, ast.expr]) -> list[str]:
    """The functions that are called on the way in, short of `resumable` itself. A comprehension counts as a list."""
    if isinstance(node, (ast.ListComp, ast.SetComp, ast.DictComp)):
        return ["list"]
    if isinstance(node, ast.NamedExpr):
        return _wrappers(node.value, values)
    if isinstance(node, ast.Name) and node.id in values:
        return _wrappers(values[node.id], {name: value for name, value in values.items() if name != node.id})
    if not isinstance(node, ast.Call):
        return []
    name = getattr(node.func, "id", None) or getattr(node.func, "attr", "")
    if name == "resumable" or (
        name not in (*_COUNTERS, *_COLLECTORS) and any(k.arg in ("every", "state") for k in node.keywords)
    ):
        return []
    return [name, *(inner for argument in node.args for inner in _wrappers(argument, values))]
