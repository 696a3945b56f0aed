"""Unpickle variables that share objects when some of the objects cannot be made."""

from __future__ import annotations

import pickle
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from typing import IO, Any, ClassVar

from ...model.errors import Damaged
from ..storage.errors import describe

_STOCK: dict[int, Callable[[Any], None]] = dict(pickle._Unpickler.dispatch)
#: All that was pushed since the last mark.
_MARKED = -1
#: The opcodes that make an object, and those that change the one below their operands, with how many they take.
_MAKING = {
    pickle.NEXT_BUFFER: 0,
    pickle.READONLY_BUFFER: 1,
    pickle.STACK_GLOBAL: 2,
    pickle.REDUCE: 2,
    pickle.NEWOBJ: 2,
    pickle.NEWOBJ_EX: 3,
    pickle.FROZENSET: _MARKED,
    pickle.TUPLE1: 1,
    pickle.TUPLE2: 2,
    pickle.TUPLE3: 3,
    pickle.TUPLE: _MARKED,
}
_CHANGING = {
    pickle.BUILD: 1,
    pickle.APPEND: 1,
    pickle.SETITEM: 2,
    pickle.APPENDS: _MARKED,
    pickle.SETITEMS: _MARKED,
    pickle.ADDITEMS: _MARKED,
}


def load_partly(
    file: IO[bytes], names: Sequence[str], buffers: Iterable[bytearray]
) -> tuple[dict[str, Any], dict[str, str]]:
    """Returns the variables that reach no lost object, still sharing what they shared, and why each other is lost."""
    unpickler = _PartialUnpickler(file, buffers=buffers)
    values = {name: unpickler.load() for name in names}
    lost = {name: unpickler.lost[id(value)] for name, value in values.items() if id(value) in unpickler.lost}
    return {name: value for name, value in values.items() if name not in lost}, lost


def _guarded(opcode: bytes, count: int) -> Callable[[_PartialUnpickler], None]:
    return lambda self: self.step(opcode, count)


class _PartialUnpickler(pickle._Unpickler):
    """Python's own unpickler, noting what holds what. No constructor is ever handed something known to be lost."""

    dispatch: ClassVar[dict[int, Callable[[Any], None]]] = {
        **_STOCK,
        **{opcode[0]: _guarded(opcode, count) for opcode, count in (_MAKING | _CHANGING).items()},
        pickle.POP[0]: lambda self: self.pop(),
    }
    stack: list[Any]
    metastack: list[list[Any]]

    def __init__(self, file: IO[bytes], buffers: Iterable[bytearray]) -> None:
        super().__init__(file, buffers=buffers)
        #: By id, why each object is unusable.
        self.lost: dict[int, str] = {}
        self._holders: dict[int, list[int]] = defaultdict(list)
        #: Kept alive, or an object's id could be used again.
        self._seen: list[object] = []
        #: By id, the first item of each pair, and the operands and fate of the call just made.
        self._first_of: dict[int, int] = {}
        self._last_call: tuple[list[Any], str | None] | None = None

    def step(self, opcode: bytes, count: int) -> None:
        below = self.metastack[-1] if count == _MARKED else self.stack
        depth = len(below) - max(count, 0)
        marks = len(self.metastack) - (count == _MARKED)
        operands = self.stack[:] if count == _MARKED else below[depth:]
        changed = below[depth - 1 : depth] if opcode in _CHANGING else []
        reason = next((self.lost[id(one)] for one in (*operands, *changed) if id(one) in self.lost), None)
        if reason is None:
            try:
                _STOCK[opcode[0]](self)
            except Damaged:
                raise
            except Exception as error:
                reason = describe(error)
        if reason is not None:
            self.stack = below
            self.append = below.append
            del below[depth:], self.metastack[marks:]
            below += [object()] * (opcode in _MAKING)
        if opcode == pickle.TUPLE2:
            self._first_of[id(below[-1])] = id(operands[0])
        self._last_call = (operands, reason) if opcode == pickle.REDUCE else None
        if below[-1] is not None:  # a state setter returns None, which belongs to no object
            self._note(below[-1], operands, reason)

    def pop(self) -> None:
        """A state setter is pickled as a call that is dropped at once, which leaves its object on top."""
        _STOCK[pickle.POP[0]](self)
        if self._last_call and self.stack and id(self.stack[-1]) == self._first_of.get(id(self._last_call[0][1])):
            self._note(self.stack[-1], *self._last_call)
        self._last_call = None

    def _note(self, holder: object, operands: list[Any], reason: str | None) -> None:
        self._seen += (*operands, holder)
        for operand in operands:
            self._holders[id(operand)].append(id(holder))
        if reason is not None:
            self._lose(id(holder), reason)

    def _lose(self, key: int, reason: str) -> None:
        pending = [key]
        while pending:
            key = pending.pop()
            if key not in self.lost:
                self.lost[key] = reason
                pending += self._holders.pop(key, ())
