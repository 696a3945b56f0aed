"""Requests to a provider's API. Every failure leaves here as an error named for the caller's next move."""

from __future__ import annotations

import asyncio
import contextlib
import email.utils
import functools
import ssl
import time
from collections.abc import Awaitable, Callable, Mapping
from dataclasses import dataclass, field
from typing import Any, TypeVar
from urllib.parse import urlsplit

import httpx
import msgspec

from .. import __version__
from ..link.tasks import within
from ..model import hints
from ..model.errors import (
    BadKey,
    NoCapacity,
    NoCredit,
    ProviderError,
    RateLimited,
    Transient,
    UnknownOutcome,
    UsageError,
)
from ..model.text import last_lines
from ..retry import Backoff, retry
from .clock import Clock
from .endpoints import check_allowed, proxy_for

T = TypeVar("T")
USER_AGENT = f"jupyter-gpuext/{__version__}"
TIMEOUT_S = 30
MAX_REPLY_BYTES = 100 << 20
#: For how long in all a request waits out rate limits.
RATE_LIMIT_PATIENCE_S = 60
TRANSIENT_DELAYS_S = (0.2, 0.8)


class Missing(ProviderError):
    """What the request names does not exist."""


class BadUrl(Transient):
    """The URL is not valid, so nothing was sent."""


@dataclass(frozen=True)
class Reply:
    """An HTTP response, read whole."""

    #: What it answers: the method and the path.
    request: str
    status: int
    content: bytes
    headers: Mapping[str, str]

    @functools.cached_property
    def json(self) -> Any:
        with contextlib.suppress(ValueError, RecursionError):
            return msgspec.json.decode(self.content)
        return None

    def says(self, *phrases: str) -> bool:
        text = self.content[:4000].decode(errors="replace").lower()
        return any(phrase in text for phrase in phrases)


#: Names the error that a reply is in this provider's own terms, or gives None to leave that to its status.
Classifier = Callable[[Reply], type[ProviderError] | None]


async def send(method: str, url: str, environ: Mapping[str, str], *, title: str, **options: Any) -> Reply:
    """One attempt. `Transient` means that nothing was sent, and `UnknownOutcome` that no answer came."""
    host = urlsplit(url).hostname or ""
    check_allowed(host, environ)
    try:
        client = httpx.AsyncClient(
            trust_env=False,
            verify=_trust(environ.get("SSL_CERT_FILE")),
            proxy=proxy_for(host, environ),
            headers={"User-Agent": USER_AGENT},
            timeout=httpx.Timeout(TIMEOUT_S, connect=10),
        )
    except (OSError, ValueError, ImportError, httpx.InvalidURL):
        raise UsageError("HTTPS_PROXY or SSL_CERT_FILE cannot be used. Correct it, or unset it.") from None

    async def exchange() -> Reply:
        async with client, client.stream(method, url, **options) as response:
            content = bytearray()
            async for data in response.aiter_bytes():
                content += data
                if len(content) > MAX_REPLY_BYTES:
                    raise UnknownOutcome(f"{title} sent more than {MAX_REPLY_BYTES >> 20} MB. Try again later.")
            return Reply(f"{method} {urlsplit(url).path}", response.status_code, bytes(content), response.headers)

    try:
        return await within(exchange(), 4 * TIMEOUT_S)
    except (httpx.ConnectError, httpx.ConnectTimeout, httpx.ProxyError) as error:
        reason = "its certificate is not trusted" if "CERTIFICATE" in str(error) else "no connection"
        raise Transient(f"Cannot reach {title}: {reason}. Check your network, then try again.") from None
    except httpx.InvalidURL:  # by a cursor or a name from an earlier reply
        raise BadUrl(f"{title} sent a reply that we cannot read. Try again later.") from None
    except (httpx.HTTPError, asyncio.TimeoutError):
        raise UnknownOutcome(f"{title} did not answer. Try again.") from None


async def despite_rate_limits(attempt: Callable[[], Awaitable[T]]) -> T:
    """A request that was rate limited was not carried out, so any request may be sent again."""
    backoff = Backoff(1, 15)
    waited_s = 0.0
    while True:
        try:
            return await attempt()
        except RateLimited as error:
            delay_s = max(error.retry_after_s or backoff.next(), 0.1)
            waited_s += delay_s
            if waited_s > RATE_LIMIT_PATIENCE_S:
                raise
        await asyncio.sleep(delay_s)


async def despite_faults(attempt: Callable[[], Awaitable[T]]) -> T:
    """For a request that is safe to carry out twice."""
    try:
        return await retry(lambda: despite_rate_limits(attempt), (Transient, UnknownOutcome), TRANSIENT_DELAYS_S)
    except UnknownOutcome as error:
        raise Transient(str(error)) from None


def failure(kind: type[ProviderError], name: str, title: str, reason: str) -> ProviderError:
    said = f" ({reason})" if reason else ""
    if kind is BadKey:
        return BadKey(f"{title} refused the key{said}.", hint=hints.log_in(name))
    texts = {
        NoCredit: f"{title} wants credit, a payment method or more quota{said}. Put that right in its console.",
        NoCapacity: f"{title} no longer has it{said}.",
        RateLimited: f"{title} is limiting our requests. Try again later.",
        Transient: f"{title} has a fault{said}. Try again later.",
        UnknownOutcome: f"{title} has a fault{said}. Try again later.",
    }
    return kind(texts.get(kind, f"{title} refused the request{said}."))


@dataclass(frozen=True)
class Api:
    """One provider's API, as one account."""

    name: str
    title: str
    url: str
    environ: Mapping[str, str] = field(repr=False)
    key: str | None = field(repr=False)
    headers: Mapping[str, str] = field(repr=False)
    classify: Classifier
    clock: Clock

    async def get(self, path: str, **query: str | int | None) -> Any:
        given = {name: value for name, value in query.items() if value is not None}
        return await despite_faults(lambda: self.once("GET", path, query=given))

    async def get_part(self, path: str, name: str | None, kind: type[T]) -> T:
        return self.part(await self.get(path), name, kind)

    async def call(self, method: str, path: str, body: object = None) -> Any:
        """For a request that is safe to carry out twice."""
        return await despite_faults(lambda: self.once(method, path, body))

    async def once(self, method: str, path: str, body: object = None, query: Mapping[str, Any] | None = None) -> Any:
        """Returns the reply's JSON, or None where it has none."""
        options = {"json": body, "params": query, "headers": self.headers}
        asked_at = self.clock.now()
        reply = await send(method, self.url + path, self.environ, title=self.title, **options)
        self.clock.hear(reply.headers, asked_at)
        if not (kind := self.classify(reply) or _by_status(reply)):
            return reply.json
        error = failure(kind, self.name, self.title, self.reason(reply))
        if isinstance(error, RateLimited):
            error.retry_after_s = _retry_after(reply.headers.get("Retry-After"))
        raise error

    def reason(self, reply: Reply) -> str:
        said = reply.json
        while isinstance(said, dict):
            said = next(filter(None, map(said.get, ("msg", "message", "detail", "error", "title"))), None)
        text = said if isinstance(said, str) else f"HTTP {reply.status}"
        return last_lines(text.replace(self.key, "…") if self.key else text)[:200]

    def part(self, data: Any, name: str | None, kind: type[T]) -> T:
        """The field `name` of a reply, or all of it. Raises if that is no `kind`, so that it is never read as empty."""
        found = data if name is None else data.get(name) if isinstance(data, dict) else None
        if not isinstance(found, kind):
            raise Transient(f"{self.title} sent a reply that we cannot read. Try again later.")
        return found


def _by_status(reply: Reply) -> type[ProviderError] | None:
    if 200 <= reply.status < 300:
        return None
    if reply.status >= 500 or reply.status == 408:
        return UnknownOutcome
    kinds = {401: BadKey, 402: NoCredit, 404: Missing, 429: RateLimited}
    # A 403 that is not JSON comes from a firewall or a CDN, and says nothing about the key.
    return BadKey if reply.status == 403 and reply.json else kinds.get(reply.status, ProviderError)


def _retry_after(text: str | None) -> float | None:
    with contextlib.suppress(ValueError, OverflowError):
        return float(int(text or ""))
    with contextlib.suppress(TypeError, ValueError, OverflowError):
        return email.utils.parsedate_to_datetime(text or "").timestamp() - time.time()
    return None


@functools.cache
def _trust(certificates: str | None) -> ssl.SSLContext:
    """Loading the certificates takes longer than a request, so it is done once."""
    return (
        ssl.create_default_context(cafile=certificates) if certificates else httpx.create_ssl_context(trust_env=False)
    )
