"""What the terminal of Run File runs. Unlike a task's, that terminal comes back after a reload of the window."""

from __future__ import annotations

import contextlib
import posixpath
from pathlib import Path

from ..cli.main import main
from ..model.text import printable


def run_script(ticket: Path, session: str, path: str) -> int:
    """The editor writes `ticket` for one run. It is empty while that goes on, and gone afterwards."""
    name = printable(posixpath.basename(path))
    try:
        # An editor that is opened again starts its terminals' programs anew, which must not rent a box.
        ending = _run(session, path) if _use_up(ticket) else "was not started again when the editor was opened"
    finally:
        ticket.unlink(missing_ok=True)
    with contextlib.suppress(EOFError, OSError, KeyboardInterrupt):
        input(f"\n{name} {ending}. Press Enter to close this terminal.")
    return 0  # or the editor reports a failure of the terminal


def _use_up(ticket: Path) -> bool:
    if not ticket.is_file() or not ticket.stat().st_size:
        return False
    ticket.write_bytes(b"")
    return True


def _run(session: str, path: str) -> str:
    status: object
    try:
        status = main(["shell", session, "--", "python", path])
    except SystemExit as end:
        status = end.code
    return f"ended with status {status}" if status else "has ended"
