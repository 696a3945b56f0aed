"""HTTP on a loopback port: one thread per connection, and the freedom to hang up instead of answering."""

import contextlib
import json
import socket
import threading
import time
from dataclasses import dataclass, field
from http.server import BaseHTTPRequestHandler
from typing import Any
from urllib.parse import parse_qsl, urlsplit


@dataclass
class Request:
    method: str
    path: str
    query: dict
    headers: Any = field(repr=False)
    raw: bytes = field(repr=False)
    time: float = field(default_factory=time.monotonic)
    op: str = "other"
    body: Any = None
    account_key: bool = False  # whether it carried the account's key


@dataclass
class Reply:
    """A body of bytes goes out as it is, and any other as JSON."""

    status: int
    body: Any = b""
    headers: dict = field(default_factory=dict)


class Refusal(Exception):
    def __init__(self, status, body, headers=None):
        self.reply = Reply(status, body, headers or {})


class Listener:
    """`answer` takes a Request and gives a Reply, or None to close the connection."""

    def __init__(self, answer):
        self.answer = answer
        self._socket = socket.create_server(("127.0.0.1", 0), backlog=128)
        self._open = {self._socket}
        self.origin = f"http://127.0.0.1:{self._socket.getsockname()[1]}"
        threading.Thread(target=self._accept, daemon=True).start()

    def close(self):
        for each in self._open.copy():
            with contextlib.suppress(OSError):
                each.shutdown(socket.SHUT_RDWR)
        self._socket.close()

    def _accept(self):
        with contextlib.suppress(OSError):
            while True:
                threading.Thread(target=self._serve, args=self._socket.accept(), daemon=True).start()

    def _serve(self, connection, address):
        self._open.add(connection)
        with connection, contextlib.suppress(OSError):
            _Handler(connection, address, self)
        self._open.discard(connection)


class _Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def do_GET(self):
        url = urlsplit(self.path)
        raw = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        query = dict(parse_qsl(url.query, keep_blank_values=True))
        reply = self.server.answer(Request(self.command, url.path, query, self.headers, raw))
        if reply is None:
            self.close_connection = True
            return
        data = reply.body if isinstance(reply.body, bytes) else json.dumps(reply.body).encode()
        self.send_response(reply.status)
        for name, value in {"Content-Type": "application/json", "Content-Length": len(data), **reply.headers}.items():
            self.send_header(name, str(value))
        self.end_headers()
        self.wfile.write(data)

    do_POST = do_PUT = do_PATCH = do_DELETE = do_GET

    def log_message(self, *_):
        pass
