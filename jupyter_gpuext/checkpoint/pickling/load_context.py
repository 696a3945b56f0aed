"""The state of the current load, for the functions that a pickle calls."""

from __future__ import annotations

import contextvars
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from ..storage.chunk_reader import ChunkReader
from ..storage.manifest import Blob


@dataclass
class LoadContext:
    """Where one load reads from, and what it loads into."""

    #: The globals of the notebook that is being loaded into.
    namespace: dict[str, Any]
    #: Where the synced folder is on this machine.
    folder: Path
    reader: ChunkReader
    #: The Python that wrote the checkpoint.
    python: str
    #: The current part's buffers, in the order in which its pickles ask for them.
    buffers: Iterator[Blob] = field(default_factory=lambda: iter(()))
    #: The current part did not fit on its GPU.
    cpu_only: bool = False
    notices: list[str] = field(default_factory=list)

    def notice(self, sentence: str) -> None:
        if sentence not in self.notices:
            self.notices.append(sentence)


loading: contextvars.ContextVar[LoadContext] = contextvars.ContextVar("loading")
