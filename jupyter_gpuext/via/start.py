"""Carries out an order: gives the host's hub its keys and its session, and has it begin the run."""

from __future__ import annotations

import asyncio
import contextlib
import os
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path, PurePosixPath, PureWindowsPath

from ..client import HubClient
from ..hub.state.ledger import Ledger
from ..hub.state.records import SessionRecord, Setup
from ..hub.via.messages import Order
from ..model import api
from ..model.errors import Refused
from ..model.states import State
from ..providers.keys import KeyStore
from ..system import private_dir, write_atomically
from . import keeper
from .place import Place


def start(place: Place, order: Order, client: HubClient, on_event: Callable[[api.Event], None]) -> api.Outcome:
    """If this is cut short, the keeper releases whatever was rented."""
    with place.lock(keeper.STARTING):
        if place.order() or place.last_snapshot():
            raise Refused("The hand-over was called off. Run the command again.")
        place.home.create()
        place.use_environment(order)
        request = _as_here(place, order)
        with contextlib.closing(Ledger(place.home.ledger)) as ledger:
            # With the id that the laptop has recorded. `attach` takes an ended session up.
            setup = Setup(request.target or "any", str(place.project), request.context)
            ledger.save_session(SessionRecord(order.session, request.name or "", request.key, setup, State.ENDED))
        place.keep_order(order)
        keeper.ensure(place)
        _store(place, order)
        attached = client.attach(request, on_event)
        output = private_dir(place.output) / f"run{order.output_suffix}"
        run = api.RunRequest(notebook=order.notebook, output=str(output))
        started = client.act(order.session, "run", run, on_event)
    warnings = [*attached.warnings, *started.warnings]
    return replace(attached, message=started.message, session=started.session, warnings=warnings)


def _store(place: Place, order: Order) -> None:
    place.write_config(order, order.cap_left)
    keys = KeyStore(place.home.state / "keys.json", place.home.installation_id())
    for provider, (secret, is_shared) in order.keys.items():
        asyncio.run(keys.put(provider, secret, shared=is_shared))
    for path, content in order.secret_files.items():
        write_atomically(place.project / path, content, durable=True)
    for name, content in order.key_files.items():
        write_atomically(place.private / name, content, durable=True)


def _as_here(place: Place, order: Order) -> api.AttachRequest:
    """The laptop's request, with the paths of the copy."""
    request = order.request
    kind = PurePosixPath if (request.folder or "").startswith("/") else PureWindowsPath
    laptops = kind(request.folder or "")

    def moved(paths: list[str]) -> list[str]:
        inside = (kind(path).relative_to(laptops) for path in paths if kind(path).is_relative_to(laptops))
        return [str(place.project.joinpath(*path.parts)) for path in inside]

    (notebook,) = moved([request.notebook or ""])
    editables = [replace(one, paths=moved(one.paths)) for one in request.context.editables if moved(one.paths)]
    context = replace(
        request.context,
        python=str(place.root / "laptops-python"),  # which is not here, and no Python of the host may stand for it
        environ={"HOME": str(place.private)},
        login_places={"HOME": str(place.private)},
        editables=editables,
    )
    key_files = {name: str(place.private / name) for name in order.key_files}
    return replace(
        request,
        key=f"run:{notebook}",
        context=context,
        folder=str(place.project),
        default_folder=str(Path(notebook).parent),
        notebook=notebook,
        provider_environ={**os.environ, **request.provider_environ, **key_files},
    )
