"""A typed client of the hub, which it starts when none is running.

Every command imports this, so it uses `http.client` and imports filelock late: httpx and asyncio are slow to load.
"""

from __future__ import annotations

import contextlib
import os
import socket
import sys
import time
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from http.client import HTTPConnection, HTTPException, HTTPResponse
from pathlib import Path
from typing import TypeVar
from urllib.parse import quote, urlencode

import msgspec

from .home import Home
from .model import api, hints
from .model.cost import CostReport
from .model.errors import GpuextError, ProtocolError, Unreachable, UsageError, error_from
from .model.text import last_lines
from .model.via import LooseEnds, ViaRequest
from .retry import retry_blocking
from .system import POSIX, is_alive, is_locked, is_own_dir, private_dir, spawn_detached, working_folder

T = TypeVar("T")
START_TIMEOUT_S = 60
CONNECT_TIMEOUT_S = 30
LOG_BYTES = 5 << 20
_POLL_S = 0.01


@dataclass
class HubAddress:
    """The contents of `hub.json`: how to reach the running hub."""

    api_version: int
    pid: int
    port: int
    token: str = field(repr=False)

    @property
    def headers(self) -> dict[str, str]:
        return {"Authorization": f"token {self.token}"}

    def url(self, path: str, scheme: str = "http") -> str:
        return f"{scheme}://127.0.0.1:{self.port}{api.API_ROOT}{path}"


def running_hub(home: Home) -> HubAddress | None:
    if address := _hub_of(home):
        return address
    elsewhere = home.with_hub_elsewhere
    return _hub_of(elsewhere) if is_own_dir(elsewhere.hub_file.parent) else None


def _hub_of(home: Home) -> HubAddress | None:
    """A killed hub leaves its file behind, and its port may be anyone's by now. Only its lock tells."""
    try:
        address = msgspec.json.decode(home.hub_file.read_bytes(), type=HubAddress)
    except (OSError, msgspec.DecodeError):
        return None
    return address if _hub_is_locked(home) and is_alive(address.pid) else None


def has_had_hub(home: Home) -> bool:
    """The ledger alone does not tell, as it may have been lost."""
    return home.ledger.exists() or (home.state / "installation-id").exists()


def ensure_hub(home: Home) -> HubAddress:
    if not (address := running_hub(home)):
        import filelock

        home.create()
        home = _with_room_for_hub(home)
        with filelock.FileLock(home.hub_file.with_name("start.lock"), mode=0o600):
            address = _start_hub(home)
    if address.api_version != api.API_VERSION:
        hint = hints.run("Run `gpuext hub stop`, then try again.", "Stop the hub", "hub", "stop")
        raise ProtocolError("The running hub is of another release.", code="other_release", hint=hint)
    return address


def _with_room_for_hub(home: Home) -> Home:
    """A full or read-only disk must not keep anyone from ending a bill."""
    if home.can_be_written():
        return home
    elsewhere = home.with_hub_elsewhere
    with contextlib.suppress(OSError):
        if has_had_hub(home) and is_own_dir(private_dir(elsewhere.hub_file.parent)):
            return elsewhere
    raise GpuextError(f"Cannot write in {home.state}. Make room on its disk, or set GPUEXT_HOME to another folder.")


def _hub_is_locked(home: Home) -> bool:
    if POSIX and is_locked(home.hub_lock):
        return True
    import filelock

    try:
        with filelock.FileLock(home.hub_lock, timeout=0, mode=0o600):
            return False
    except filelock.Timeout:
        return True
    except OSError:
        return is_locked(home.hub_lock)


def _start_hub(home: Home) -> HubAddress:
    pid = None
    deadline = time.monotonic() + START_TIMEOUT_S
    while not (address := running_hub(home)):
        if pid is None and not _hub_is_locked(home):  # one that is on its way out may still hold it
            pid = _spawn_hub(home)
        if (pid and not is_alive(pid) and not _hub_is_locked(home)) or time.monotonic() > deadline:
            reason = last_lines(home.hub_log.read_text(errors="replace"), 1) if home.hub_log.exists() else ""
            message = f"The hub did not start: {reason or 'it does not answer'}. See {home.hub_log}."
            raise GpuextError(message, code="hub_unreachable")
        time.sleep(_POLL_S)
    return address


def _spawn_hub(home: Home) -> int:
    if home.hub_log.exists() and home.hub_log.stat().st_size > LOG_BYTES:
        home.hub_log.replace(home.hub_log.with_suffix(".old"))
    environ = {
        name: value for name, value in os.environ.items() if not name.startswith(("JPY_", "JUPYTER", "GPUEXT_BOX"))
    }
    environ["PYTHONUTF8"] = "1"  # file names must mean the same as on the box, whatever the locale
    argv = [sys.executable, "-m", "jupyter_gpuext.hub", str(home.state), str(home.config_file)]
    argv += [str(home.hub_folder)] * bool(home.hub_folder)
    # Where this package is, which may be on the client's path only.
    beside = str(Path(__file__).parent.parent)
    if not beside.endswith("-packages"):
        environ["PYTHONPATH"] = os.pathsep.join(filter(None, [beside, environ.get("PYTHONPATH")]))
    return spawn_detached(argv, cwd=home.state, log=home.hub_log, environ=environ)


class HubClient:
    """One method for each route of the hub's REST API."""

    def __init__(self, home: Home | None = None) -> None:
        self.home = home or Home.find()
        self._socket: socket.socket | None = None
        self.has_hung_up = False

    def sessions(
        self, *, everything: bool = False, key: str | None = None, kernel: str | None = None
    ) -> list[api.SessionInfo]:
        if not has_had_hub(self.home):
            return []
        query = {"all": "1" * everything, "key": key, "kernel": kernel}
        return self._get("/sessions", list[api.SessionInfo], {name: value for name, value in query.items() if value})

    def session(self, session: str) -> api.SessionInfo:
        return self._get(_path(session), api.SessionInfo)

    def logs(self, session: str) -> list[api.LogLine]:
        return self._get(_path(session, "logs"), list[api.LogLine])

    def output(self, session: str, *, since: int = 0, only_last: bool = False) -> api.SessionOutput:
        return self._get(
            _path(session, "output"), api.SessionOutput, {"since": str(since), "last": str(int(only_last))}
        )

    def checkpoints(self, session: str) -> list[api.CheckpointInfo]:
        return self._get(_path(session, "checkpoints"), list[api.CheckpointInfo])

    def attach(self, request: api.AttachRequest, on_event: Callable[[api.Event], None]) -> api.Outcome:
        return self._act("/sessions", request, on_event)

    def hand_over(self, request: ViaRequest, on_event: Callable[[api.Event], None]) -> api.Outcome:
        return self._act("/runs", request, on_event)

    def act(self, session: str, verb: str, request: api.Action, on_event: Callable[[api.Event], None]) -> api.Outcome:
        """`on_event` gets the progress and the prompts. Interrupting this hangs up, which cancels a wake."""
        return self._act(_path(session, verb), request, on_event)

    def cost(self, *, session: str | None = None, last: str | None = None, buy: str | None = None) -> CostReport:
        query = {"session": session, "last": last, "buy": buy}
        return self._get("/cost", CostReport, {name: value for name, value in query.items() if value})

    def reconcile(self, request: api.ProviderRequest) -> list[str]:
        """Strays become sessions. Returns what else there is to say."""
        return self._post("/reconcile", request, api.Outcome).warnings if has_had_hub(self.home) else []

    def clean(self, request: api.CleanRequest, on_event: Callable[[api.Event], None]) -> api.Outcome:
        return self._act("/clean", request, on_event)

    def gateway(self) -> api.GatewayInfo:
        return self._get("/gateway", api.GatewayInfo)

    def offers(self, request: api.OffersRequest) -> api.OfferList:
        return self._post("/offers", request, api.OfferList)

    def providers(self, request: api.ProviderRequest) -> list[api.ProviderInfo]:
        return self._post("/providers", request, list[api.ProviderInfo])

    def login(self, provider: str, request: api.LoginRequest, on_event: Callable[[api.Event], None]) -> api.Outcome:
        return self._act(_path(provider, "login", under="/providers"), request, on_event)

    def trial(self, provider: str, request: api.TrialRequest, on_event: Callable[[api.Event], None]) -> api.Outcome:
        return self._act(_path(provider, "trial", under="/providers"), request, on_event)

    def answer(self, prompt: api.Prompt, value: str | None) -> None:
        with self._request("POST", f"/prompts/{prompt.id}", api.Answer(value)):
            pass

    def hang_up(self) -> None:
        """From another thread, and for good. That cancels an `attach` or a `wake`, as an interrupt would."""
        self.has_hung_up = True
        with contextlib.suppress(OSError):
            if self._socket:
                self._socket.shutdown(socket.SHUT_RDWR)

    def has_loose_ends(self) -> bool:
        return self._get("/hub/loose-ends", LooseEnds).has_any

    def stop_hub(self) -> api.HubInfo | None:
        """Works on a hub of any release, and returns once it has gone."""
        if not (address := running_hub(self.home)):
            return None
        with self._request("POST", "/hub/stop", address=address) as response:
            info = _read(response, api.HubInfo)
        deadline = time.monotonic() + START_TIMEOUT_S
        while is_alive(address.pid):
            if time.monotonic() > deadline:
                raise GpuextError(f"The hub does not end. End process {address.pid} yourself.")
            time.sleep(_POLL_S)
        return info

    def _get(self, path: str, kind: type[T], query: Mapping[str, str] | None = None) -> T:
        with self._request("GET", path, params=query) as response:
            return _read(response, kind)

    def _post(self, path: str, request: object, kind: type[T]) -> T:
        with self._request("POST", path, request) as response:
            return _read(response, kind)

    def _act(self, path: str, request: object, on_event: Callable[[api.Event], None]) -> api.Outcome:
        with self._request("POST", path, request, accept=api.EVENT_LINES) as response:
            for event in _events(response):
                if event.error:
                    raise error_from(**vars(event.error))
                if event.outcome:
                    return event.outcome
                on_event(event)
        raise _hub_went_away()

    @contextlib.contextmanager
    def _request(
        self,
        method: str,
        path: str,
        body: object = None,
        *,
        accept: str = "*/*",
        address: HubAddress | None = None,
        params: Mapping[str, str] | None = None,
    ) -> Iterator[HTTPResponse]:
        try:
            content = None if body is None else msgspec.json.encode(body)
        except UnicodeEncodeError:
            raise UsageError("A path or an environment variable is not valid UTF-8. Rename it and try again.") from None

        def connect() -> tuple[HubAddress, HTTPConnection]:
            hub = address or ensure_hub(self.home)
            connection = HTTPConnection("127.0.0.1", hub.port, timeout=CONNECT_TIMEOUT_S)
            connection.connect()
            return hub, connection

        with _reaching_hub():
            # A connection is refused by a hub that is just ending. Nothing was sent, and the next try starts another.
            hub, connection = retry_blocking(connect, ConnectionError, (0.2, 0.2))
        with contextlib.closing(connection):
            self._socket = connection.sock
            if self.has_hung_up:
                raise _hub_went_away()
            headers = {**hub.headers, "Accept": accept, "Connection": "close"}
            headers[api.CWD_HEADER] = quote(working_folder() or "", errors="replace")
            query = f"?{urlencode(params, errors='replace')}" if params else ""
            with _reaching_hub():
                connection.sock.settimeout(None)
                connection.request(method, api.API_ROOT + path + query, content, headers)
                response = connection.getresponse()
            with response:
                if response.status >= 400:
                    raise error_from(**vars(_read(response, api.ErrorInfo)))
                yield response


def _read(response: HTTPResponse, kind: type[T]) -> T:
    with _reaching_hub():
        return msgspec.json.decode(response.read(), type=kind)


def _events(response: HTTPResponse) -> Iterator[api.Event]:
    """A failure of whoever takes them, such as a closed pipe, is not taken for the hub's."""
    with _reaching_hub():
        for line in response:
            if line.strip():
                yield msgspec.json.decode(line, type=api.Event)


@contextlib.contextmanager
def _reaching_hub() -> Iterator[None]:
    try:
        yield
    except (ConnectionError, TimeoutError, HTTPException, msgspec.DecodeError):
        raise _hub_went_away() from None


def _path(name: str, *rest: str, under: str = "/sessions") -> str:
    return "/".join([under, quote(name, safe="", errors="replace").replace(".", "%2E") or "-", *rest])


def _hub_went_away() -> Unreachable:
    hint = hints.run("Run `status` to see where things stand, then try again.", "Show the sessions", "status")
    return Unreachable("The hub stopped in the middle of this.", code="hub_unreachable", hint=hint)
