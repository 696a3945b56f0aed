"""Give live objects the state of their restored copies, since a function's locals cannot be rebound."""

from __future__ import annotations

import collections
import enum
import sys
import types
from typing import Any

from . import randomness

_LEFT_ALONE = (type, types.FunctionType, types.ModuleType, types.MethodType)


class InPlaceRestorer:
    """Copies the state of restored objects into live ones, keeping shared references shared."""

    def __init__(self) -> None:
        #: By a copy's id: the copy, held so that its id stays its own, and what stands for it.
        self._done: dict[int, tuple[object, object]] = {}

    def restore(self, copy: Any, live: Any) -> Any:
        """Returns `live` if it could take the state, and otherwise `copy`."""
        if id(copy) in self._done:
            return self._done[id(copy)][1]
        if copy is live or type(copy).__qualname__ != type(live).__qualname__ or isinstance(copy, enum.Enum):
            return copy
        self._done[id(copy)] = copy, live
        if not isinstance(live, _LEFT_ALONE) and not self._fill(copy, live):
            self._done[id(copy)] = copy, copy
        return self._done[id(copy)][1]

    def _fill(self, copy: Any, live: Any) -> bool:
        torch = sys.modules.get("torch")
        numpy = sys.modules.get("numpy")
        if torch and isinstance(live, torch.Tensor):
            return _fill_tensor(torch, copy, live)
        if numpy and isinstance(live, numpy.ndarray):
            fits = (live.shape, live.dtype) == (copy.shape, copy.dtype) and live.flags.writeable
            if fits:
                live[...] = copy
            return bool(fits)
        if randomness.find({"": live}).get("") is live:
            randomness.set_state(live, randomness.state_of(copy))
        elif hasattr(type(live), "load_state_dict") and not (torch and isinstance(live, torch.nn.Module)):
            live.load_state_dict(copy.state_dict())
        elif isinstance(live, dict):
            self._fill_dict(copy, live)
        elif isinstance(live, (list, collections.deque)):
            items = self._pairwise(copy, live)
            live.clear()
            live.extend(items)
        elif isinstance(live, tuple):
            return len(copy) == len(live) and all(a is b for a, b in zip(self._pairwise(copy, live), live, strict=True))
        elif isinstance(live, set):
            live.clear()
            live.update(copy)
        elif isinstance(getattr(live, "__dict__", None), dict) and _is_plain(live, torch):
            self._fill_dict(vars(copy), vars(live))
        else:
            return False
        return True

    def _pairwise(self, copy: Any, live: Any) -> list[Any]:
        present = list(live)
        return [self.restore(item, present[index] if index < len(present) else None) for index, item in enumerate(copy)]

    def _fill_dict(self, copy: dict[Any, Any], live: dict[Any, Any]) -> None:
        keys = [self.restore(key, None) for key in copy]
        items = [(key, self.restore(value, live.get(key))) for key, value in zip(keys, copy.values(), strict=True)]
        live.clear()
        for key, value in items:
            live[key] = value


def _fill_tensor(torch: Any, copy: Any, live: Any) -> bool:
    if (live.shape, live.dtype) != (copy.shape, copy.dtype) or not live.is_leaf:
        return False
    with torch.no_grad():
        live.copy_(copy)
    live.requires_grad_(copy.requires_grad)
    live.grad = None if copy.grad is None else copy.grad.to(live.device)
    return True


def _is_plain(live: object, torch: Any) -> bool:
    """Whether all of its state is in its `__dict__`, as far as can be told."""
    if torch and isinstance(live, torch.nn.Module):
        return True
    kind = type(live)
    has_own_way = kind.__reduce_ex__ is not object.__reduce_ex__ or kind.__reduce__ is not object.__reduce__
    return isinstance(live, types.SimpleNamespace) or not (has_own_way or hasattr(kind, "__setstate__"))
