"""Reducers for objects of libraries that refuse pickling or lose something by it. No library is imported here."""

from __future__ import annotations

import copyreg
import functools
import importlib
import itertools
import types
import weakref
from collections import defaultdict
from collections.abc import Callable
from typing import Any

from . import arrays, log_handlers, shell_hooks, tensors, widgets
from .buffers import OUT_OF_BAND_BYTES, OutOfBand, revive_bytearray
from .bulk import arrow_strings, object_arrays
from .pickling.save_context import Call, SaveContext
from .storage.device_memory import exists, torch

Reducer = Callable[[Any, SaveContext], Any]
_PANDAS_DEPTH = 5


def reducer_for(kind: type) -> Reducer | None:
    if kind.__module__ == "torch.nn.utils.parametrize" and "__getstate__" in vars(kind):
        return _reduce_parametrized
    for base in kind.__mro__:
        package = str(base.__module__).partition(".")[0]
        if reducer := _REDUCERS.get((package, base.__name__)):
            return reducer
        if package == "pandas" and not issubclass(kind, type) and kind not in copyreg.dispatch_table:
            return _reduce_pandas
    return None


def _by_attributes(obj: object, attributes: dict[str, Any]) -> tuple[Any, ...]:
    """Reduce an object to its attributes, bypassing its own `__getstate__` and `__setstate__`."""
    return object.__new__, (type(obj),), attributes, None, None, arrays.set_vars


def _reduce_pandas(obj: Any, context: SaveContext) -> Any:
    """Frames share memory until one is written to, and a pickle forgets that. Shared again, a write would hit both."""

    def unshare(value: object, depth: int) -> None:
        if isinstance(value, arrays.numpy().ndarray):
            context.unshared[id(value)] = value
        elif depth and isinstance(value, tuple | list | dict):
            for item in value.values() if isinstance(value, dict) else value:
                unshare(item, depth - 1)

    reduced = arrow_strings.reduce_column(obj) or obj.__reduce_ex__(5)
    unshare(reduced, _PANDAS_DEPTH)
    state = reduced[2] if isinstance(reduced, tuple) and len(reduced) > 2 else None
    if isinstance(state, dict) and "_mgr" in state and context.variable not in context.without_additions:
        # The stock pickle drops an attribute that was set on a frame or a series.
        added = {name: one for name, one in vars(obj).items() if name[0] != "_" and not hasattr(type(obj), name)}
        if added:
            context.added_to.add(context.variable)
            state.update(added)
    return reduced


def _reduce_polars(data: Any, context: SaveContext) -> Any:
    """Its pieces follow the number of cores, so a set-up cell would make other bytes on another box."""
    return data.rechunk().__reduce_ex__(5)


def _reduce_arrow_buffer(buffer: Any, context: SaveContext) -> Any:
    """Each slice of a column pickles the column's whole buffer."""
    if buffer.size < OUT_OF_BAND_BYTES or not buffer.is_cpu:
        return NotImplemented
    content = Call(revive_bytearray, OutOfBand.of(memoryview(buffer).cast("B")))
    shared = context.arrow_buffers.setdefault((buffer.address, buffer.size), content)
    return importlib.import_module("pyarrow").py_buffer, (shared,)


def _reduce_mapped_table(table: Any, context: SaveContext) -> Any:
    try:
        file = context.files.find(table.path, context.variable)
    except FileNotFoundError:  # the mapping outlived its file
        return importlib.import_module("datasets.table").InMemoryTable, (table.table,)
    return object.__new__, (type(table),), {**table.__getstate__(), "path": file}


def _reduce_optimizer(optimizer: Any, context: SaveContext) -> Any:
    """The stock pickle keeps three attributes, which breaks LBFGS and most optimizers written in a cell."""
    if type(optimizer).__getstate__ is not torch().optim.Optimizer.__getstate__:
        return NotImplemented
    attributes = dict(vars(optimizer))
    if scheduled := hasattr(attributes.get("step"), "_wrapped_by_lr_sched"):
        del attributes["step"]
    return object.__new__, (type(optimizer),), (attributes, scheduled), None, None, fill_optimizer


def fill_optimizer(optimizer: Any, state: tuple[dict[str, Any], bool]) -> None:
    attributes, scheduled = state
    optimizer.__setstate__(attributes)
    if not scheduled:
        return
    reference = weakref.ref(optimizer)

    @functools.wraps(type(optimizer).step)
    def step(*arguments: Any, **options: Any) -> Any:
        """A scheduler warns unless it is told of each step."""
        target: Any = reference()
        target._opt_called = True
        return type(target).step(target, *arguments, **options)

    vars(step)["_wrapped_by_lr_sched"] = True
    optimizer.step = step


def _reduce_parametrized(module: Any, context: SaveContext) -> Any:
    """`weight_norm` and its kin give a module a class of its own, which refuses only because pickle cannot name it."""
    return object.__new__, (type(module),), torch().nn.Module.__getstate__(module)


def _reduce_scaler(scaler: Any, context: SaveContext) -> Any:
    """It refuses between `step` and `update`. What it notes there is keyed by ids, and is dropped."""
    if not hasattr(scaler, "_per_optimizer_states"):
        return NotImplemented
    fresh: dict[int, Any] = defaultdict(scaler._per_optimizer_states.default_factory)
    return _by_attributes(scaler, {**vars(scaler), "_per_optimizer_states": fresh})


def _reduce_loader(loader: Any, context: SaveContext) -> Any:
    """Persistent workers start again at the next epoch."""
    if vars(loader).get("_iterator") is None:
        return NotImplemented
    return _by_attributes(loader, {**vars(loader), "_iterator": None})


def _reduce_generator(generator: Any, context: SaveContext) -> Any:
    """`torch.manual_seed` returns the global one."""
    return (getattr, (torch(), "default_generator")) if generator is torch().default_generator else NotImplemented


def reduce_compiled_function(function: types.FunctionType) -> tuple[Any, ...] | None:
    """What `torch.compile` returned is made again by the context that made it."""
    if function.__globals__.get("__name__") != "torch._dynamo.eval_frame":
        return None
    cells = dict(zip(function.__code__.co_freevars, function.__closure__ or (), strict=True))
    original = vars(function).get("_torchdynamo_orig_callable")
    return (cells["self"].cell_contents, (original,)) if original and "self" in cells else None


def _reduce_callbacks(registry: Any, context: SaveContext) -> Any:
    """Matplotlib reads this counter by advancing it, so that an unchanged figure would never pickle the same."""
    reduced = registry.__reduce_ex__(5)
    count = reduced[2].get("_cid_gen")
    if isinstance(count, int):
        registry._cid_gen = itertools.count(count)
    return reduced


def _reduce_figure(figure: Any, context: SaveContext) -> Any:
    """A result's copy must not become pyplot's current figure, which the next plot would draw on."""
    if not context.is_result:
        return NotImplemented
    reduced = figure.__reduce_ex__(5)
    reduced[2].pop("_restore_to_pylab", None)
    return reduced


def _reduce_plainly(obj: object, context: SaveContext) -> Any:
    return _by_attributes(obj, vars(obj))


def _reduce_accelerate_state(state: Any, context: SaveContext) -> Any:
    """All instances of such a class share one dict, and Accelerate makes new instances to read it."""
    kinds = {type(state): None}
    if type(state).__name__ == "AcceleratorState":
        kinds[importlib.import_module("accelerate.state").PartialState] = None
    # The loaders that are being iterated are a matter of the process that runs the loop.
    shared = {kind: {**kind._shared_state, "_dataloader_references_ref": None} for kind in kinds if kind._shared_state}
    return revive_accelerate_state, (type(state),), shared, None, None, fill_accelerate_state


def revive_accelerate_state(kind: Any) -> object:
    state = object.__new__(kind)
    state.__dict__ = kind._shared_state
    return state


def fill_accelerate_state(state: object, shared: dict[Any, dict[str, Any]]) -> None:
    for kind, saved in shared.items():
        del saved["_dataloader_references_ref"]
        if kind.__name__ == "GradientState":
            kind()
        if "device" in saved and not exists(saved["device"]):
            saved["device"] = torch().device("cpu")
        kind._shared_state.update(saved)


_REDUCERS: dict[tuple[str, str], Reducer] = {
    ("accelerate", "AcceleratorState"): _reduce_accelerate_state,
    ("accelerate", "ConvertOutputsToFp32"): _reduce_plainly,
    ("accelerate", "GradientState"): _reduce_accelerate_state,
    ("accelerate", "PartialState"): _reduce_accelerate_state,
    ("datasets", "MemoryMappedTable"): _reduce_mapped_table,
    ("IPython", "BaseFormatter"): shell_hooks.reduce_formatter,
    ("IPython", "InteractiveShell"): shell_hooks.reduce_shell,
    ("ipywidgets", "Widget"): widgets.reduce_widget,
    ("logging", "Handler"): log_handlers.reduce_handler,
    ("matplotlib", "CallbackRegistry"): _reduce_callbacks,
    ("matplotlib", "Figure"): _reduce_figure,
    ("numpy", "ndarray"): object_arrays.reduce_any_array,
    ("polars", "DataFrame"): _reduce_polars,
    ("polars", "Series"): _reduce_polars,
    ("pyarrow", "Buffer"): _reduce_arrow_buffer,
    ("torch", "DataLoader"): _reduce_loader,
    ("torch", "Generator"): _reduce_generator,
    ("torch", "GradScaler"): _reduce_scaler,
    ("torch", "Optimizer"): _reduce_optimizer,
    ("torch", "Tensor"): tensors.reduce_tensor,
    ("torch", "TypedStorage"): tensors.reduce_typed_storage,
    ("torch", "UntypedStorage"): tensors.reduce_storage,
}
