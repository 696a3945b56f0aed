"""Small files that tell a new kernel that its notebook may have a session, so that no other kernel starts a hub."""

from __future__ import annotations

import contextlib
import hashlib
import json
import os
import time
from pathlib import Path
from typing import Any, NamedTuple

from ipykernel import get_connection_file

from ..home import Home
from ..system import birth_ns, private_dir, write_atomically

KEEP_S = 90 * 86400


class Tie(NamedTuple):
    """An attach, as a later kernel of the same notebook finds it."""

    session: str
    kernel: str
    #: No cell of the notebook would attach it again, so the next kernel does that itself.
    is_by_click: bool


def kernel_id() -> str:
    """A restart keeps it."""
    return Path(get_connection_file()).stem.removeprefix("kernel-")


def note(home: Home, tie: Tie, notebook: str | None) -> None:
    with contextlib.suppress(OSError):
        for old in private_dir(home.ties).iterdir():
            if time.time() - old.stat().st_mtime > KEEP_S:
                old.unlink()
        for path, is_proof in _files(home, tie.kernel, notebook).items():
            noted = tie._replace(is_by_click=tie.is_by_click and is_proof)
            write_atomically(path, json.dumps(noted._asdict()).encode(), durable=False)


def find(home: Home, shell: Any) -> list[Tie]:
    """Only the hub knows which of them still holds."""
    notebook = shell.user_ns.get("__vsc_ipynb_file__") or os.environ.get("JPY_SESSION_NAME")
    if isinstance(notebook, str) and not os.path.isabs(notebook):
        notebook = os.path.join(shell.starting_dir, os.path.basename(notebook))
    with contextlib.suppress(RuntimeError):  # a kernel with no connection file
        return list(filter(None, map(_read, _files(home, kernel_id(), notebook))))
    return []


def forget(home: Home, session: str) -> None:
    with contextlib.suppress(OSError):
        for path in home.ties.iterdir():
            if (tie := _read(path)) and tie.session == session:
                path.unlink()


def _read(path: Path) -> Tie | None:
    try:
        return Tie(**json.loads(path.read_bytes()))
    except (OSError, ValueError, TypeError):
        return None


def _files(home: Home, kernel: str, notebook: object) -> dict[Path, bool]:
    """Each with whether it proves that the notebook is the same. Another may be at its path, and must rent nothing."""
    names = {f"kernel {kernel}": True}
    with contextlib.suppress(OSError, ValueError):
        if isinstance(notebook, str):
            path = os.path.realpath(notebook)
            info = os.lstat(path)
            names |= {f"inode {info.st_ino} {birth_ns(path, info)}": True, f"path {path}": False}
    return {home.ties / hashlib.sha256(os.fsencode(name)).hexdigest()[:32]: names[name] for name in names}
