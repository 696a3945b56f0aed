"""PyTorch's autograd graphs, which cannot be saved."""

from __future__ import annotations

import collections
import functools
from typing import Any

from .storage.device_memory import torch

LOST = (
    "This result was computed before the variables moved to this kernel, and its autograd graph did not come along. "
    "Run the forward pass again, or use its `.detach()` as a constant."
)


def is_spent(root: Any, most_nodes: int) -> bool:
    """Whether a backward pass would fail: one has freed it, a step has changed its weights, or it is lost."""
    pending = collections.deque([root])
    seen = {root}
    while pending and len(seen) < most_nodes:
        node = pending.popleft()
        if getattr(node, "stands_for_a_lost_graph", False):
            return True
        for name in (name for name in dir(node) if name.startswith("_raw_saved_")):
            try:
                if getattr(getattr(node, name), "unpack_hook", None) is None:  # or reading it would compute
                    getattr(node, name.removeprefix("_raw"))
            except RuntimeError:
                return True
            except AttributeError:
                continue
        following = [one for one, _ in node.next_functions if one is not None and one not in seen]
        seen.update(following)
        pending += following
    return False


def revive_result(kind: type, bare: Any, node_name: str) -> Any:
    """Detached, it would pass for a constant, and `(loss + penalty).backward()` would leave its gradients out."""
    result = torch().Tensor._make_subclass(kind, bare, False)
    with torch().enable_grad():
        # In a list, since an input would come out as a view, which may not be changed in place.
        return _lost_graph(node_name).apply(torch().empty(0, device="cpu", requires_grad=True), [result])


@functools.cache
def _lost_graph(node_name: str) -> Any:
    def forward(node: Any, anchor: Any, held: list[Any]) -> Any:
        node.stands_for_a_lost_graph = True
        return held.pop()

    def backward(node: Any, gradient: Any) -> None:
        __tracebackhide__ = True
        raise RuntimeError(LOST)

    methods = {"forward": staticmethod(forward), "backward": staticmethod(backward)}
    function: Any = type("LostGraph", (torch().autograd.Function,), methods)
    function._backward_cls.__name__ = node_name  # so that the tensor prints as it did
    return function
