"""Ask a source's server about it, and download it. With the standard library, as a new box has no packages yet."""

from __future__ import annotations

import contextlib
import functools
import hashlib
import http.client
import importlib
import os
import secrets
import ssl
import urllib.error
import urllib.request
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import IO, Any
from urllib.parse import quote, urljoin, urlsplit

from ...retry import retry_blocking
from ..storage.manifest import Source
from . import caches, download_marks

ASK_TIMEOUT_S = 10
TIMEOUT_S = 60
RETRY_DELAYS_S = (0.5, 2, 5)
_MOST_REDIRECTS = 10
_REDIRECTS = (301, 302, 303, 307, 308)


class Unavailable(Exception):
    """A source cannot be had. The text says why, and holds no token."""


class NoAnswer(Unavailable):
    """A source cannot be had for now."""


class NeedsToken(Unavailable):
    """A source is not given to this machine's login."""


def version_of(source: Source) -> str:
    """What its server calls the content that it would give the next box. For a file of the Hub, the SHA-256."""
    if os.environ.get("HF_HUB_OFFLINE", "").upper() in ("1", "ON", "YES", "TRUE") and source.kind != "url":
        raise NoAnswer("HF_HUB_OFFLINE is set")
    with _opened(source, "HEAD" if source.kind == "hub" else "GET", {}, ASK_TIMEOUT_S) as reply:
        if source.kind == "dataset":
            return source.revision
        tag = str(reply.headers.get("X-Linked-Etag") or reply.headers.get("ETag") or "").removeprefix("W/").strip('"')
        if source.kind == "url" and reply.headers.get("Content-Length") != str(source.size):
            raise Unavailable("its server has another file at that address now")
        return tag or str(reply.headers.get("Last-Modified") or "")


@contextlib.contextmanager
def downloaded(source: Source, on_bytes: Callable[[int], None]) -> Iterator[Path]:
    """Yields the whole and checked file. It then stays in the cache, unless another is in its place there."""
    place = caches.download_place(source)
    partial = place.with_name(f".gpuext-{secrets.token_hex(4)}.partial")
    try:
        try:
            place.parent.mkdir(parents=True, exist_ok=True)
            with open(partial, "wb") as file:
                _download(source, file, on_bytes)
        except OSError as error:
            raise Unavailable(f"it cannot be written to the cache ({error.strerror})") from None
        download_marks.mark(partial)
        yield partial
        if not os.path.lexists(place):
            partial.rename(place)
    finally:
        with contextlib.suppress(OSError):
            partial.unlink()


def _download(source: Source, file: IO[bytes], on_bytes: Callable[[int], None]) -> None:
    digest = hashlib.sha256()

    def get_more() -> None:
        """A connection that breaks after it has brought something is no failure: the next goes on from there."""
        start = file.tell()
        with _opened(source, "GET", {"Range": f"bytes={start}-"} if start else {}, TIMEOUT_S) as reply:
            repeated = 0 if reply.status == 206 else start
            while file.tell() < source.size and (data := _read(reply)):
                news = data[repeated:]
                repeated -= len(data) - len(news)
                file.write(news)
                digest.update(news)
                on_bytes(len(news))
        if file.tell() == start:
            raise NoAnswer("its download breaks off")

    while file.tell() < source.size:
        retry_blocking(get_more, NoAnswer, RETRY_DELAYS_S)
    if digest.hexdigest() != source.sha256:
        raise Unavailable("its server has another file at that address now")


def _read(reply: Any) -> bytes:
    with contextlib.suppress(OSError, http.client.HTTPException):
        return bytes(reply.read(1 << 20))
    return b""


def _address(source: Source) -> str:
    """Of the Hub that this machine is set to, so that no checkpoint can have the token sent elsewhere."""
    if source.kind == "url":
        return source.path
    hub = (os.environ.get("HF_ENDPOINT") or "https://huggingface.co").rstrip("/")
    if source.kind == "dataset":
        return f"{hub}/api/datasets/{source.repository}/revision/{source.revision}"
    return f"{hub}/{source.repository}/resolve/{source.revision}/{quote(source.path)}"


def _token() -> str:
    if token := os.environ.get("HF_TOKEN") or os.environ.get("HUGGING_FACE_HUB_TOKEN"):
        return token.strip()
    with contextlib.suppress(OSError, ValueError):
        path = Path(os.environ.get("HF_TOKEN_PATH") or caches.hugging_face_home() / "token")
        return path.expanduser().read_text().strip()
    return ""


def _opened(source: Source, method: str, headers: dict[str, str], timeout_s: float) -> Any:
    url = _address(source)
    origin = urlsplit(url)[:2]
    token = _token() if source.kind != "url" else ""
    for _ in range(_MOST_REDIRECTS):
        login = {"Authorization": f"Bearer {token}"} if token and urlsplit(url)[:2] == origin else {}
        reply = _request(url, method, {"User-Agent": "jupyter-gpuext", **headers, **login}, timeout_s)
        # The Hub's redirect to its storage is what tells a file's hash.
        if reply.status < 300 or (method == "HEAD" and reply.status < 400 and "X-Linked-Etag" in reply.headers):
            return reply
        reply.close()
        if reply.status not in _REDIRECTS:
            raise _refusal(reply.status, is_hub=source.kind != "url", has_token=bool(token))
        url = urljoin(url, reply.headers.get("Location", ""))
    raise Unavailable("its server redirects without end")


def _request(url: str, method: str, headers: dict[str, str], timeout_s: float) -> Any:
    """An opener with these handlers alone follows no redirect, raises for no status, and opens no local file."""
    opener = urllib.request.OpenerDirector()
    opener.add_handler(urllib.request.ProxyHandler())
    opener.add_handler(urllib.request.UnknownHandler())
    opener.add_handler(urllib.request.HTTPHandler())
    if url.startswith("https:"):
        opener.add_handler(urllib.request.HTTPSHandler(context=_certificates()))
    try:
        return opener.open(urllib.request.Request(url, headers=headers, method=method), timeout=timeout_s)
    except (OSError, http.client.HTTPException) as error:
        cause = error.reason if isinstance(error, urllib.error.URLError) else error
        why = getattr(cause, "strerror", None) or type(cause).__name__
        raise NoAnswer(f"{urlsplit(url).hostname} does not answer ({why})") from None
    except ValueError:  # its text may hold a header
        raise Unavailable("its address or the token is not valid") from None


@functools.cache
def _certificates() -> ssl.SSLContext:
    """A bare image, or Python on macOS, may have none but those that the libraries bring."""
    context = ssl.create_default_context()
    with contextlib.suppress(ImportError, OSError):
        context.load_verify_locations(importlib.import_module("certifi").where())
    return context


def _refusal(status: int, *, is_hub: bool, has_token: bool) -> Unavailable:
    if status in (401, 403) and is_hub:  # without a token, the Hub answers so for what does not exist too
        why = "the token does not open it" if has_token else "it needs a token, or is gone"
        return NeedsToken(f"{why} (HTTP {status})")
    if status in (404, 410):
        return Unavailable(f"it is gone (HTTP {status})")
    return (NoAnswer if status >= 500 or status in (408, 429) else Unavailable)(f"its server answers HTTP {status}")
