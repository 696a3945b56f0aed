"""The secrets that a session's boxes get. No value is stored: each is read from its file, or brought by a client."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Mapping
from pathlib import Path

from ...environment import dotenv_files, logins
from ...model.secrets import DOTENV, require
from ...settings import Settings
from ...sync.disk.ignore import IgnoreFile
from .records import Setup


def secret_names(setup: Setup, settings: Settings) -> list[str]:
    """Those that `--secret` names, and those that the user agreed to when asked."""
    return list(dict.fromkeys([*settings.secret, *setup.granted]))


def secret_values(setup: Setup, settings: Settings, brought: Mapping[str, str]) -> dict[str, str]:
    """Those that are to be had. As in the libraries, a variable comes before a stored login."""
    names = secret_names(setup, settings)
    is_lacking = any(name in logins.VARIABLES and name not in brought for name in names)
    known = {**(logins.stored(setup.context.login_places) if is_lacking else {}), **brought}
    return {name: known[name] for name in names if known.get(name)}


def require_secrets(setup: Setup, settings: Settings, brought: Mapping[str, str]) -> None:
    require([name for name in settings.secret if name != DOTENV], secret_values(setup, settings, brought))


def secret_files(setup: Setup, settings: Settings) -> list[dotenv_files.DotenvFile]:
    """One that the user has taken off the ignore list goes with the sync."""
    if DOTENV not in secret_names(setup, settings):
        return []
    ignores = IgnoreFile(Path(setup.folder)).rules().ignores
    return [file for file in dotenv_files.read(Path(setup.folder), setup.start) if ignores(file.path, False)]


def secrets_stamp(setup: Setup, settings: Settings, brought: Mapping[str, str]) -> list[object]:
    """Cheap enough for each cell. It changes when a file is edited, or a client brings a value that was lacking."""
    stamp: list[object] = [name for name in setup.granted if name in brought]
    for path in dotenv_files.find(Path(setup.folder), setup.start) if DOTENV in secret_names(setup, settings) else ():
        with contextlib.suppress(OSError):
            info = os.stat(path)
            stamp.append((path, info.st_mtime_ns, info.st_size))
    return stamp
