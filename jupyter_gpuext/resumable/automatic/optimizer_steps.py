"""The safe point of a loop inside a function: after a step of a PyTorch optimizer."""

from __future__ import annotations

import collections
import os
import sys
import time
import traceback
import types
import weakref
from typing import Any

from . import safe_points
from .safe_points import SafePoints
from .sites import Point

#: The variable that gets the models and optimizers which only a function's locals hold.
LOCALS = "saved_locals"
#: A cell whose last step is longer ago is taken to have finished its training.
RECENT_S = 30
SPREAD = (
    "This training runs in several processes, so its progress is not saved, and is lost if the box is. "
    "Have it write checkpoints into the project's folder, and start from the newest."
)


class _Steps:
    def __init__(self, points: SafePoints) -> None:
        self.point = Point(is_hopeless=True)
        self.counts = collections.Counter[int]()
        self.last_at = time.monotonic()
        points.points.append(self.point)
        points.signs.append(lambda: time.monotonic() - self.last_at < RECENT_S)


_steps = weakref.WeakKeyDictionary[SafePoints, _Steps]()


def install(module: types.ModuleType) -> None:
    module.register_optimizer_step_post_hook(_after_step)


def _after_step(optimizer: Any, *_: object) -> None:
    __tracebackhide__ = True
    if sys.modules["torch"].compiler.is_compiling():
        return
    points = safe_points.current()
    if not points:
        _tell_if_spread()
    if not points or points.is_training or not points.is_on:
        return
    steps = _steps.get(points) or _steps.setdefault(points, _Steps(points))
    points.optimizer_steps += 1
    steps.counts[id(optimizer)] += 1
    steps.last_at = time.monotonic()
    if steps.point.is_due:
        namespace = points.host.namespace
        points.offer(
            steps.point,
            lambda: f"step {steps.counts[id(optimizer)]:,}{describe_locals(namespace)}",
            lambda: _why(namespace, points),
            also=lambda: locals_to_save(namespace),
        )


def _tell_if_spread() -> None:
    """From the first of the processes that a launcher has forked, as Accelerate's and Lightning's do."""
    points = safe_points.running
    if points and points.is_on and points.run.owner[0] != os.getpid():
        ranks = sys.modules["torch"].distributed
        if ranks.is_available() and ranks.is_initialized() and ranks.get_rank() == 0:
            points.run.tell(SPREAD)


def _why(namespace: dict[str, Any], points: SafePoints) -> str:
    functions = [frame.f_code.co_name for frame in _frames_of_the_cell(namespace)[:-1] if _is_the_users(frame)]
    if functions:
        return f"its loop is inside {functions[0]}()"
    return points.last_obstacle or "it was saved in the middle of an item"


def locals_to_save(namespace: dict[str, Any]) -> dict[str, Any]:
    torch = sys.modules.get("torch")
    kinds = [torch.nn.Module, torch.optim.Optimizer, torch.optim.lr_scheduler.LRScheduler] if torch else []
    kinds += [torch.nn.Parameter] if torch else []
    kinds += [keras.Model] if (keras := sys.modules.get("keras")) else []
    known = {id(value) for name, value in list(namespace.items()) if name != LOCALS}
    found = {}
    for frame in reversed(_frames_of_the_cell(namespace)[:-1]):
        variables = dict(frame.f_locals) if _is_the_users(frame) else {}
        if "self" in variables and not isinstance(variables["self"], tuple(kinds)):
            variables |= getattr(variables["self"], "__dict__", {})
        for name, value in variables.items():
            is_weight = torch and isinstance(value, torch.Tensor) and value.requires_grad and value.is_leaf
            if (is_weight or isinstance(value, tuple(kinds))) and id(value) not in known:
                known.add(id(value))
                found[name] = value
    return {LOCALS: found} if found else {}


def describe_locals(namespace: dict[str, Any]) -> str:
    names = locals_to_save(namespace).get(LOCALS)
    return f", with {', '.join(names)} in the dict `{LOCALS}`" if names else ""


def _frames_of_the_cell(namespace: dict[str, Any]) -> list[types.FrameType]:
    """Innermost first, up to the cell's own."""
    frames = []
    for frame, _ in traceback.walk_stack(sys._getframe()):
        frames.append(frame)
        if frame.f_globals is namespace and frame.f_code.co_name == "<module>":
            break
    return frames


def _is_the_users(frame: types.FrameType) -> bool:
    is_ours = str(frame.f_globals.get("__name__")).startswith("jupyter_gpuext.")
    is_pythons = str(frame.f_globals.get("__name__")).partition(".")[0] in sys.stdlib_module_names
    return not (is_ours or is_pythons or "-packages/" in frame.f_code.co_filename)
