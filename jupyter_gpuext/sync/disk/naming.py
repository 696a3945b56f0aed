"""Names that one side's disk cannot hold, or cannot tell apart."""

from __future__ import annotations

import contextlib
import os
import posixpath
import re
import unicodedata
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

from ...system import LINUX, name_is_forbidden
from .stamps import digest_of
from .watch import marker_name


class Naming(NamedTuple):
    """A disk's rules for names: which it forbids, and which it takes to be the same."""

    folds_case: bool = False
    folds_unicode: bool = False
    forbids: Callable[[str], bool] = name_is_forbidden

    @property
    def folds(self) -> bool:
        return self.folds_case or self.folds_unicode

    def fold(self, path: str) -> str:
        """The same text for all paths that are one file on this disk."""
        path = unicodedata.normalize("NFC", path) if self.folds_unicode else path
        return path.casefold() if self.folds_case else path


#: The same text for all paths that any disk takes for one file.
fully_folded = Naming(folds_case=True, folds_unicode=True).fold


def naming_of(root: str) -> Naming:
    """Found by trying, since any system can have a disk of either kind."""
    stem = marker_name()
    with contextlib.suppress(OSError, UnicodeError):
        probe = Path(root, f"{stem}a\u00e9")
        probe.touch()
        try:
            return Naming(os.path.lexists(f"{root}/{stem}A\u00e9"), os.path.lexists(f"{root}/{stem}ae\u0301"))
        finally:
            probe.unlink()
    return Naming(not LINUX, not LINUX)


def stand_in(name: str, box: str) -> str:
    """A name that any disk takes, and that is always the same for this one and no other."""
    stem, extension = posixpath.splitext(re.sub(r"[^\w.+=,@-]", "_", name).rstrip("."))
    return f"_{stem.lstrip('.')[:40]}.conflict-{box}-{digest_of(ascii(name).encode())[:6]}{extension[:20]}"
