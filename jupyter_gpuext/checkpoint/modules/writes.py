"""Reads code for the places that it writes to, such as `config.RATE` in `config.RATE = 3`."""

from __future__ import annotations

import ast
import contextlib
import os
import pickle
import re
import warnings
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

_MUTATORS = {"append", "extend", "insert", "add", "update", "setdefault", "pop", "remove", "discard", "clear", "sort"}
_Function = ast.FunctionDef | ast.AsyncFunctionDef | ast.Lambda
_BRANCHES = (ast.If, ast.For, ast.While, ast.Try, ast.Match, ast.FunctionDef, ast.AsyncFunctionDef, ast.Lambda)
#: In place of a function's name: code that has run, and the calls that an import makes.
TOP = "<top>"
AT_IMPORT = "<import>"
#: It mentions those whose call leaves code behind: classes, and functions with others inside.
OUTLIVES = "<outlives>"
#: Mentioned by code that may call anything.
ANY = "<any>"
#: In place of a name that is computed, as in `setattr(config, key, value)`.
SOME_NAME = "*"


class Step(NamedTuple):
    """`.key` or `[key]`."""

    key: object
    is_item: bool = False


class Target(NamedTuple):
    """A name, and the steps from it to what is assigned, deleted or changed in place."""

    root: str
    steps: tuple[Step, ...]
    in_place: bool = False
    is_deleted: bool = False
    #: The function that does it.
    within: str = TOP
    #: A cell does it, outside any branch or function.
    is_sure: bool = False


@dataclass
class Writes:
    """What some code may change, whether or not that part of it has run."""

    #: A bound name, its module, and the attribute of that module, or "" for the module itself.
    imports: set[tuple[str, str, str]] = field(default_factory=set)
    targets: set[Target] = field(default_factory=set)
    #: By function or class, the names in it.
    mentions: dict[str, set[str]] = field(default_factory=lambda: defaultdict(set))
    #: Of a module: the globals that start as a literal, and each method that changes `self`, with its class.
    literals: set[str] = field(default_factory=set)
    changers: set[tuple[str, str]] = field(default_factory=set)

    def as_lists(self, secrets: Sequence[bytes]) -> list[list[Any]]:
        """Of cells, in an order that is the same in each process, and without what holds a secret."""
        lists: list[list[Any]] = [sorted(one, key=repr) for one in (self.imports, self.targets)]
        lists.append([" ".join([within, *sorted(names)]) for within, names in sorted(self.mentions.items())])
        for secret in secrets:
            lists[:2] = [[one for one in items if secret not in pickle.dumps(one)] for items in lists[:2]]
            lists[2] = [line.replace(os.fsdecode(secret), "?") for line in lists[2]]
        return lists

    @classmethod
    def from_lists(cls, imports: list[Any], targets: list[Any], mentions: list[str]) -> Writes:
        return cls(set(imports), set(targets), {within: set(names) for within, *names in map(str.split, mentions)})

    def add(self, other: Writes) -> None:
        self.imports |= other.imports
        self.targets |= other.targets
        for within, names in other.mentions.items():
            self.mentions[within] |= names


def of_cell(source: str, as_python: Callable[[str], str]) -> Writes:
    reader = _Reader(as_python)
    reader.read(source)
    return reader.writes


def of_functions(source: bytes) -> Writes:
    """A module's other statements run again when it is imported."""
    reader = _Reader(None)
    reader.read(source)
    return reader.writes


class _Reader(ast.NodeVisitor):
    def __init__(self, as_python: Callable[[str], str] | None) -> None:
        self.writes = Writes()
        self._as_python = as_python
        self._counts = as_python is not None
        self._locals: set[str] = set()
        self._globals: set[str] = set()
        self._within = TOP
        self._class = ""
        self._branches = 0
        #: The function of the call that an import makes.
        self._called: ast.AST | None = None

    def read(self, source: str | bytes) -> None:
        with contextlib.suppress(Exception), warnings.catch_warnings():  # what does not compile has not run
            warnings.simplefilter("ignore")
            self.visit(ast.parse(self._as_python(source) if self._as_python and isinstance(source, str) else source))

    def visit(self, node: ast.AST) -> None:
        is_branch = isinstance(node, _BRANCHES)
        self._branches += is_branch
        super().visit(node)
        self._branches -= is_branch

    def visit_Module(self, node: ast.Module) -> None:
        body = [one for one in node.body if self._as_python or not _is_for_a_script(one)]
        if not self._as_python:
            literal = [one for one in body if isinstance(one, ast.Assign | ast.AnnAssign) and _is_literal(one.value)]
            computed = set(_bound_by(list(set(body) - set(literal))))
            self.writes.literals = set(_bound_by(list(literal))) - computed
        for statement in body:
            self.visit(statement)

    def visit_ClassDef(self, node: ast.ClassDef) -> None:
        if self._within != TOP:
            self.generic_visit(node)
            return
        self._mention(node.name, within=OUTLIVES)
        if any("dataclass" not in ast.unparse(one) for one in node.decorator_list):  # it may be in a registry
            self._mention(node.name)
        for one in node.body:
            # A library may call those of a subclass, and Python those such as `__call__`.
            if isinstance(one, ast.FunctionDef | ast.AsyncFunctionDef) and (node.bases or one.name.startswith("__")):
                self._mention(f"{node.name}.{one.name}", within=node.name)
        outer = self._class
        self._class = node.name
        self.generic_visit(node)
        self._class = outer

    def visit_Import(self, node: ast.Import) -> None:
        for alias in node.names:
            top = alias.name.partition(".")[0]
            self.writes.imports.add((alias.asname or top, alias.name if alias.asname else top, ""))

    def visit_ImportFrom(self, node: ast.ImportFrom) -> None:
        for alias in node.names:
            if alias.asname:
                self._mention(alias.name, within=alias.asname)
        if node.module and not node.level:
            self.writes.imports.update((alias.asname or alias.name, node.module, alias.name) for alias in node.names)

    def _visit_function(self, node: _Function) -> None:
        outer = self._locals, self._globals, self._counts, self._within
        inside = list(ast.walk(node))
        self._globals = {name for one in inside if isinstance(one, ast.Global) for name in one.names}
        bound = {one.id for one in inside if isinstance(one, ast.Name) and isinstance(one.ctx, ast.Store)}
        bound |= {one.arg for one in inside if isinstance(one, ast.arg)}
        self._locals = (self._locals | bound) - self._globals
        self._counts = True
        if self._within != TOP:
            self._mention(self._within, within=OUTLIVES)
        elif not isinstance(node, ast.Lambda):
            self._within = f"{self._class}.{node.name}" if self._class else node.name
            if not node.name.startswith("__") or not self._class:
                self._mention(self._within, within=node.name)
            if not {ast.unparse(one) for one in node.decorator_list} <= {"classmethod", "staticmethod"}:
                self._mention(self._within, within=self._class or TOP)  # it may be called by another name
        self.generic_visit(node)
        self._locals, self._globals, self._counts, self._within = outer

    visit_FunctionDef = visit_AsyncFunctionDef = visit_Lambda = _visit_function

    def visit_Name(self, node: ast.Name) -> None:
        if isinstance(node.ctx, ast.Load):
            self._mention(node.id, within=AT_IMPORT if node is self._called else None)
        elif node.id in self._globals:
            self._note(node)

    def _visit_place(self, node: ast.Attribute | ast.Subscript) -> None:
        if not isinstance(node.ctx, ast.Load):
            self._note(node, is_deleted=isinstance(node.ctx, ast.Del))
        elif isinstance(node, ast.Attribute):
            self._mention(node.attr, within=AT_IMPORT if node is self._called else None)
        self.generic_visit(node)

    visit_Attribute = visit_Subscript = _visit_place

    def visit_Call(self, node: ast.Call) -> None:
        name = node.func.attr if isinstance(node.func, ast.Attribute) else getattr(node.func, "id", "")
        texts = [one.value if isinstance(one, ast.Constant) else None for one in node.args]
        if isinstance(node.func, ast.Attribute) and name in _MUTATORS:
            self._note(node.func.value, in_place=True)
        elif name in ("setattr", "delattr") and texts[1:] and isinstance(texts[1], str):
            self._note(ast.Attribute(node.args[0], texts[1]), is_deleted=name == "delattr")
        elif name == "setattr" and node.args:
            self._note(ast.Attribute(node.args[0], SOME_NAME))
        elif name in ("run_cell_magic", "run_line_magic") and texts and isinstance(texts[-1], str):
            self.read(texts[-1])  # as under `%%time`
            self._mention(*([ANY] if texts[0] == "run" else re.findall(r"(\w+)\(", texts[-1])))
        elif name == "getattr" and texts[1:] and isinstance(texts[1], str):
            self._mention(texts[1])
        self._called = None if self._counts else node.func
        self.generic_visit(node)

    def _mention(self, *names: str, within: str | None = None) -> None:
        self.writes.mentions[within or self._within].update(names)

    def _note(self, node: ast.expr, *, in_place: bool = False, is_deleted: bool = False) -> None:
        steps: tuple[Step, ...] = ()
        while isinstance(node, ast.Attribute | ast.Subscript):
            if isinstance(node, ast.Attribute):
                steps = (Step(node.attr), *steps)
            elif isinstance(node.slice, ast.Constant):
                steps = (Step(node.slice.value, is_item=True), *steps)
            else:  # any item
                steps = ()
                in_place = True
                is_deleted = False
            node = node.value
        if isinstance(node, ast.Call) and getattr(node.func, "id", "") in ("vars", "globals"):
            self._note(ast.Attribute(node.args[0], SOME_NAME) if node.args else ast.Name(SOME_NAME))
        if not self._counts or not isinstance(node, ast.Name):
            return
        if node.id == "self" and self._class and not self._within.endswith(("__init__", "__post_init__")):
            self.writes.changers.add((self._within, self._class))
        root = self._class if node.id == "cls" and self._class else node.id
        if root not in self._locals:
            self.writes.targets.add(Target(root, steps, in_place, is_deleted, self._within, not self._branches))


def _is_for_a_script(statement: ast.stmt) -> bool:
    is_test = isinstance(statement, ast.If) and not statement.orelse
    return is_test and ast.unparse(statement.test) == "__name__ == '__main__'"  # type: ignore[attr-defined]


def _is_literal(node: ast.expr | None) -> bool:
    return not node or not any(isinstance(one, ast.Name) for one in ast.walk(node))


def _bound_by(nodes: list[ast.AST]) -> Iterator[str]:
    """The globals that these statements assign, or assign into."""
    while nodes:
        node = nodes.pop()
        if isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store):
            yield node.id
        elif isinstance(node, ast.Attribute | ast.Subscript) and isinstance(node.ctx, ast.Store):
            yield from (one.id for one in ast.walk(node.value) if isinstance(one, ast.Name))
        elif not isinstance(node, _Function | ast.ClassDef):
            nodes += ast.iter_child_nodes(node)
