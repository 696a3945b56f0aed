"""Adds safe points to a cell's syntax tree, and makes the tree that goes on from one. No I/O.

The added code reaches its objects as constants of the compiled cell. That is several times quicker than a name, and
leaves the namespace as it is.
"""

from __future__ import annotations

import ast
import copy
import types
from collections.abc import Callable, Mapping
from typing import TypeVar

from .cell_source import Loop, blocks_of, loops_in

N = TypeVar("N", bound=ast.AST)
Block = list[ast.stmt]
#: Before the key of a `while` loop, for its flag.
FLAG_OF = "flag of "
_MARK = "\0gpuext "


def key_of(node: ast.stmt | ast.expr) -> str:
    return f"{node.lineno}:{node.col_offset}"


def with_objects(code: types.CodeType, objects: Mapping[str, object]) -> types.CodeType:
    """With each object in place of the constant that stands for it."""
    marked = {_MARK + key: one for key, one in objects.items()}
    constants = tuple(marked.get(one, one) if type(one) is str else one for one in code.co_consts)
    return code.replace(co_consts=constants)


def paths_in(block: Block, above: tuple[ast.stmt, ...] = ()) -> dict[str, tuple[ast.stmt, ...]]:
    """Each loop that gets a safe point, with the statements that it lies in, outermost first, and then itself."""
    found = {}
    for statement in block:
        path = (*above, statement)
        if isinstance(statement, Loop) and not (_has_loop(above) and _is_arithmetic(statement)):
            found[key_of(statement)] = path
        for inner in blocks_of(statement):
            found |= paths_in(inner, path)
    return found


def enclosing(path: tuple[ast.stmt, ...]) -> list[ast.For | ast.expr]:
    """The `for` loops and the `with` expressions that are open in the body of the path's loop."""
    found: list[ast.For | ast.expr] = []
    for statement, inner in zip(path, (*path[1:], None), strict=True):
        if isinstance(statement, ast.For) and inner not in statement.orelse:
            found.append(statement)
        elif isinstance(statement, ast.With):
            found += [item.context_expr for item in statement.items]
    return found


class Rewriter:
    """Makes changed copies of one cell's statements."""

    def __init__(self, cell: Block) -> None:
        self._cell = cell
        self.paths = paths_in(cell)
        #: With the key of a loop inside each.
        self._on_a_path = {statement: key for key, path in self.paths.items() for statement in path}

    def whole(self) -> Block:
        return self._block(self._cell)

    def rest(self, key: str) -> Block:
        """What is left to run at the start of that loop's body."""
        futures = [one for one in self._cell if isinstance(one, ast.ImportFrom) and one.module == "__future__"]
        path = self.paths[key]
        resume = _at(path[-1], ast.Expr(_call(key, "resume")))
        return [*futures, resume, *self._rest(self._cell, path)]

    def _block(self, block: Block) -> Block:
        new: Block = []
        for one in block:
            key = key_of(one)
            if isinstance(one, ast.For) and _has_loop(self.paths.get(key, ())[:-1]):  # it may start many times
                start = ast.Attribute(ast.Constant(_MARK + key), "left_at_start", ast.Store())
                new.append(_at(_start_of(one), ast.Assign([start], _call(key, "count_left"))))
            new.append(self._statement(one) if one in self._on_a_path else one)
        return new

    def _statement(self, old: ast.stmt) -> ast.stmt:
        new = _with_blocks(old, self._block)
        key = key_of(old)
        if isinstance(new, Loop) and key in self.paths:
            in_flag = ast.Compare(ast.Constant(True), [ast.In()], [ast.Constant(_MARK + FLAG_OF + key)])
            is_due = in_flag if isinstance(new, ast.While) else _attribute(key, "is_due")
            check = ast.If(is_due, [ast.Expr(_call(key, "reached"))], [])
            # On a line that the debugger comes to anyway.
            new.body = [_at(new.target if isinstance(new, ast.For) else new.body[0], check), *new.body]
        if isinstance(new, ast.For) and key in self.paths:
            # No Python frame of ours calls `iter` or `next`, so their tracebacks stay as they are.
            new.iter = _at(_start_of(new), _call(key, "compress", new.iter, _attribute(key, "counter")))
        if isinstance(new, ast.With):
            new.items = [
                ast.withitem(_context(item.context_expr, "note", item.context_expr), item.optional_vars)
                for item in new.items
            ]
        if isinstance(new, ast.Try):
            _let_a_pause_pass(new, self._on_a_path[old])
        return new

    def _rest(self, block: Block, path: tuple[ast.stmt, ...]) -> Block:
        return [*self._inside(path[0], path[1:]), *self._block(block[block.index(path[0]) + 1 :])]

    def _inside(self, old: ast.stmt, path: tuple[ast.stmt, ...]) -> Block:
        block = next(one for one in blocks_of(old) if not path or path[0] in one)
        rest = self._rest(block, path) if path else self._block(block)
        new = self._statement(old)
        if isinstance(new, Loop) and block is getattr(old, "body", None):
            if isinstance(new, ast.For):
                new.iter = _at(new.iter, _call(key_of(old), "take"))
            # A loop of one turn, so that `continue` leads on to the other items and `break` past them.
            once = ast.Tuple([ast.Tuple([], ast.Load())], ast.Load())
            return [_at(old, ast.For(ast.Tuple([], ast.Store()), once, rest, [new]))]
        if isinstance(old, ast.With):
            items = [ast.withitem(_context(item.context_expr, "take")) for item in old.items]
            return [_at(old, ast.With(items, rest))]
        if isinstance(new, ast.Try):
            if block is getattr(old, "body", None):
                new.body = rest
                return [new]
            if new.finalbody:
                return [_at(old, ast.Try(rest, [], [], new.finalbody))]
        return [_as_one(old, rest)]


def _start_of(loop: ast.For) -> ast.stmt | ast.expr:
    return loop.iter if _ITER_HAS_ITS_OWN_PLACE else loop


def _as_one(old: ast.stmt, rest: Block) -> ast.stmt:
    """The shell would show the value of a last expression that came to stand outside its block."""
    return _at(old, ast.If(ast.Constant(True), rest, []))


def _let_a_pause_pass(new: ast.Try, key: str) -> None:
    """The cell will go on inside the `try`, so neither a handler nor the `finally` may take it to have ended."""
    if new.handlers:
        passing = ast.ExceptHandler(_attribute(key, "Halted"), None, [ast.Raise()])
        new.handlers = [_at(new.handlers[0], passing), *new.handlers]
    if new.finalbody:
        is_over = ast.UnaryOp(ast.Not(), ast.Attribute(_attribute(key, "run"), "halted", ast.Load()))
        new.finalbody = [_at(new.finalbody[0], ast.If(is_over, new.finalbody, []))]


def _has_loop(path: tuple[ast.stmt, ...]) -> bool:
    return any(isinstance(one, Loop) for one in path)


def _is_arithmetic(loop: Loop) -> bool:
    """Such an inner loop is left to the safe points of the outer one: each start of a loop costs a little."""
    nodes = (node for statement in loop.body for node in ast.walk(statement))
    return not any(loops_in(loop.body)) and not any(isinstance(node, (ast.Call, ast.Await)) for node in nodes)


def _with_blocks(old: ast.stmt, change: Callable[[Block], Block]) -> ast.stmt:
    new = copy.copy(old)
    if isinstance(new, ast.Match):
        new.cases = [ast.match_case(case.pattern, case.guard, change(case.body)) for case in new.cases]
    for field in ("body", "orelse"):
        if hasattr(new, field):
            setattr(new, field, change(getattr(new, field)))
    return new


def _attribute(key: str, name: str) -> ast.expr:
    return ast.Attribute(ast.Constant(_MARK + key), name, ast.Load())


def _call(key: str, name: str, *arguments: ast.expr) -> ast.expr:
    return ast.Call(_attribute(key, name), list(arguments), [])


def _context(expression: ast.expr, name: str, *arguments: ast.expr) -> ast.expr:
    return _at(expression, _call(key_of(expression), name, *arguments))


def _at(place: ast.stmt | ast.expr | ast.ExceptHandler, node: N) -> N:
    """Gives the new nodes that place in the source."""
    for one in ast.walk(node):
        if "lineno" in one._attributes and not hasattr(one, "lineno"):
            ast.copy_location(one, place)
            if isinstance(one, ast.Attribute):  # the compiler puts a method's call on the line where its name ends
                one.end_lineno = one.lineno
                one.end_col_offset = one.col_offset
    return node


def _finds_iter_at_its_own_place() -> bool:
    """Which part of a `for` statement a traceback marks if `iter` fails. That changed in Python 3.12."""
    try:
        exec("for _ in None: pass", {})
    except TypeError as error:
        inner = error.__traceback__ and error.__traceback__.tb_next
        assert inner
        positions = list(getattr(inner.tb_frame.f_code, "co_positions", list)())
        return bool(positions and positions[inner.tb_lasti // 2][2])
    return False


_ITER_HAS_ITS_OWN_PLACE = _finds_iter_at_its_own_place()
