"""HTTP: parse, call the route, and turn any failure into JSON in one place."""

from __future__ import annotations

import asyncio
import contextlib
import os
import re
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any
from urllib.parse import unquote

import msgspec
from jupyter_server.auth.decorator import authorized
from jupyter_server.base.handlers import APIHandler
from tornado import web
from tornado.iostream import StreamClosedError

from ...model import api
from ...model.errors import GpuextError, UsageError
from ..core import Hub
from ..state.events import Caller, current_caller
from . import openapi
from .cells_socket import CellsSocket
from .routes import Call, Route
from .via_routes import ROUTES

#: A listener that falls this far behind is cut off, and starts again from `GET /sessions`.
MAX_UNSENT_EVENTS = 10_000
#: A proxy or an HTTP library hangs up on a stream that is silent for long, and that would cancel an attach.
QUIET_S = 20


class HubHandler(APIHandler):
    """What every HTTP handler of the hub shares."""

    auth_resource = "gpuext"

    def initialize(self, hub: Hub, routes: Sequence[Route] = ()) -> None:
        self.hub = hub
        self._routes = {route.method: route for route in routes}
        self._hung_up = asyncio.Event()

    def on_connection_close(self) -> None:
        self._hung_up.set()

    def decode_argument(self, value: bytes, name: str | None = None) -> str:
        try:
            return value.decode()
        except UnicodeDecodeError:
            raise web.HTTPError(400, reason="The URL is not UTF-8") from None

    def write_error(self, status_code: int, **kwargs: Any) -> None:
        self.finish(msgspec.json.encode(api.ErrorInfo("GpuextError", f"The hub answered: {self._reason}.")))

    def send_now(self, data: bytes) -> asyncio.Future[None]:
        self.write(data)
        sent = self.flush()
        sent.add_done_callback(lambda future: future.cancelled() or future.exception())
        return sent


class RouteHandler(HubHandler):
    """Serves the routes of one path, as JSON or as a stream of events that ends with the result."""

    @web.authenticated
    @authorized
    async def get(self, **params: str) -> None:
        await self._serve(params)

    @web.authenticated
    @authorized
    async def post(self, **params: str) -> None:
        await self._serve(params)

    async def _serve(self, params: dict[str, str]) -> None:
        if not (route := self._routes.get(str(self.request.method))):
            raise web.HTTPError(405 if self._routes else 404)
        if len(self.request.body) > api.MAX_REQUEST_BYTES:
            raise web.HTTPError(413, reason=f"The request is over {api.MAX_REQUEST_BYTES >> 20} MiB")
        query = {name: value for name in route.query if (value := self.get_query_argument(name, None, strip=False))}
        streaming = route.returns is api.Outcome and api.EVENT_LINES in self.request.headers.get("Accept", "")
        caller = Caller(is_streaming=streaming)
        asked: list[api.Event] = []

        def on_event(event: api.Event) -> None:
            is_for_caller = event.session == caller.session if event.session else current_caller.get() is caller
            # An open question is published again for each command that comes after it.
            if is_for_caller and event.type in ("progress", "notice", "prompt", "answered") and event not in asked:
                asked.extend([event] * (event.type == "prompt"))
                self.send_now(msgspec.json.encode(event) + b"\n")

        with contextlib.ExitStack() as stack:
            if streaming:
                self.set_header("Content-Type", api.EVENT_LINES)
                stack.enter_context(self.hub.events.listening(on_event))
            work = asyncio.ensure_future(self._run(route, query | params, caller))
            hung_up = asyncio.ensure_future(self._hung_up.wait())
            while not (await asyncio.wait([work, hung_up], timeout=QUIET_S, return_when=asyncio.FIRST_COMPLETED))[0]:
                if streaming:
                    self.send_now(b"\n")
            hung_up.cancel()
        if not work.done():
            if route.cancellable:
                work.cancel()
            self.hub.events.withdraw_prompts(caller)
            await asyncio.wait([work])
            return
        result = work.result()
        if isinstance(result, GpuextError):
            for text in caller.warnings * streaming:
                self.write(msgspec.json.encode(api.Event("warning", caller.session, text)) + b"\n")
            info = result.info
            if info.code == "needs_consent" and info.hint and caller.has_said_no:
                info.hint = replace(info.hint, steps=())
            self.set_status(200 if streaming else result.http_status)
            result = api.Event("error", caller.session, error=info) if streaming else info
        elif streaming:
            result = api.Event("outcome", caller.session, outcome=result)
        media = api.EVENT_LINES if streaming else "application/json"
        self.finish(msgspec.json.encode(result) + b"\n", set_content_type=media)

    async def _run(self, route: Route, params: dict[str, str], caller: Caller) -> Any:
        async def send(event: api.Event) -> None:
            if caller.is_streaming:
                await asyncio.wait([self.send_now(msgspec.json.encode(event) + b"\n")])

        current_caller.set(caller)
        try:
            body = _decode(self.request.body, route.takes)
            caller.consent(yes=getattr(body, "yes", False), may_interrupt=getattr(body, "interrupt", False))
            with self.hub.serving_request():
                result = await route.run(Call(self.hub, params, body, self._hints(), send))
            if isinstance(result, api.Outcome):
                result.warnings.extend(caller.warnings)
            return result
        except GpuextError as error:
            return error
        except OSError as error:
            self.log.exception("%s failed", route.path)
            return GpuextError(f"The hub could not go on: {error}. Put that right and try again.")
        except Exception:
            self.log.exception("%s failed", route.path)
            return GpuextError(
                f"The hub met a fault of its own. Please report it, with {self.hub.home.hub_log}.", code="internal"
            )
        finally:
            caller.finish()

    def _hints(self) -> list[Path]:
        cwd = unquote(self.request.headers.get(api.CWD_HEADER, ""))
        return [Path(cwd)] if os.path.isabs(cwd) and "\0" not in cwd else []


class EventsHandler(HubHandler):
    """Streams every session's events."""

    @web.authenticated
    @authorized
    async def get(self) -> None:
        self.set_header("Content-Type", "text/event-stream")
        self.set_header("Cache-Control", "no-cache")
        unsent = 0

        def on_sent(_: object) -> None:
            nonlocal unsent
            unsent = 0

        def on_event(event: api.Event) -> None:
            nonlocal unsent
            if (unsent := unsent + 1) > MAX_UNSENT_EVENTS:
                self._hung_up.set()
            else:
                self.send_now(b"data: " + msgspec.json.encode(event) + b"\n\n").add_done_callback(on_sent)

        with self.hub.events.listening(on_event), contextlib.suppress(StreamClosedError):
            await self.send_now(b": connected\n\n")
            for event in self.hub.events.open_prompts:
                on_event(event)
            await self._hung_up.wait()


class OpenApiHandler(HubHandler):
    """Serves the OpenAPI document."""

    @web.authenticated
    @authorized
    def get(self) -> None:
        self.finish(msgspec.json.encode(openapi.document()))


def _decode(body: bytes, kind: Any) -> Any:
    # No path, variable or argument can hold one, and each call that got it would fail in a way of its own.
    if rb"\u0000" in body.replace(rb"\\", b""):
        raise UsageError("The request holds a zero byte. Take it out, and try again.")
    try:
        return msgspec.json.decode(body or b"{}", type=kind) if kind else None
    except (msgspec.DecodeError, UnicodeDecodeError, RecursionError) as error:
        raise UsageError(f"The request is not valid: {error}. See {api.API_ROOT}/openapi.json.") from None


def handlers(hub: Hub) -> list[tuple[str, type[web.RequestHandler], dict[str, Any]]]:
    table: list[tuple[str, type[web.RequestHandler], dict[str, Any]]] = [
        ("/events", EventsHandler, {}),
        ("/openapi.json", OpenApiHandler, {}),
        ("/sessions/{session}/cells", CellsSocket, {}),
    ]
    for path in dict.fromkeys(route.path for route in ROUTES):
        table.append((path, RouteHandler, {"routes": [route for route in ROUTES if route.path == path]}))
    table.append(("/.*", RouteHandler, {}))
    return [
        (api.API_ROOT + re.sub(r"{(\w+)}", r"(?P<\1>[^/]+)", path), handler, {"hub": hub, **extra})
        for path, handler, extra in table
    ]
