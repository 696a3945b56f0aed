"""What one save learns about memory and files as it goes through the variables."""

from __future__ import annotations

import re
from collections import defaultdict, deque
from collections.abc import Collection
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from ..mapped_files import MappedFiles
from ..storage.chunk_writer import ChunkWriter
from .regions import Regions


@dataclass
class SaveContext:
    """The namespace being saved, and the memory regions and mapped files found in it so far."""

    namespace: dict[str, Any]
    folder: Path
    files: MappedFiles
    writer: ChunkWriter
    #: Matches the values that must not be stored.
    secret: re.Pattern[bytes] | None
    regions: Regions = field(default_factory=Regions)
    #: It holds the whole kernel, or else one cell's result, and not a few variables.
    is_whole: bool = False
    is_result: bool = False
    #: The names of the places in modules that cells have changed.
    patched: Collection[str] = ()
    #: The variable that is being pickled.
    variable: str = ""
    #: The variables in which a tensor has hooks or a frame has attributes, and those that are saved without.
    added_to: set[str] = field(default_factory=set)
    without_additions: set[str] = field(default_factory=set)
    #: By variable, the last few autograd graphs in it.
    graphs: defaultdict[str, deque[Any]] = field(default_factory=lambda: defaultdict(lambda: deque(maxlen=8)))
    #: By id, the arrays that must come back with memory of their own.
    unshared: dict[int, object] = field(default_factory=dict)
    #: One stand-in for each Arrow buffer, by address and size.
    arrow_buffers: dict[tuple[int, int], object] = field(default_factory=dict)
    #: By id, each long list or dict, with its pieces if it has any.
    containers: dict[int, tuple[object, Any]] = field(default_factory=dict)
    #: Where the instances of each class have their attributes, if those are all that is pickled of them.
    shapes: dict[type, Any] = field(default_factory=dict)


class Call:
    """An object that unpickles as the result of calling a function."""

    def __init__(self, function: Any, *arguments: object) -> None:
        self._reduced = function, arguments

    def __reduce__(self) -> tuple[Any, ...]:
        return self._reduced
