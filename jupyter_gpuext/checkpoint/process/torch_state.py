"""PyTorch's random states and global settings."""

from __future__ import annotations

import contextlib
import importlib
import sys
from collections.abc import Callable
from typing import Any

from ..storage.device_memory import exists, memory_of

_ATTENTION = ("flash", "mem_efficient", "math")
#: How to read each setting, and how to change it.
_SETTINGS: dict[str, tuple[Callable[[Any], Any], Callable[[Any, Any], Any]]] = {
    "dtype": (
        lambda torch: str(torch.get_default_dtype()).removeprefix("torch."),
        lambda torch, name: torch.set_default_dtype(getattr(torch, name)),
    ),
    "matmul_precision": (
        lambda torch: torch.get_float32_matmul_precision(),
        lambda torch, value: torch.set_float32_matmul_precision(value),
    ),
    "deterministic": (
        lambda torch: torch.get_deterministic_debug_mode(),
        lambda torch, value: torch.set_deterministic_debug_mode(value),
    ),
    "cudnn_benchmark": (
        lambda torch: torch.backends.cudnn.benchmark,
        lambda torch, value: setattr(torch.backends.cudnn, "benchmark", value),
    ),
    "cudnn_deterministic": (
        lambda torch: torch.backends.cudnn.deterministic,
        lambda torch, value: setattr(torch.backends.cudnn, "deterministic", value),
    ),
    "cudnn_tf32": (
        lambda torch: torch.backends.cudnn.allow_tf32,
        lambda torch, value: setattr(torch.backends.cudnn, "allow_tf32", value),
    ),
    "next_hook": (  # or a new hook would take the place of a saved one with its number
        lambda torch: torch.utils.hooks.RemovableHandle.next_id,
        lambda torch, saved: setattr(
            handle := torch.utils.hooks.RemovableHandle, "next_id", max(handle.next_id, saved)
        ),
    ),
    "gradients": (
        lambda torch: torch.is_grad_enabled(),
        lambda torch, value: torch.set_grad_enabled(value),
    ),
    "anomalies": (
        lambda torch: (torch.is_anomaly_enabled(), torch.is_anomaly_check_nan_enabled()),
        lambda torch, flags: torch.set_anomaly_enabled(*flags),
    ),
    "attention": (
        lambda torch: [name for name in _ATTENTION if not getattr(torch.backends.cuda, f"{name}_sdp_enabled")()],
        lambda torch, off: [getattr(torch.backends.cuda, f"enable_{name}_sdp")(name not in off) for name in _ATTENTION],
    ),
    "device": (
        lambda torch: _default_device(torch),
        lambda torch, name: torch.set_default_device(name if name and exists(torch.device(name)) else None),
    ),
    "gpu": (
        lambda torch: torch.cuda.current_device() if torch.cuda.is_initialized() else 0,
        lambda torch, index: torch.cuda.set_device(index),
    ),
}
#: In the middle of a cell, these may be the doing of a `with` block, which nothing would end after a restore.
_SCOPED = ("gradients", "anomalies", "attention", "device", "gpu")


def capture(in_cell: bool) -> dict[str, Any]:
    """Plain values only, so that they load where there is no PyTorch. Neither it nor CUDA is started for this."""
    state: dict[str, Any] = {}
    if torch := sys.modules.get("torch"):
        with contextlib.suppress(Exception):  # it may be half imported, or CUDA may have failed
            state["random"] = _bytes(torch.get_rng_state())
            if torch.cuda.is_initialized():
                state["cuda_random"] = [_bytes(one) for one in torch.cuda.get_rng_state_all()]
        for name, (read, _) in _SETTINGS.items():
            with contextlib.suppress(Exception):
                if not (in_cell and name in _SCOPED):
                    state[name] = read(torch)
    return state


def restore(state: dict[str, Any]) -> None:
    try:
        torch = importlib.import_module("torch")
    except (ImportError, OSError):
        return
    for name, (read, change) in _SETTINGS.items():
        with contextlib.suppress(Exception):
            if name in state and read(torch) != state[name]:
                change(torch, state[name])
    with contextlib.suppress(KeyError, RuntimeError):  # another release may keep its state differently
        torch.set_rng_state(_tensor(torch, state["random"]))
        # A `torch.manual_seed` from before CUDA started, or for a GPU that the last machine lacked.
        torch.cuda.manual_seed_all(torch.initial_seed())
        if "cuda_random" in state and torch.cuda.is_available():
            torch.cuda.init()
            for index, one in enumerate(state["cuda_random"][: torch.cuda.device_count()]):
                torch.cuda.set_rng_state(_tensor(torch, one), index)


def _default_device(torch: Any) -> str | None:
    """Not `get_default_device`, which starts CUDA."""
    context = getattr(torch._GLOBAL_DEVICE_CONTEXT, "device_context", None)
    return str(context.device) if context else None


def _bytes(tensor: Any) -> bytes:
    return bytes(memory_of(tensor.untyped_storage()))


def _tensor(torch: Any, data: bytes) -> Any:
    return torch.frombuffer(bytearray(data), dtype=torch.uint8)
