"""The process that keeps the host's hub running until the run is over, and then removes what it was given."""

from __future__ import annotations

import contextlib
import logging
import os
import sys
import time

import filelock

from ..client import HubClient, ensure_hub
from ..hub.state.ledger import Ledger
from ..hub.via.messages import Ending, Order, Snapshot
from ..model import api
from ..model.errors import GpuextError
from ..model.states import State
from ..system import spawn_detached
from .place import Place

log = logging.getLogger(__name__)

#: The names of the locks.
STARTING = "starting"
KEEPING = "keeping"
#: Between the config's renewal and its removal.
CONFIGURING = "configuring"
LOOK_EVERY_S = 1
RETRY_S = 10


def ensure(place: Place) -> None:
    if not place.is_locked(KEEPING):
        argv = [sys.executable, "-E", "-X", "utf8", "-m", "jupyter_gpuext.via", "keep"]
        spawn_detached(argv, cwd=place.root, log=place.root / "keeper.log", environ=os.environ)


def keep(place: Place, client: HubClient) -> None:
    try:
        held = place.lock(KEEPING).acquire(timeout=1)  # whoever looks for a keeper holds it for a moment
    except filelock.Timeout:
        return
    with held:
        with place.lock(STARTING):
            if place.last_snapshot():
                return
            if not (order := place.order()):  # the hand-over was cut short, or this was in its last steps
                _finish(place, client, None)
                return
        place.use_environment(order)
        _finish(place, client, _see_through(place, order, client))


def _see_through(place: Place, order: Order, client: HubClient) -> api.SessionInfo:
    """Each request starts the hub if it has died."""
    has_secrets = None
    while True:
        try:
            info = client.session(order.session)
            hub = ensure_hub(place.home)
            if info.state is State.ENDED:
                if not (info.unreleased or info.kept_disks or client.has_loose_ends()):
                    return info
            elif not info.run and not place.outputs:
                client.act(order.session, "down", api.Action(yes=True), lambda event: None)
            elif order.request.secrets and has_secrets != hub.pid:
                # A hub has them in memory only. Any action brings them, and this one changes nothing.
                idle = f"{info.idle_seconds:f}s" if info.idle_seconds else "off"
                request = api.SetRequest(secrets=order.request.secrets, options={"idle": idle})
                client.act(order.session, "set", request, lambda event: None)
                has_secrets = hub.pid
        except (GpuextError, OSError) as error:
            if not place.order():  # the user has removed the folder
                raise
            log.warning("%s", error)
            time.sleep(RETRY_S)
        time.sleep(LOOK_EVERY_S)


def _finish(place: Place, client: HubClient, info: api.SessionInfo | None) -> None:
    """The order goes first, so that no request of the laptop starts the hub again."""
    with place.lock(CONFIGURING):
        place.remove_secrets()
        client.stop_hub()
        ending = Ending(None, [])
        if place.home.ledger.exists():
            with contextlib.closing(Ledger(place.home.ledger)) as ledger:
                for record in ledger.sessions():
                    if record.is_a_run:
                        ending = Ending(record, ledger.checkpoints(record.id))
        place.keep_last_snapshot(Snapshot(info, place.spans(), has_output=bool(place.outputs), ending=ending))
