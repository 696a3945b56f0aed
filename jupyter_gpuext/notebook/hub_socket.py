"""The relay's WebSocket, on a thread of its own. It reconnects, and hands each record over exactly once."""

from __future__ import annotations

import asyncio
import contextlib
import threading
from collections.abc import Callable
from typing import Protocol

from tornado.httpclient import HTTPClientError, HTTPRequest
from tornado.iostream import StreamClosedError
from tornado.websocket import WebSocketClientConnection, WebSocketError, websocket_connect

from ..checkpoint.debugging import never_pause
from ..client import ensure_hub
from ..environment.laptop import secrets, shared_environ
from ..home import Home
from ..model.errors import GpuextError
from ..protocol import CLIENT_VERSION, from_client, records, to_client
from ..protocol.from_client import FromClient
from ..protocol.messages import encode
from ..protocol.to_client import CLOSE_STOPPING, Piece, ToClient

#: Output is confirmed at once, or a kernel that is killed now would have it shown again. The rest can wait.
LAZY_ACK_S = 0.02


class Receiver(Protocol):
    """What the socket's thread calls as messages arrive."""

    def on_hub_message(self, message: ToClient) -> None: ...

    def on_record(self, record: records.Record) -> None: ...

    def on_cursor_moved(self) -> None: ...


class HubSocket:
    """A connection to one session's WebSocket."""

    def __init__(
        self,
        home: Home,
        session: str,
        relay: str,
        receiver: Receiver,
        after_output: Callable[[Callable[[], None]], None],
    ) -> None:
        self._home = home
        self._session = session
        self._relay = relay
        self._receiver = receiver
        self._after_output = after_output
        self._loop = asyncio.new_event_loop()
        self._connection: WebSocketClientConnection | None = None
        self._wanted = asyncio.Event()
        self._closed = False
        #: Their values go to each new hub, which stores none.
        self.secret_names: list[str] = []
        #: The hub was stopped on purpose, and is left alone until something is sent.
        self.is_resting = False
        #: Sent again on each new connection, until `forget`. The other side drops repeats.
        self._unfinished: dict[str, dict[str, bytes]] = {}
        self._standing: dict[str, bytes] = {}
        self._record = bytearray()
        self._unconfirmed: dict[str, int] = {}
        self._confirming: asyncio.TimerHandle | None = None
        #: The last record handled, by journal.
        self.cursors: dict[str, int] = {}

    def start(self) -> None:
        never_pause(threading.Thread(target=self._run, name="gpuext-relay", daemon=True)).start()

    def send(self, message: FromClient, *, until_end_of: str | None = None) -> None:
        self.call_soon(self._send, encode(message), message.tag(), until_end_of)

    def keep(self, message: FromClient, *, until_end_of: str) -> None:
        """As `send`, but only on the next connection."""
        self.call_soon(self._keep, encode(message), message.tag(), until_end_of)

    def stand_by(self, message: FromClient, name: str) -> None:
        """For a setting, which each hub gets first, and which is not worth starting one for."""
        self.call_soon(self._stand_by, encode(message), name)

    def forget(self, request_id: str) -> None:
        self.call_soon(self._unfinished.pop, request_id, None)

    def close(self) -> None:
        self._closed = True
        self.call_soon(self._hang_up)

    def call_soon(self, callback: Callable[..., object], *args: object) -> None:
        """On the socket's thread."""
        with contextlib.suppress(RuntimeError):  # the loop has ended
            self._loop.call_soon_threadsafe(callback, *args)

    def _run(self) -> None:
        try:
            self._loop.run_until_complete(self._stay_connected())
        finally:
            self._loop.close()

    async def _stay_connected(self) -> None:
        failures = 0
        while not self._closed:
            try:
                close_code = await self._converse()
                failures = 0
            except (GpuextError, OSError, HTTPClientError, WebSocketError, StreamClosedError) as error:
                close_code = None
                failures = failures + 1
                if isinstance(error, GpuextError) or failures > 20:
                    close_code = CLOSE_STOPPING
                    failures = 0
                    for request_id in list(self._unfinished):
                        del self._unfinished[request_id]
                        text = f"Cannot reach the hub. {error}"
                        self._receiver.on_hub_message(to_client.Ended.failure(request_id, "GpuextError", text))
            # After a crash the hub is started again at once, as nothing else would put the session to sleep.
            if close_code == CLOSE_STOPPING and not self._unfinished and not self._closed:
                self._wanted.clear()
                self.is_resting = True
                await self._wanted.wait()
                self.is_resting = False
            await asyncio.sleep(0.05 * (1 + failures))

    async def _converse(self) -> int | None:
        hub = ensure_hub(self._home)
        request = HTTPRequest(hub.url(f"/sessions/{self._session}/cells", "ws"), headers=hub.headers)
        ended = asyncio.Event()

        def on_message(data: str | bytes | None) -> None:
            if isinstance(data, bytes):
                self._receive(to_client.read(data))
            else:
                ended.set()

        connection = await websocket_connect(request, on_message_callback=on_message)
        self._connection = connection
        try:
            if connection.protocol:  # or a request waits 40 ms behind the last confirmation
                connection.protocol.set_nodelay(True)
            hello = from_client.Hello(
                CLIENT_VERSION, self._relay, self.cursors, shared_environ(), secrets(self.secret_names)
            )
            self._write(encode(hello))
            for frames in (self._standing, *self._unfinished.values()):
                for data in frames.values():
                    self._write(data)
            if self._closed:
                self._hang_up()
            await ended.wait()
        finally:
            self._connection = None
            connection.close()
        return connection.close_code

    def _hang_up(self) -> None:
        self._wanted.set()
        if self._connection:
            self._confirm(self._unconfirmed)
            self._connection.close()

    def _send(self, data: bytes, kind: str, request_id: str | None) -> None:
        if request_id:
            self._keep(data, kind, request_id)
        self._wanted.set()
        self._write(data)

    def _stand_by(self, data: bytes, name: str) -> None:
        self._standing[name] = data
        self._write(data)

    def _keep(self, data: bytes, kind: str, request_id: str) -> None:
        self._unfinished.setdefault(request_id, {})[kind] = data

    def _write(self, data: bytes) -> None:
        if self._connection:
            with contextlib.suppress(WebSocketError):
                self._connection.write_message(data, binary=True).add_done_callback(
                    lambda sent: sent.cancelled() or sent.exception()
                )

    def _receive(self, message: ToClient | None) -> None:
        if isinstance(message, Piece):
            self._add_piece(message)
        elif message:
            self._closed = self._closed or isinstance(message, to_client.Dismissed)
            self._receiver.on_hub_message(message)

    def _add_piece(self, piece: Piece) -> None:
        if not piece.offset:  # a record that was cut off starts again
            self._record = bytearray()
        self._record += piece.body  # now, while the next piece travels, and not all at the end
        if piece.offset + len(piece.body) >= piece.size:
            whole = self._record
            self._record = bytearray()
            self._take_record(whole, piece.journal, piece.seq)

    def _take_record(self, data: bytearray, journal: str, seq: int) -> None:
        is_output = False
        if seq > self.cursors.get(journal, 0):
            # A record that cannot be read is passed over: meeting it again and again would stop all output.
            with contextlib.suppress(GpuextError, KeyError, TypeError, ValueError, IndexError):
                record = records.read(data)
                is_output = not isinstance(record, records.Done)
                self._receiver.on_record(record)
            self.cursors[journal] = seq
            self._receiver.on_cursor_moved()
        self._unconfirmed[journal] = seq
        if is_output and self._confirming and self._confirming.when() > self._loop.time():
            self._confirming.cancel()
            self._confirming = None
        self._confirming = self._confirming or self._loop.call_later(
            0 if is_output else LAZY_ACK_S, self._confirm_when_shown
        )

    def _confirm_when_shown(self) -> None:
        shown = self._unconfirmed
        self._unconfirmed = {}
        self._confirming = None
        self._after_output(lambda: self.call_soon(self._confirm, shown))

    def _confirm(self, shown: dict[str, int]) -> None:
        for journal, seq in shown.items():
            self._write(encode(from_client.Ack(journal, seq)))
