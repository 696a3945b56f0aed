"""`Model.fit` of Keras 3. It goes on from the start of an epoch."""

from __future__ import annotations

import contextlib
import functools
import importlib
import inspect
import pickle
import sys
import traceback
import types
from pathlib import Path
from typing import Any

from .. import counters, randomness
from ..automatic import obstacles
from . import samples
from .side_state import SideState
from .training import Training, replaced, training

#: Each epoch of these follows from a counter and the random states.
_REPEATABLE = ("ArrayDataAdapter", "TorchDataLoaderAdapter", "PyDatasetAdapter")
_STATEFUL = ("History", "EarlyStopping", "ReduceLROnPlateau", "ModelCheckpoint", "SwapEMAWeights")


def install(module: types.ModuleType) -> None:
    original = module.Model.fit
    signature = inspect.signature(original)

    @functools.wraps(original)
    def fit(self: Any, *arguments: Any, **options: Any) -> Any:
        __tracebackhide__ = True
        with contextlib.ExitStack() as stack:
            call = None
            with contextlib.suppress(TypeError):  # the library says what is wrong
                call = signature.bind(self, *arguments, **options)
            given = (call.arguments.get("callbacks") or []) if call else None
            one = stack.enter_context(training()) if _is_simple(given) else None
            if not call or not one:
                return original(self, *arguments, **options)
            assert given is not None
            call.arguments["callbacks"] = [_Follower(self, one, given, stack).callback(), *given]
            return original(*call.args, **call.kwargs)

    module.Model.fit = fit


def _is_simple(callbacks: Any) -> bool:
    is_list = isinstance(callbacks, (list, tuple))
    return is_list and all(type(one).__name__ not in ("BackupAndRestore", "list", "tuple") for one in callbacks)


class _Follower:
    """Follows one training, as the first of its callbacks."""

    def __init__(self, model: Any, one: Training, callbacks: Any, stack: contextlib.ExitStack) -> None:
        self._model = model
        self._training = one
        self._callbacks = callbacks
        self._stack = stack
        self._step = one.add_point()
        self._epoch = 0
        self._batches: Any = None
        self._side: SideState | None = None

    def callback(self) -> Any:
        base: Any = importlib.import_module("keras").callbacks.Callback
        follower = self

        class Following(base):  # type: ignore[misc]
            async_safe = False

            def on_train_begin(self, logs: object = None) -> None:
                follower.on_train_begin()

            def on_epoch_begin(self, epoch: int, logs: object = None) -> None:
                __tracebackhide__ = True
                follower.on_epoch_begin(epoch)

            def on_train_batch_begin(self, batch: int, logs: object = None) -> None:
                __tracebackhide__ = True
                follower.on_batch(batch)

        return Following()

    def on_train_begin(self) -> None:
        frames = (frame for frame, _ in traceback.walk_stack(sys._getframe()) if frame.f_code.co_name == "fit")
        variables = next((found for frame in frames if "epoch_iterator" in (found := frame.f_locals)), {})
        self._batches = variables.get("epoch_iterator")
        one = self._training
        one.recall(samples.of_data([variables.get("x"), variables.get("y")]))
        if one.folder:
            self._stack.enter_context(replaced(self._model, _initial_epoch=one.notes["epoch"]))
            for logger in (one for one in self._callbacks if type(one).__name__ == "CSVLogger"):
                self._stack.enter_context(replaced(logger, append=True))

    def on_epoch_begin(self, epoch: int) -> None:
        __tracebackhide__ = True
        one = self._training
        model = self._model
        self._epoch = epoch
        if not self._side:
            kinds = {one: {kind.__name__ for kind in type(one).__mro__} for one in [*self._callbacks, model.history]}
            stateful = [callback for callback, names in kinds.items() if not names.isdisjoint(_STATEFUL)]
            holders = [*self._callbacks, *self._sources()[1:]]
            self._side = SideState(holders, stateful, [model, model.optimizer], one.namespace)
        elif one.point.is_due:
            one.offer(f"epoch {epoch + 1}", self._write, self._obstacle)
        if one.folder:
            self._go_on(one.folder)

    def on_batch(self, batch: int) -> None:
        __tracebackhide__ = True
        if self._step.is_due:
            why = self._obstacle()
            self._training.point.was_blocked = why is not None
            if sync := getattr(self._model, "jax_state_sync", None):
                sync()
            place = f"step {batch:,} of epoch {self._epoch + 1}"
            self._training.offer_midway(self._step, place, why or "Keras goes on only from the start of an epoch")

    def _sources(self) -> list[Any]:
        """The adapter, and the user's loader or dataset inside it."""
        adapter = getattr(self._batches, "data_adapter", None)
        return [adapter, getattr(adapter, "py_dataset", None) or getattr(adapter, "_dataloader", None)]

    def _generators(self) -> randomness.Generators:
        return randomness.find({"source": self._sources()[1]})

    def _obstacle(self) -> str | None:
        adapter, source = self._sources()
        if (
            type(adapter).__name__ not in _REPEATABLE
            or self._batches.steps_per_epoch
            or getattr(source, "workers", 1) > 1
        ):
            return "the place in its data is not known"
        return obstacles.find({"x": source}, ())

    def _variables(self) -> list[Any]:
        model = self._model
        if model.optimizer and not model.optimizer.built:
            model.optimizer.build(model.trainable_variables)
        seeds = importlib.import_module("keras.src.backend.common.global_state")
        shared = seeds.get_global_attribute("global_seed_generator")
        return [
            *model.variables,
            *(model.optimizer.variables if model.optimizer else []),
            *([shared.state] if shared else []),
        ]

    def _write(self, folder: Path) -> dict[str, Any]:
        assert self._side
        now = randomness.snapshot(self._generators())
        variables = self._variables()
        to_numpy = importlib.import_module("keras").ops.convert_to_numpy
        for number, variable in enumerate(variables):  # a file each, so that a frozen one is stored once
            (folder / str(number)).write_bytes(pickle.dumps(to_numpy(variable), 5))
        counted = [counters.read(one) for one in self._sources()]
        return {
            "now": now,
            "epoch": self._epoch,
            "count": len(variables),
            "counted": counted,
            "side": self._side.dump(),
        }

    def _go_on(self, folder: Path) -> None:
        notes = self._training.notes
        assert self._side
        if not self._model.built or len(self._variables()) < notes["count"]:
            self._build()
        for number, variable in enumerate(self._variables()[: notes["count"]]):
            variable.assign(pickle.loads((folder / str(number)).read_bytes()))
        for source, counted in zip(self._sources(), notes["counted"], strict=True):
            counters.write(source, counted)
        self._side.load(notes["side"], self._training.tell)
        randomness.put_back(notes["now"], self._generators())
        self._training.note_resumed()

    def _build(self) -> None:
        """What the first step would have made."""
        if not self._model.built:
            self._model._symbolic_build(data_batch=next(iter(self._sources()[0].get_numpy_iterator())))
        if len(self._variables()) < self._training.notes["count"]:
            importlib.import_module("keras.src.random.seed_generator").global_seed_generator()
