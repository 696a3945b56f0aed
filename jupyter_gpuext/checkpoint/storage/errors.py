"""The errors of a save or a load, and their wording."""

from __future__ import annotations

import errno
import pickle
import re

from ...model.text import last_lines

_SHORTAGES = (errno.ENOMEM, errno.ENOSPC, errno.EDQUOT, errno.EMFILE, errno.ENFILE)
#: As PyTorch, JAX, Arrow and Python's threads word it.
_SHORT_OF_MEMORY = re.compile(r"out of memory|(can't|cannot|failed to) allocate|bad_alloc|can't start new thread", re.I)


class NotSaved(pickle.PicklingError):
    """A variable cannot be saved. The text is shown to the user as it is."""


class NotLoaded(pickle.UnpicklingError):
    """A variable cannot be loaded. The text is shown to the user as it is."""


class Abandoned(BaseException):
    """The next cell arrived. Not an `Exception`, so that no object's own pickling code swallows it."""


class StoreFailed(BaseException):
    """A chunk could not be written. Not an `Exception`, so that no variable is blamed for it."""


def may_pass(error: BaseException | None) -> bool:
    """Whether it comes of a shortage of memory or disk, so that another try may work."""
    for _ in range(10):
        if error is None:
            break
        if isinstance(error, MemoryError) or (isinstance(error, OSError) and error.errno in _SHORTAGES):
            return True
        if _SHORT_OF_MEMORY.search(str(error)):
            return True
        error = error.__cause__ or error.__context__
    return False


def describe(error: BaseException) -> str:
    text = str(error)
    if text.startswith("CUDA error"):  # only advice on debugging follows
        text = text.partition("\n")[0]
    text = last_lines(text, 1)[:200] or "out of memory" * isinstance(error, MemoryError)
    return text if isinstance(error, NotSaved | NotLoaded) or "pickle" in text else f"{type(error).__name__}: {text}"
