"""Move chunks between a store and a bucket, through addresses that each allow one request for a short time."""

from __future__ import annotations

import base64
import http.client
import threading
import urllib.request
from collections.abc import Callable, Iterable, Mapping
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from urllib.parse import unquote, urlsplit

from ...model.errors import Damaged, GpuextError, UsageError
from ...retry import retry_blocking
from .manifest import CHUNK_BYTES
from .store import Store

AT_ONCE = 16
TIMEOUT_S = 60
RETRY_DELAYS_S = (0.5, 2, 5)

_pool = ThreadPoolExecutor(AT_ONCE, "gpuext-bucket")
_local = threading.local()


class _BucketFault(GpuextError):
    """A failure that may pass."""


def send(store: Store, urls: Mapping[str, str], headers: Mapping[str, str]) -> None:
    """`urls` are by digest."""
    list(_pool.map(lambda digest: request("PUT", urls[digest], store.get(digest), headers), urls))


def fetch(store: Store, urls: Mapping[str, str]) -> None:
    """Raises `Damaged` for a chunk that is missing or is not what its name says."""

    def one(digest: str) -> None:
        if store.put(_read(urls[digest]))[0] != digest:
            raise Damaged("A piece of the checkpoint is damaged in the bucket. Restore an earlier one.")

    list(_pool.map(one, urls))


def with_range(place: str, offset: int, size: int) -> str:
    """For `fetch`: a chunk within a file, which is in a bucket or on this machine."""
    return f"{place}#{offset}+{size}"


def put_stream(url: str, size: int, content: Callable[[], Iterable[bytes]], headers: Mapping[str, str]) -> None:
    headers = {**headers, "Content-Length": str(size)}
    retry_blocking(lambda: _request_once("PUT", url, content(), headers), _BucketFault, RETRY_DELAYS_S)


def _read(url: str) -> bytes:
    place, has_range, span = url.rpartition("#")
    if not has_range:
        return request("GET", url, None, {})
    offset, size = map(int, span.split("+"))
    if "://" in place:
        return request("GET", place, None, {"Range": f"bytes={offset}-{offset + size - 1}"})
    with open(Path(place).expanduser(), "rb") as file:
        file.seek(offset)
        return file.read(size)


def request(method: str, url: str, body: bytes | None, headers: Mapping[str, str]) -> bytes:
    return retry_blocking(lambda: _request_once(method, url, body, headers), _BucketFault, RETRY_DELAYS_S)


def _request_once(method: str, url: str, body: bytes | Iterable[bytes] | None, headers: Mapping[str, str]) -> bytes:
    """No error holds the URL, because it grants access."""
    parts = urlsplit(url)

    def failure(kind: type[GpuextError], trouble: str) -> GpuextError:
        return kind(f"Cannot use the bucket at {parts.hostname}: {trouble}. Check it, or use --store laptop.")

    connection = _connection(parts.scheme, parts.netloc)
    try:
        connection.request(method, f"{parts.path}?{parts.query}", body, dict(headers))
        response = connection.getresponse()
        data = response.read(CHUNK_BYTES + 1)
        if response.length and len(data) <= CHUNK_BYTES:  # cut off, which would pass for a damaged chunk
            raise http.client.IncompleteRead(data)
    except (OSError, http.client.HTTPException) as error:
        connection.close()
        raise failure(_BucketFault, getattr(error, "strerror", None) or type(error).__name__) from None
    except GpuextError:  # of the body, half of which has gone out
        connection.close()
        raise
    if not response.isclosed():
        connection.close()
    if response.status < 300:
        return data
    if response.status in (404, 416) and method == "GET":
        raise Damaged("A piece of the checkpoint is missing from the bucket. Restore an earlier one.")
    may_pass = response.status >= 500 or response.status == 429
    raise failure(_BucketFault if may_pass else GpuextError, f"it answered {response.status} {response.reason}")


def _connection(scheme: str, host: str) -> http.client.HTTPConnection:
    """One for each thread, kept open: a new one would cost more than a chunk."""
    known: dict[str, http.client.HTTPConnection] = vars(_local).setdefault("connections", {})
    if host not in known:
        proxy = None if urllib.request.proxy_bypass(host) else urllib.request.getproxies().get("https")
        if scheme == "http":
            known[host] = http.client.HTTPConnection(host, timeout=TIMEOUT_S)
        elif proxy:
            known[host] = _through(proxy, host)
        else:
            known[host] = http.client.HTTPSConnection(host, timeout=TIMEOUT_S)
    return known[host]


def _through(proxy: str, host: str) -> http.client.HTTPConnection:
    try:
        parts = urlsplit(proxy if "://" in proxy else f"http://{proxy}")
        connection = http.client.HTTPSConnection(parts.hostname or "", parts.port or 80, timeout=TIMEOUT_S)
    except (ValueError, http.client.InvalidURL):  # not echoed: it may hold a password
        raise UsageError("HTTPS_PROXY cannot be used. Correct it, or unset it.") from None
    login = base64.b64encode(unquote(f"{parts.username}:{parts.password or ''}").encode()).decode()
    connection.set_tunnel(host, headers={"Proxy-Authorization": f"Basic {login}"} if parts.username else None)
    return connection
