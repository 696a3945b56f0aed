"""Finds out which notebook this kernel belongs to."""

from __future__ import annotations

import contextlib
import json
import logging
import os
from pathlib import Path
from typing import Any, NamedTuple

import httpx
from jupyter_core.paths import jupyter_runtime_dir

from ..system import ancestor_pids, working_folder
from .ties import kernel_id

# In a notebook that logs at INFO, our request would otherwise show in a cell.
logging.getLogger("httpx").addFilter(lambda record: "/api/sessions " not in record.getMessage())


class Identity(NamedTuple):
    """The notebook and the kernel that this process is, and the key of their session."""

    key: str
    kernel: str
    notebook: str | None


def identify(shell: Any) -> Identity:
    kernel = kernel_id()
    named = shell.user_ns.get("__vsc_ipynb_file__") or _ask_server(kernel) or os.environ.get("JPY_SESSION_NAME")
    path = Path(str(named or ""))
    # Older servers give a path relative to their root, and start the kernel beside the notebook.
    # Once its folder has been renamed, only the kernel's own place still leads to it.
    for candidate in (path, Path(shell.starting_dir, path.name), Path(working_folder() or "", path.name)):
        if named and candidate.is_absolute() and candidate.is_file():
            return Identity(str(candidate.resolve()), kernel, str(candidate.resolve()))
    return Identity(f"kernel:{kernel}", kernel, None)


def _server_file() -> Path:
    """On Windows the variable holds a handle, and not the server's process id."""
    pids = (os.environ["JPY_PARENT_PID"], *ancestor_pids())
    files = [Path(jupyter_runtime_dir(), f"jpserver-{pid}.json") for pid in pids]
    return next(filter(Path.exists, files), files[0])


def _ask_server(kernel: str) -> str | None:
    """Only the server that started this kernel knows of a rename."""
    with contextlib.suppress(OSError, ValueError, KeyError, TypeError, httpx.HTTPError):
        server = json.loads(_server_file().read_bytes())
        headers = {"Authorization": f"token {server['token'] or os.environ.get('JUPYTERHUB_API_TOKEN', '')}".strip()}
        for session in httpx.get(f"{server['url']}api/sessions", headers=headers, timeout=2, trust_env=False).json():
            if session["kernel"]["id"] == kernel:
                return str(Path(server["root_dir"], session["path"]))
    return None
