"""Connects a kernel's shell to the safe points of each cell that it runs."""

from __future__ import annotations

import ast
import contextlib
import functools
import importlib
import re
import sys
import threading
import time
import types
from dataclasses import replace
from typing import Any

from ...checkpoint.storage.manifest import Loop
from ...model.errors import GpuextError
from .. import cell_names
from ..host import LOOK_S, Run
from . import optimizer_steps, rewrite, safe_points, trackers
from .after_import import AfterImport
from .cell_source import loops_in, without_magics
from .plain_loops import PlainLoops
from .safe_points import CellHost, SafePoints

#: Each `elif` lies inside the one before, and a longer chain would overflow the stack.
MOST_BRANCHES = 200
_WORDS = re.compile(r"\w+")
_CALLS = re.compile(r"\.(train|fit)\(")
_LIBRARIES = {"transformers", "lightning", "pytorch_lightning", "keras", "trl", "sentence_transformers"}
#: Each library's module that holds its training call, and ours for it.
_TRAINERS = {
    "transformers.trainer": "huggingface",
    "lightning.pytorch.trainer.trainer": "lightning",
    "pytorch_lightning.trainer.trainer": "lightning",
    "keras.src.models.model": "keras",
}


class AutomaticSaves:
    """One for a kernel."""

    def __init__(self, shell: Any, cell_host: CellHost) -> None:
        self._shell = shell
        self._host = cell_host
        self._loops: PlainLoops | None = None
        #: How many trees the shell parses before that of the cell's body. None once that is done.
        self._trees_to_pass: int | None = None
        self._is_running = threading.Event()

    def install(self) -> None:
        shell = self._shell
        transform = shell.transform_ast
        saves = self

        class Compiler(type(shell.compile)):  # type: ignore[misc]
            def __call__(self, *arguments: Any, **options: Any) -> Any:
                __tracebackhide__ = True
                code = super().__call__(*arguments, **options)
                return rewrite.with_objects(code, saves._loops.objects) if saves._loops and code else code

        def transform_ast(tree: Any) -> Any:
            """After the user's own transformers, which so see the user's code."""
            __tracebackhide__ = True
            tree = transform(tree)
            return self._with_safe_points(tree) if isinstance(shell.compile, Compiler) else tree

        shell.compile.__class__ = Compiler
        shell.transform_ast = transform_ast
        actions = {name: functools.partial(_adapt, ours) for name, ours in _TRAINERS.items()}
        AfterImport({**actions, "torch.optim.optimizer": optimizer_steps.install}).install()
        threading.Thread(target=self._tick, name="gpuext-safe-points", daemon=True).start()

    def begin(self, run: Run, code: str, mode: str) -> None:
        """`mode` is "paced", "asked" or "never"."""
        points = SafePoints(run, self._host, is_on=mode != "never", is_paced=mode == "paced")
        body, magics = without_magics(code)
        has_loop = "for" in body or "while" in body
        if points.is_on and (has_loop or "(" in body):
            self._prepare(points, body)
            self._trees_to_pass = magics if has_loop else None
        safe_points.running = points
        self._is_running.set()

    def end(self) -> None:
        points = safe_points.running
        if points and points.interrupted:
            points.run.tell(
                f"This cell ended before it got back to its training. Run `%gpu restore {points.interrupted.id}` "
                "and then the unchanged cell to try again."
            )
        if points:  # its sites refer back to it, and the collector may come late
            points.points.clear()
            points.signs.clear()
        self._is_running.clear()
        safe_points.running = None
        self._loops = None
        self._trees_to_pass = None

    def _prepare(self, points: SafePoints, body: str) -> None:
        """A training goes on from the variables that its cell began with, or from the last save of a loop around it."""
        run = points.run
        saved = None
        with contextlib.suppress(GpuextError):  # code that an editor runs is no cell to the agent
            saved = run.saved
        if saved and saved.loop:
            if not saved.loop.is_automatic:
                return
            run.is_automatic = True
            points.interrupted = saved if saved.loop.files else None
            if not saved.loop.site:
                self._host.restore(saved)
                trackers.reopen(saved.loop.open_runs)
                points.base = replace(saved, loop=None, midway=None), saved.loop
            return
        points.runs_at_start = trackers.open_runs()
        if _may_train(body, self._host.namespace):
            start = self._host.saved_start() or self._host.save_start()
            points.base = start, Loop("", "", "", open_runs=points.runs_at_start)

    def _with_safe_points(self, tree: Any) -> Any:
        points = safe_points.current()
        if self._trees_to_pass is None or not points:
            return tree
        self._trees_to_pass -= 1
        if self._trees_to_pass >= 0:
            return tree
        self._trees_to_pass = None
        saved = points.run.saved if points.run.is_automatic else None
        site = saved.loop.site if saved and saved.loop else None
        if not isinstance(tree, ast.Module) or not (site or _can_be_rewritten(tree)):
            return tree
        self._loops = PlainLoops(tree.body, points)
        return ast.Module(self._loops.statements(site), tree.type_ignores)

    def _tick(self) -> None:
        while self._is_running.wait():
            time.sleep(LOOK_S)
            with contextlib.suppress(Exception):  # the cell has just ended, and the next one needs this thread
                if safe_points.running:
                    safe_points.running.tick(time.monotonic())


def _can_be_rewritten(tree: ast.Module) -> bool:
    """Loops are told apart by their places, which those that a transformer has made may share."""
    if sum(isinstance(node, ast.If) for node in ast.walk(tree)) > MOST_BRANCHES:
        return False
    keys = [rewrite.key_of(loop) for loop in loops_in(tree.body)]
    return 0 < len(keys) == len(set(keys))


def _may_train(code: str, namespace: dict[str, Any]) -> bool:
    """Such a cell waits for the checkpoint of the one before, so `model.train()` alone must not count."""
    words = set(_WORDS.findall(code))
    libraries = _LIBRARIES & (words | sys.modules.keys())
    if not libraries:
        return False
    inside = cell_names.mentioned_by(words, namespace)
    calls = {*_CALLS.findall(code), *inside}
    names = words | inside
    names |= {kind.__name__ for name in names & namespace.keys() for kind in type(namespace[name]).__mro__}
    has_trainer = any("trainer" in name.lower() for name in names)
    return ("fit" in calls and (has_trainer or "keras" in libraries)) or ("train" in calls and has_trainer)


def _adapt(ours: str, module: types.ModuleType) -> None:
    importlib.import_module(f"jupyter_gpuext.resumable.trainers.{ours}").install(module)
