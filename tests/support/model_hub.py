"""A stand-in for the Hugging Face Hub on loopback, as far as its libraries need one to download."""

import hashlib
import json
import re
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote, urlsplit

import numpy as np

_FILE = re.compile(r"/(.+)/resolve/([^/]+)/(.+)")
_API = re.compile(r"/api/(?:models/|(?=datasets/))(.+?)(?:/(revision|tree|paths-info)/([^/]+)(?:/(.+))?)?")


def safetensors(**arrays):
    header, offset = {}, 0
    for name, array in arrays.items():
        kind = f"{array.dtype.kind.upper()}{8 * array.itemsize}"
        header[name] = {"dtype": kind, "shape": array.shape, "data_offsets": [offset, offset := offset + array.nbytes]}
    text = json.dumps(header).encode()
    return b"".join([len(text).to_bytes(8, "little"), text, *(array.tobytes() for array in arrays.values())])


def weights(seed=0):
    """10 MB."""
    random = np.random.default_rng(seed)
    return {"a": random.standard_normal(2_000_000, "f4"), "b": random.standard_normal(500_000, "f4")}


class ModelHub:
    """Like the real one, it redirects a download to storage at another address, which is to get no token."""

    def __init__(self):
        #: By repository, the files of each commit, oldest first.
        self.commits = {}
        self._stored = {}
        #: By repository, the token that it needs.
        self.tokens = {}
        #: The bytes that it has sent of files.
        self.sent = 0
        self.tokens_at_storage = []
        #: Each download's connection breaks after so many bytes.
        self.breaks_after = None
        self.takes_ranges = True
        self.is_down = False
        handler = type("Handler", (_Handler,), {"hub": self})
        self._servers = [ThreadingHTTPServer(("127.0.0.1", 0), handler) for _ in range(2)]
        self.url, self.storage_url = (f"http://127.0.0.1:{server.server_port}" for server in self._servers)
        for server in self._servers:
            threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        self.env = {"HF_ENDPOINT": self.url, "HF_HUB_DISABLE_TELEMETRY": "1", "HF_HUB_DISABLE_XET": "1"}

    def publish(self, repository, files):
        """Returns the commit, which `main` now is."""
        hashes = {name: hashlib.sha256(data).hexdigest() for name, data in files.items()}
        self._stored |= {hashes[name]: data for name, data in files.items()}
        commit = hashlib.sha1(json.dumps(hashes).encode()).hexdigest()
        self.commits.setdefault(repository, {})[commit] = hashes
        return commit

    def close(self):
        for server in self._servers:
            server.shutdown()
            server.server_close()


class _Handler(BaseHTTPRequestHandler):
    hub: ModelHub

    def log_message(self, *_):
        pass

    def do_GET(self):
        hub, path = self.hub, unquote(urlsplit(self.path).path)
        self.rfile.read(int(self.headers.get("Content-Length", 0)))
        if hub.is_down:
            return self._reply(503)
        if path.startswith("/stored/"):
            hub.tokens_at_storage += self.headers.get_all("Authorization", [])
            return self._send_file(path.split("/")[2])
        api, file = _API.fullmatch(path), _FILE.fullmatch(path)
        if not (api or file):
            return self._reply(404)
        repository, verb, revision, name = api.groups() if api else (file[1], "resolve", file[2], file[3])
        commits = hub.commits.get(repository)
        if not commits:
            return self._reply(404, {"X-Error-Code": "RepoNotFound"})
        if repository in hub.tokens and self.headers.get("Authorization") != f"Bearer {hub.tokens[repository]}":
            return self._reply(401, {"X-Error-Code": "GatedRepo"})
        commit = list(commits)[-1] if revision in (None, "main") else revision
        if commit not in commits:
            return self._reply(404, {"X-Error-Code": "RevisionNotFound"})
        files = commits[commit]
        if name and name not in files:
            return self._reply(404, {"X-Error-Code": "EntryNotFound", "X-Repo-Commit": commit})
        if verb == "resolve":
            about = {"X-Linked-Etag": f'"{files[name]}"', "X-Linked-Size": len(hub._stored[files[name]])}
            place = f"{hub.storage_url}/stored/{files[name]}"
            return self._reply(302, {"X-Repo-Commit": commit, "Location": place, **about})
        listed = [
            {"type": "file", "path": one, "oid": files[one], "size": len(hub._stored[files[one]])} for one in files
        ]
        info = {
            "id": repository.removeprefix("datasets/"),
            "sha": commit,
            "siblings": [{"rfilename": one} for one in files],
        }
        return self._reply(200, body=json.dumps(listed if verb in ("tree", "paths-info") else info).encode())

    do_HEAD = do_POST = do_GET

    def _send_file(self, sha256):
        hub = self.hub
        if sha256 not in hub._stored:
            return self._reply(404)
        whole = hub._stored[sha256]
        asked = hub.takes_ranges and re.fullmatch(r"bytes=(\d+)-(\d*)", self.headers.get("Range", ""))
        data = whole[int(asked[1]) : int(asked[2] or len(whole)) + 1] if asked else whole
        sent = data[: hub.breaks_after]
        hub.sent += len(sent) * (self.command == "GET")
        return self._reply(206 if asked else 200, {"ETag": f'"{sha256}"', "Content-Length": len(data)}, sent)

    def _reply(self, status, headers=(), body=b""):
        try:
            self.send_response(status)
            for name, value in {"Content-Length": len(body), **dict(headers)}.items():
                self.send_header(name, str(value))
            self.end_headers()
            self.wfile.write(b"" if self.command == "HEAD" else body)
        except ConnectionError:  # only the headers were wanted
            pass
