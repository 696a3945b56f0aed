"""Variables between this kernel and the hub. The hub only ever sees chunks."""

from __future__ import annotations

import contextlib
import os
import secrets
import shutil
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

from ..checkpoint.chunk_reader import NOT_REMADE
from ..checkpoint.contents import excluded_among, lost_by, users
from ..checkpoint.errors import StoreFailed
from ..checkpoint.load import Loaded, load
from ..checkpoint.namespace import user_variables
from ..checkpoint.save import save
from ..checkpoint.store import Store
from ..home import Home
from ..model.errors import GpuextError
from ..model.secrets import guarded_values

_ON_BOXES_ONLY = "it is built on data of a `%%gpu setup` cell, which only a session that is awake can give"


@contextlib.contextmanager
def packed(
    shell: Any,
    home: Home,
    folder: Path,
    names: Sequence[str] | None = None,
    *,
    secret_names: Iterable[str],
    exclusions: Iterable[str] = (),
) -> Iterator[str]:
    """Yields the id of a parcel that holds the named variables, or all of them."""
    variables, parcel_id = user_variables(shell, names), secrets.token_hex(8)
    guarded = guarded_values(os.environ, secret_names)
    excluded = excluded_among(variables, exclusions)
    variables = {name: value for name, value in variables.items() if name not in excluded}
    home.create()
    try:
        try:
            store = Store(home.parcel(parcel_id))
            manifest = save(variables, shell.user_global_ns, store, folder, whole=names is None, secrets=guarded)
            manifest.skipped.update(excluded)
            store.commit(manifest)
        except (StoreFailed, OSError) as error:
            raise GpuextError(f"Cannot write the variables to {home.state}: {error}. Free some space there.") from None
        yield parcel_id
    finally:
        shutil.rmtree(home.parcel(parcel_id), ignore_errors=True)


def unpack(shell: Any, home: Home, parcel_id: str, folder: Path, names: Sequence[str] | None = None) -> Loaded:
    try:
        store = Store(home.parcel(parcel_id))
        manifest = store.manifest(store.ids()[0])
        loaded = load(manifest, store, shell.user_global_ns, folder)
    finally:
        shutil.rmtree(home.parcel(parcel_id), ignore_errors=True)
    wanted = {name: loaded.variables[name] for name in users(loaded.variables) if names is None or name in names}
    shell.user_ns.update(wanted)
    failed = {name: _ON_BOXES_ONLY if NOT_REMADE in why else why for name, why in loaded.failed.items()}
    lost = {name: why for name, why in lost_by(manifest, failed=failed).items() if names is None or name in names}
    return Loaded(wanted, lost, loaded.notices)
