"""Inside JupyterLab's own server: forwards the API to the hub, whose token never reaches the browser."""

from __future__ import annotations

import asyncio
import contextlib
import json
import os
import re
from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING, Any

from jupyter_server.auth.decorator import authorized, ws_authenticated
from jupyter_server.base.handlers import APIHandler, JupyterHandler
from jupyter_server.base.websocket import WebSocketMixin
from jupyter_server.utils import url_path_join
from tornado import web
from tornado.iostream import StreamClosedError
from tornado.websocket import WebSocketClosedError, WebSocketHandler

from .home import Home
from .model.api import API_ROOT
from .model.errors import GpuextError, Unreachable
from .system import module_command, shell_words

if TYPE_CHECKING:
    import httpx

    from .client import HubAddress

EVENTS_PATH = "/gpuext/events"
LOOK_FOR_HUB_S = 0.5
_WAKE = re.compile("(/sessions/[^/]+)/wake")


class Forwarder(APIHandler):
    """The handler that passes one API request on to the hub."""

    auth_resource = "gpuext"
    _forwarding: asyncio.Task[None] | None = None

    @web.authenticated
    @authorized
    async def get(self) -> None:
        await self._serve()

    @web.authenticated
    @authorized(action="execute")  # type: ignore[untyped-decorator]
    async def post(self) -> None:
        await self._serve()

    def on_connection_close(self) -> None:
        if self._forwarding:
            self._forwarding.cancel()

    async def _serve(self) -> None:
        self._forwarding = asyncio.ensure_future(self._forward())
        with contextlib.suppress(asyncio.CancelledError, StreamClosedError):
            await self._forwarding

    async def _forward(self) -> None:
        # Imported here, so that a server which never uses us does not pay for it.
        import httpx

        from .client import ensure_hub, has_had_hub

        request = self.request
        path = request.path.removeprefix(url_path_join(self.base_url, API_ROOT))
        query = {
            name: self.get_query_argument(name) for name in request.query_arguments if name not in ("token", "_xsrf")
        }
        if request.method == "GET" and path == "/sessions" and not has_had_hub(Home.find()):
            self.write("[]")  # every page asks, and that is no reason to start a hub
            return
        if "notebook" in query:  # a page knows only the path under the server's root, and the hub only the real one
            root = Path(self.settings["server_root_dir"]).expanduser()
            query["key"] = os.path.realpath(root / query.pop("notebook").replace("\0", ""))
        try:
            hub = await asyncio.to_thread(ensure_hub, Home.find())
            headers = {**hub.headers, "Accept": request.headers.get("Accept", "*/*")}
            async with contextlib.AsyncExitStack() as stack:
                http = await stack.enter_async_context(_loopback_client())
                body = await _with_environment(request.body, path, hub, http) if request.method == "POST" else None
                sending = http.stream(str(request.method), hub.url(path), params=query, headers=headers, content=body)
                reply = await stack.enter_async_context(sending)
                self.set_status(reply.status_code)
                self.set_header("Content-Type", reply.headers.get("Content-Type", "application/json"))
                async for data in reply.aiter_bytes():
                    self.write(data)
                    await self.flush()
        except (GpuextError, httpx.TransportError) as error:
            if not self._headers_written:
                self.set_status(502)
                failure = Unreachable("The hub does not answer. Try again.", code="hub_unreachable")
                self.write(asdict((error if isinstance(error, GpuextError) else failure).info))


class EventsSocket(WebSocketMixin, JupyterHandler, WebSocketHandler):
    """The hub's events, one to a message, after an empty one that says that they have begun. It waits for a hub."""

    auth_resource = "gpuext"
    _relaying: asyncio.Task[None] | None = None

    @ws_authenticated
    @authorized
    async def get(self) -> None:
        await super().get()

    def open(self, *args: str, **kwargs: str) -> None:
        super().open()
        self._relaying = asyncio.ensure_future(self._relay())

    def on_message(self, message: str | bytes) -> None:
        """Nothing travels that way."""

    def on_close(self) -> None:
        if self._relaying:
            self._relaying.cancel()

    async def _relay(self) -> None:
        import httpx

        from .client import running_hub

        with contextlib.suppress(httpx.TransportError, WebSocketClosedError):
            while not (hub := running_hub(Home.find())):
                await asyncio.sleep(LOOK_FOR_HUB_S)
            async with _loopback_client() as http, http.stream("GET", hub.url("/events"), headers=hub.headers) as reply:
                rest = b""
                await self.write_message("")
                async for data in reply.aiter_bytes():
                    *lines, rest = (rest + data).split(b"\n")
                    for line in (line for line in lines if line.startswith(b"data: ")):
                        await self.write_message(line.removeprefix(b"data: "))
        self.close()


def _loopback_client() -> httpx.AsyncClient:
    import httpx

    return httpx.AsyncClient(trust_env=False, verify=False, timeout=None)


async def _with_environment(body: bytes, path: str, hub: HubAddress, http: httpx.AsyncClient) -> bytes:
    """A browser has no keys, endpoints or secrets. It acts with this server's, and cannot name others."""
    from .environment import laptop

    try:
        fields = {**json.loads(body or b"{}"), "secrets": {}}
    except (ValueError, TypeError, RecursionError):
        return body  # the hub says what is wrong with it
    if waking := _WAKE.fullmatch(path):
        session = (await http.get(hub.url(waking[1]), headers=hub.headers)).json()
        fields["secrets"] = laptop.secrets(session.get("secrets", []))
    fields |= {"provider_environ": laptop.provider_environ(), "environ": laptop.shared_environ()}
    return json.dumps(fields).encode()


def _load_jupyter_server_extension(server: Any) -> None:
    settings = server.web_app.settings
    page = settings.setdefault("page_config_data", {})
    page["gpuextCommand"] = shell_words(module_command("jupyter_gpuext"))
    page["gpuextRoot"] = os.path.realpath(os.path.expanduser(settings["server_root_dir"]))
    routes = [(url_path_join(API_ROOT, ".*"), Forwarder), (EVENTS_PATH, EventsSocket)]
    server.web_app.add_handlers(".*$", [(url_path_join(settings["base_url"], path), kind) for path, kind in routes])
