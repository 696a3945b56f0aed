"""The displays of `exec` as files, for a reader that has no notebook to see them in."""

from __future__ import annotations

import base64
import contextlib
import json
import os
import time
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ..home import Home
from ..model.errors import UsageError
from ..system import private_dir, write_atomically

#: How many files a session's own folder keeps.
KEPT = 200
#: By type, and the most telling first. Only these names reach the disk, whatever a box sends.
_PICTURES = {"image/png": "png", "image/jpeg": "jpg", "image/gif": "gif", "image/svg+xml": "svg"}
_ALL = {
    **_PICTURES,
    "application/pdf": "pdf",
    "text/html": "html",
    "text/markdown": "md",
    "text/latex": "tex",
    "application/json": "json",
    "text/plain": "txt",
}
_IN_BASE64 = ("png", "jpg", "gif", "pdf")


@dataclass(frozen=True)
class Displays:
    """A folder for them."""

    folder: Path
    is_ours: bool

    @classmethod
    def of_session(cls, home: Home, session_id: str) -> Displays:
        return cls(home.state / "sessions" / session_id / "displays", is_ours=True)

    @classmethod
    def chosen(cls, folder: Path) -> Displays:
        """Raises now, and not once the code has run."""
        try:
            folder.mkdir(parents=True, exist_ok=True)
        except OSError as error:
            raise UsageError(f"Cannot make the folder {folder}: {error.strerror}. Give --displays another.") from None
        return cls(folder, is_ours=False)

    def save(self, outputs: list[dict[str, Any]], warn: Callable[[str], None]) -> list[str]:
        """One file for each display, and for a result that is a picture. Returns their paths."""
        stem = f"{time.strftime('%Y%m%d-%H%M%S')}-{os.urandom(2).hex()}"
        paths: list[str] = []
        for suffix, content in filter(None, map(_as_file, outputs)):
            path = self.folder / f"{stem}-{len(paths) + 1}.{suffix}"
            try:
                private_dir(self.folder)
                write_atomically(path, content)
            except OSError as error:
                warn(f"Cannot write {path}: {error.strerror}. Choose another place with --displays.")
                break
            paths.append(str(path))
        if paths and self.is_ours:
            for old in sorted(self.folder.glob("[0-9]*"))[: -KEPT - len(paths)]:
                with contextlib.suppress(OSError):
                    old.unlink()
        return paths


def _as_file(output: dict[str, Any]) -> tuple[str, bytes] | None:
    """A box may have sent anything."""
    data = output.get("data")
    for kind, suffix in (_ALL if output["output_type"] == "display_data" else _PICTURES).items():
        if isinstance(data, dict) and kind in data:
            with contextlib.suppress(ValueError, TypeError, AttributeError):
                text = json.dumps(data[kind], indent=1) if suffix == "json" else data[kind]
                return suffix, base64.b64decode(text) if suffix in _IN_BASE64 else text.encode()
    return None
