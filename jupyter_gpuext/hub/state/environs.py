"""The keys and endpoints that each session's client sent, so that a later hub can still wake and release it.

They are kept out of the ledger, in a private file that goes when the session has ended and holds no box.
"""

from __future__ import annotations

import contextlib
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import msgspec

from ...home import Home
from ...model.errors import newer_format
from ...providers.clouds.aws.credentials import merged
from ...system import write_atomically

FORMAT_VERSION = 1


@dataclass
class _File:
    environ: dict[str, str]
    version: int = FORMAT_VERSION


class Environs:
    """Stores each session's provider variables."""

    def __init__(self, home: Home) -> None:
        self._home = home
        self._unwritten: dict[str, dict[str, str]] = {}

    def of(self, session: str) -> dict[str, str]:
        if session in self._unwritten:
            return self._unwritten[session]
        path = self._path(session)
        with contextlib.suppress(FileNotFoundError, ValueError):  # the next `attach` writes it anew
            data = msgspec.json.decode(path.read_bytes(), type=dict[str, Any])
            if data.get("version") != FORMAT_VERSION:
                raise newer_format(str(path), data.get("version"), FORMAT_VERSION)
            return msgspec.convert(data, _File).environ
        return {}

    def sessions(self) -> list[str]:
        return [path.parent.name for path in self._home.state.glob("sessions/*/environ.json")]

    def keep(self, session: str, environ: Mapping[str, str]) -> None:
        if environ != self.of(session):
            write_atomically(self._path(session), msgspec.json.encode(_File(dict(environ))), durable=True)
            self._unwritten.pop(session, None)

    def add(self, session: str, environ: Mapping[str, str]) -> None:
        """Another front end may bring a newer key, and must not take away one that it lacks."""
        if known := self.of(session):
            try:
                self.keep(session, merged(known, environ))
            except OSError:  # that key may be what it takes to release the box
                self._unwritten[session] = merged(known, environ)

    def forget(self, session: str) -> None:
        self._unwritten.pop(session, None)
        self._path(session).unlink(missing_ok=True)

    def _path(self, session: str) -> Path:
        return self._home.session(session) / "environ.json"
