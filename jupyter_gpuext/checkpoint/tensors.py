"""PyTorch's tensors: each storage is saved once, from where it is, and goes back to its device."""

from __future__ import annotations

import sys
from typing import Any

from . import arrays, graphs
from .buffers import OutOfBand, fill
from .pickling.load_context import loading
from .pickling.regions import Region
from .pickling.save_context import SaveContext
from .storage import device_memory
from .storage.device_memory import exists, memory_of, torch
from .storage.manifest import Blob

#: Lower than for arrays, so that nearly all of a model's frozen weights are chunks that a set-up cell makes again.
_OUT_OF_BAND_BYTES = 1 << 10
_GRADIENT_HOOKS = ("_backward_hooks", "_post_accumulate_grad_hooks")
_PICKLING_HOOKS = ("__reduce_ex__", "__reduce__", "__getstate__", "__setstate__", "__torch_dispatch__")


class OutOfDeviceMemory(BaseException):
    """A tensor did not fit on its GPU.

    Not an `Exception`: the whole part is loaded again, so that no model ends up half on the GPU.
    """


def reduce_tensor(tensor: Any, context: SaveContext) -> Any:
    kind = type(tensor)
    if kind not in (torch().Tensor, torch().nn.Parameter) and _pickles_itself(kind):
        return NotImplemented
    grad = tensor.grad if tensor.is_leaf or tensor.retains_grad else None
    if kind is not torch().Tensor or tensor.requires_grad or grad is not None or vars(tensor):
        if (node := tensor.grad_fn) is not None:
            context.graphs[context.variable].append(node)
            arguments = (kind, _bare(tensor), type(node).__name__)
            return graphs.revive_result, arguments, (grad, dict(vars(tensor))), None, None, fill_dressed
        arguments = (kind, _bare(tensor), tensor.requires_grad)
        hooks = {name: found for name in _GRADIENT_HOOKS if (found := getattr(tensor, name, None))}
        if hooks and context.variable not in context.without_additions:
            context.added_to.add(context.variable)
            return revive_dressed, arguments, ((grad, dict(vars(tensor))), hooks), None, None, fill_hooked
        return revive_dressed, arguments, (grad, dict(vars(tensor))), None, None, fill_dressed
    if tensor.is_quantized or tensor.is_nested or tensor.is_meta:
        return NotImplemented
    if tensor.layout is torch().sparse_coo:
        return revive_coo, (tensor._indices(), tensor._values(), tuple(tensor.shape), tensor.is_coalesced())
    if tensor.layout is not torch().strided or not torch()._C._has_storage(tensor):
        return NotImplemented
    layout = (tensor.dtype, tensor.storage_offset(), tuple(tensor.shape), tensor.stride())
    return revive_tensor, (tensor.untyped_storage(), *layout, tensor.is_conj(), tensor.is_neg())


def reduce_storage(storage: Any, context: SaveContext) -> Any:
    region = context.regions.find(storage._cdata, lambda: _region_of(storage), context.variable)
    if host := region.host or (region if region.holds_others else None):
        return revive_borrowed_storage, (host, region.start - host.start, region.size)
    return same, (region,)


def reduce_typed_storage(storage: Any, context: SaveContext) -> Any:
    return revive_typed_storage, (storage._untyped_storage, storage.dtype)


def _pickles_itself(kind: type) -> bool:
    stock = (torch().Tensor, torch().nn.Parameter, *torch().Tensor.__mro__)
    return any(hook in vars(base) for base in kind.__mro__ if base not in stock for hook in _PICKLING_HOOKS)


def _bare(tensor: Any) -> Any:
    with torch()._C.DisableTorchFunctionSubclass():
        return tensor.detach()


def _region_of(storage: Any) -> Region:
    # Only a storage that lent its memory, or borrowed it, cannot be resized.
    shares = storage.device.type == "cpu" and not storage.resizable() and "numpy" in sys.modules
    start = storage.data_ptr() if shares else 0
    return Region(storage, start, storage.nbytes(), _reduce_region, is_array=False, in_main_memory=shares, held=True)


def _reduce_region(region: Region) -> tuple[Any, ...]:
    storage = region.owner
    content: OutOfBand | bytes
    if not region.size or storage.device.type == "meta":
        content = b""
    elif region.size < _OUT_OF_BAND_BYTES:
        content = device_memory.small_copy(storage)
    elif storage.device.type == "cpu":
        content = OutOfBand(lambda writer: writer.write_memory(memory_of(storage)))
    else:
        content = OutOfBand(lambda writer: device_memory.write(device_memory.bytes_of(storage), writer))
    if region.holds_others:  # the arrays inside it must also load where there is no PyTorch
        return arrays.revive_array, (content, arrays.numpy().dtype("u1"), (region.size,), (0,))
    return revive_storage, (content, region.size, str(storage.device))


def same(value: object) -> object:
    return value


def _place_for(name: str) -> Any:
    device = torch().device(name)
    if not exists(device):
        loading.get().notice(f"There is no {name} here, so the tensors that were on it are now on the CPU.")
    elif not loading.get().cpu_only:
        return device
    return torch().device("cpu")


def revive_storage(content: Blob | bytes, size: int, device: str) -> Any:
    if isinstance(content, Blob) and loading.get().reader.is_all_gaps(content):
        return torch().empty(size, dtype=torch().uint8, device="meta").untyped_storage()
    try:
        data = torch().empty(size, dtype=torch().uint8, device=_place_for(device))
    except torch().cuda.OutOfMemoryError:
        raise OutOfDeviceMemory from None
    if not content:
        pass
    elif data.device.type == "cpu":
        fill(memory_of(data.untyped_storage()), content)
    elif isinstance(content, Blob):
        device_memory.read_into(data, content, loading.get().reader)
    else:
        data.copy_(torch().frombuffer(bytearray(content), dtype=torch().uint8))
    return data.untyped_storage()


def revive_borrowed_storage(host: Any, offset: int, size: int) -> Any:
    return torch().from_numpy(arrays.bytes_of(host)[offset : offset + size]).untyped_storage()


def revive_typed_storage(storage: Any, dtype: Any) -> Any:
    return torch().storage.TypedStorage(wrap_storage=storage, dtype=dtype, _internal=True)


def revive_tensor(
    storage: Any, dtype: Any, offset: int, shape: tuple[int, ...], stride: tuple[int, ...], conj: bool, neg: bool
) -> Any:
    tensor = torch().empty(0, dtype=dtype, device=storage.device).set_(storage, offset, shape, stride)
    tensor = tensor.conj() if conj else tensor
    return tensor._neg_view() if neg else tensor


def revive_coo(indices: Any, values: Any, shape: tuple[int, ...], coalesced: bool) -> Any:
    return torch().sparse_coo_tensor(indices, values, shape, device=values.device, is_coalesced=coalesced)


def revive_dressed(kind: type, bare: Any, requires_grad: bool) -> Any:
    return torch().Tensor._make_subclass(kind, bare, requires_grad)


def fill_hooked(tensor: Any, state: tuple[Any, dict[str, Any]]) -> None:
    dressed, hooks = state
    fill_dressed(tensor, dressed)
    for name, table in hooks.items():
        setattr(tensor, name, table)  # the very table, which the hooks' handles point to


def fill_dressed(tensor: Any, state: tuple[Any, dict[str, Any]]) -> None:
    grad, attributes = state
    vars(tensor).update(attributes)
    if grad is not None:
        if grad.dtype != tensor.dtype:
            tensor.grad_dtype = grad.dtype
        if not tensor.is_leaf:
            tensor.retain_grad()
        tensor.grad = grad
