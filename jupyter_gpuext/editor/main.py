"""`gpuext editor cell` and `gpuext editor script TICKET SESSION PATH`."""

from __future__ import annotations

import sys
from collections.abc import Sequence
from pathlib import Path

from ..model.errors import UsageError


def main(words: Sequence[str]) -> int:
    match words:
        case ["cell"]:
            from .cell import run_cell  # IPython takes long to load

            return run_cell()
        case ["script", ticket, session, path]:
            from .script import run_script

            return run_script(Path(ticket), session, path)
    print("`editor` is for the VS Code extension. `gpuext --help` lists the verbs.", file=sys.stderr)
    return UsageError.exit_status
