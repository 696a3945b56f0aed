"""What a PyTorch model holds besides the weights that a library saves."""

from __future__ import annotations

from typing import Any

from . import samples

#: Larger buffers are tables that the model computes, such as a mask.
LARGEST_BUFFER = 1 << 16


def frozen_sample(model: Any) -> list[float]:
    return samples.of_tensors(one for one in model.parameters() if not one.requires_grad)


def parts_of(model: Any) -> list[object]:
    return [*model.modules(), *model.parameters(), *model.buffers()]


def capture(model: Any) -> dict[str, Any]:
    buffers = {name: one.detach().cpu() for name, one in model.named_buffers() if one.numel() <= LARGEST_BUFFER}
    return {
        "buffers": buffers,
        "trains": [one.requires_grad for one in model.parameters()],
        "modes": [one.training for one in model.modules()],
        "sample": samples.of_tensors(model.parameters()),
    }


def restore(model: Any, state: dict[str, Any]) -> bool:
    """After the library has loaded its checkpoint. Returns whether the weights are those that were saved."""
    for name, buffer in model.named_buffers():
        if name in state["buffers"] and buffer.shape == state["buffers"][name].shape:
            buffer.data.copy_(state["buffers"][name])
    if not samples.are_close(state["sample"], samples.of_tensors(model.parameters())):
        return False
    for parameter, trains in zip(model.parameters(), state["trains"], strict=False):
        if parameter.requires_grad != trains:
            parameter.requires_grad_(trains)
    for module, mode in zip(model.modules(), state["modes"], strict=False):
        module.training = mode
    return True
