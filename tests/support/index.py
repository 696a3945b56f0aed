"""A package index on loopback, over a folder of wheels."""

import base64
import hashlib
import threading
import zipfile
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

from packaging.utils import canonicalize_name


class Index(ThreadingHTTPServer):
    def __init__(self, folder, login=None):
        """`login` is the `user:password` that it demands."""
        super().__init__(("127.0.0.1", 0), _Handler)
        folder.mkdir(exist_ok=True)
        self.folder, self.login = folder, login
        self.url = f"http://127.0.0.1:{self.server_port}/simple"
        #: What it answers to everything, if that is a refusal.
        self.status = None
        self.gives_digests = True
        self.fetched = []
        threading.Thread(target=self.serve_forever, daemon=True).start()

    @property
    def url_with_login(self):
        return self.url.replace("//", f"//{self.login}@")

    def close(self):
        self.shutdown()
        self.server_close()

    def link(self, path):
        if not self.gives_digests:
            return f'<a href="/files/{path.name}">{path.name}</a>'
        with zipfile.ZipFile(path) as wheel:
            metadata = wheel.read(next(name for name in wheel.namelist() if name.endswith(".dist-info/METADATA")))
        whole, inner = (hashlib.sha256(content).hexdigest() for content in (path.read_bytes(), metadata))
        return f'<a href="/files/{path.name}#sha256={whole}" data-core-metadata="sha256={inner}">{path.name}</a>'


class _Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        index, (kind, _, name) = self.server, self.path.strip("/").partition("/")
        given = base64.b64decode(self.headers.get("Authorization", "").removeprefix("Basic ")).decode()
        wheels = {path.name: path for path in index.folder.glob("*.whl")}
        own = [path for file, path in wheels.items() if canonicalize_name(file.partition("-")[0]) == name]
        if index.status or (index.login and given != index.login):
            self._answer(index.status or 401)
        elif kind == "simple" and own:
            self._answer(200, "\n".join(map(index.link, own)).encode())
        elif kind == "files" and name in wheels:
            index.fetched += [name] * (self.command == "GET")
            self._answer(200, wheels[name].read_bytes())
        elif kind == "files" and (path := wheels.get(name.removesuffix(".metadata"))):
            with zipfile.ZipFile(path) as wheel:
                self._answer(200, wheel.read(next(n for n in wheel.namelist() if n.endswith(".dist-info/METADATA"))))
        else:
            self._answer(200 if kind == "simple" and not name else 404)

    do_HEAD = do_GET

    def _answer(self, status, body=b""):
        self.send_response(status)
        self.send_header("Content-Type", "text/html")
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        self.wfile.write(body * (self.command == "GET"))

    def log_message(self, *arguments):
        pass
