"""A box's requests to a bucket, on a bad network."""

import base64
import http.server
import threading

import pytest
from blake3 import blake3

from jupyter_gpuext.checkpoint.storage import signed_urls
from jupyter_gpuext.checkpoint.storage.store import Store
from jupyter_gpuext.model.errors import GpuextError

CHUNK = b"chunk" * 1000
DIGEST = blake3(CHUNK).hexdigest()


class Flaky(http.server.BaseHTTPRequestHandler):
    def do_GET(self):
        self.server.seen.append(self.path)
        self.send_response(200)
        self.send_header("Content-Length", str(len(CHUNK)))
        self.end_headers()
        self.wfile.write(CHUNK if self.server.seen[1:] else CHUNK[:100])

    def do_CONNECT(self):
        self.server.seen.append(self.headers["Proxy-Authorization"])
        self.send_error(403)


@pytest.fixture
def server(monkeypatch):
    monkeypatch.setattr(signed_urls, "RETRY_DELAYS_S", (0,))
    with http.server.HTTPServer(("127.0.0.1", 0), Flaky) as server:
        server.seen = []
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield server
        server.shutdown()


def test_a_download_that_is_cut_off_is_repeated_and_not_taken_for_damage(server, tmp_path):
    signed_urls.fetch(store := Store(tmp_path), {DIGEST: f"http://127.0.0.1:{server.server_port}/chunk"})
    assert store.get(DIGEST) == CHUNK


def test_a_proxy_gets_its_password(server, tmp_path, monkeypatch):
    here = f"127.0.0.1:{server.server_port}"
    monkeypatch.setenv("https_proxy", f"http://me:p%40ss@{here}")
    monkeypatch.setenv("no_proxy", "")
    with pytest.raises(GpuextError, match="Cannot use the bucket"):
        signed_urls.fetch(Store(tmp_path), {DIGEST: f"https://{here}/chunk"})
    assert server.seen[0] == "Basic " + base64.b64encode(b"me:p@ss").decode()
