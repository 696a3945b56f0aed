"""A parcel is a folder with one checkpoint, in which variables pass between the hub and the laptop's kernel."""

from __future__ import annotations

import contextlib
import secrets
import shutil
from collections.abc import Iterator
from pathlib import Path

from ...checkpoint.storage.manifest import Manifest
from ...checkpoint.storage.store import Store
from ...home import Home
from ...model.errors import NotFound


@contextlib.contextmanager
def new_parcel(home: Home) -> Iterator[tuple[str, Store]]:
    """With its id. One that is not finished is removed."""
    path = home.parcel(secrets.token_hex(8))
    try:
        yield path.name, Store(path)
    except BaseException:
        shutil.rmtree(path, ignore_errors=True)
        raise


def open_parcel(path: Path) -> tuple[Manifest, Store]:
    if not path.is_dir() or not (ids := Store(path).ids()):
        raise NotFound("The variables to copy are no longer there. Run the command again.")
    return Store(path).manifest(ids[0]), Store(path)
