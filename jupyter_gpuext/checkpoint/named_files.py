"""The files outside the folder that variables only name, as a dataset does that reads its images from a cache."""

from __future__ import annotations

import itertools
import os
import sys
from collections.abc import Collection, Iterable, Iterator
from pathlib import Path, PurePath
from typing import Any

from .modules.cell_code import attributes_of
from .pickling.paths import leads_inside

#: For each variable. One with many has them in few places.
_MOST_PATHS = 8
_LONGEST_PATH = 4096
#: Their objects note where they were loaded from, and have all that they need of it.
_NOTE_THEIR_ORIGIN = ("transformers", "diffusers", "datasets", "peft", "sentence_transformers", "timm")
#: Each machine has its own programs, libraries and fonts.
_OF_THE_MACHINE = ("/usr/", "/bin/", "/dev/", "/proc/", "/sys/", "/System/", "/Library/", sys.prefix + os.sep)


def among(objects: Collection[Any], folder: Path, carried: Collection[str]) -> list[str]:
    """`objects` are all that one variable's pickle holds."""
    path_kinds = {kind for kind in set(map(type, objects)) if issubclass(kind, Path)}
    texts = (str(one) for one in objects if type(one) in path_kinds or (type(one) is str and _is_absolute(one)))
    paths = [text for text in texts if _may_be_data(text) and text not in carried]
    if paths:
        origins = set(_noted_as_origins(objects))
        paths = [path for path in dict.fromkeys(paths) if path not in origins]
    sample = paths[:: -(-len(paths) // _MOST_PATHS) or 1]
    return [path for path in sample if os.path.exists(path) and not leads_inside(path, folder)]


def _is_absolute(text: str) -> bool:
    return text[:1] == "/" or text[1:3] == ":\\"


def _may_be_data(text: str) -> bool:
    is_code = text.endswith(".py") or "site-packages" in text or text.startswith(_OF_THE_MACHINE)
    return _is_absolute(text) and len(text) < _LONGEST_PATH and text.isprintable() and not is_code


def _noted_as_origins(objects: Collection[Any]) -> Iterator[str]:
    kinds = {kind for kind in set(map(type, objects)) if str(kind.__module__).partition(".")[0] in _NOTE_THEIR_ORIGIN}
    level = [attributes_of(one) for one in objects if type(one) in kinds]
    for _ in range(3):
        level = list(itertools.chain.from_iterable(map(_items_of, level)))
        yield from (str(one) for one in level if issubclass(type(one), str | PurePath))


def _items_of(holder: Any) -> Iterable[Any]:
    if issubclass(type(holder), dict):
        return [*dict.keys(holder), *dict.values(holder)]
    return holder if type(holder) in (list, tuple) else ()
