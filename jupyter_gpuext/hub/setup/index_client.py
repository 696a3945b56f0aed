"""Read the laptop's package indexes, with the laptop's logins."""

from __future__ import annotations

import asyncio
import contextlib
import hashlib
import re
import ssl
from collections.abc import AsyncIterator, Mapping
from pathlib import Path
from urllib.parse import unquote, urlsplit

import httpx

from ...environment import index_pages
from ...environment.index_pages import File
from ...environment.indexes import UNKNOWN, Index
from ...model.errors import GpuextError
from ...providers.endpoints import Offline, check_allowed, proxy_for

TIMEOUT_S = 30
CONNECT_S = 8
AT_ONCE = 12


class NoAnswer(GpuextError):
    """An index gave no usable answer. The text goes on from the index's name."""


class OutOfReach(NoAnswer):
    """The laptop cannot connect to an index."""


class TooLarge(NoAnswer):
    """A file is too large to send over the home link."""


class IndexClient:
    """Fetches index pages and files, each page once."""

    def __init__(self, environ: Mapping[str, str]) -> None:
        self._environ = environ
        self._turns = asyncio.Semaphore(AT_ONCE)
        self._clients: dict[str | None, httpx.AsyncClient] = {}
        self._pages: dict[str, asyncio.Future[dict[str, list[File]]]] = {}
        self.out_of_reach: dict[str, OutOfReach] = {}

    async def close(self) -> None:
        for page in self._pages.values():
            page.cancel()
        await asyncio.gather(*self._pages.values(), return_exceptions=True)
        await asyncio.gather(*(client.aclose() for client in self._clients.values()))

    async def files(self, index: Index, package: str) -> list[File]:
        if index == UNKNOWN:
            return []
        if unset := re.search(r"\$\{(\w+)\}", unquote(index.url)):
            raise NoAnswer(f"needs --secret {unset[1]}")
        if (url := index_pages.page_of(index, package)) not in self._pages:
            self._pages[url] = asyncio.ensure_future(self._page(index, url))
        return (await self._pages[url]).get(package, [])

    async def fetch(self, index: Index, file: File, max_bytes: int) -> bytes:
        if file.url.startswith("file:"):
            try:
                if (path := index_pages.local_path(file.url)).stat().st_size > max_bytes:
                    raise TooLarge(f"has it as a file of over {max_bytes >> 20} MB")
                return await asyncio.to_thread(Path.read_bytes, path)
            except OSError:
                raise NoAnswer("cannot be read") from None
        async with self._get(index, file.url) as reply:
            content = await _read(reply, max_bytes)
        if file.sha256 not in ("", hashlib.sha256(content).hexdigest()):
            raise NoAnswer("sent a file that fails its checksum")
        return content

    async def _page(self, index: Index, url: str) -> dict[str, list[File]]:
        try:
            if not index.is_remote:
                return await asyncio.to_thread(index_pages.read_folder, url)
            async with self._get(index, url, Accept=index_pages.ACCEPT) as reply:
                if reply.status_code == 404:
                    return {}
                content = await _read(reply, index_pages.MAX_PAGE_BYTES)
            return await asyncio.to_thread(index_pages.read_page, content, str(reply.url))
        except (OSError, ValueError):
            raise NoAnswer("cannot be read") from None

    @contextlib.asynccontextmanager
    async def _get(self, index: Index, url: str, **headers: str) -> AsyncIterator[httpx.Response]:
        """httpx drops the login when it is sent on to another server."""
        login = index.login if urlsplit(url)[:2] == urlsplit(index.url)[:2] else None
        async with self._turns:
            if index.url in self.out_of_reach:
                raise self.out_of_reach[index.url]
            try:
                async with self._client(url).stream("GET", url, headers=headers, auth=login) as reply:
                    yield reply
            except (httpx.ConnectError, httpx.TimeoutException, httpx.ProxyError, Offline) as error:
                why = "has a certificate that is not trusted" if "CERTIFICATE" in str(error) else "cannot be reached"
                raise self.out_of_reach.setdefault(index.url, OutOfReach(why)) from None
            except (httpx.HTTPError, httpx.InvalidURL, OSError, ValueError):  # their texts may hold the URL
                raise NoAnswer("did not answer") from None

    def _client(self, url: str) -> httpx.AsyncClient:
        async def check(request: httpx.Request) -> None:
            check_allowed(request.url.host, self._environ)

        if (proxy := proxy_for(urlsplit(url).hostname or "", self._environ)) not in self._clients:
            self._clients[proxy] = httpx.AsyncClient(
                trust_env=False,
                verify=self._trust(),
                proxy=proxy,
                follow_redirects=True,
                timeout=httpx.Timeout(TIMEOUT_S, connect=CONNECT_S),
                event_hooks={"request": [check]},
            )
        return self._clients[proxy]

    def _trust(self) -> ssl.SSLContext:
        """A company's index often has a certificate of the company's own."""
        trust = httpx.create_ssl_context(trust_env=False)
        trust.load_default_certs()
        for name in ("PIP_CERT", "SSL_CERT_FILE", "REQUESTS_CA_BUNDLE"):
            with contextlib.suppress(OSError, KeyError):
                trust.load_verify_locations(self._environ[name])
        return trust


async def _read(reply: httpx.Response, max_bytes: int) -> bytes:
    if reply.status_code != 200:
        advice = ", and needs a login in its URL, its variables or ~/.netrc" * (reply.status_code in (401, 403))
        raise NoAnswer(f"answers {reply.status_code}{advice}")
    too_large = TooLarge(f"has it as a file of over {max_bytes >> 20} MB")
    length = reply.headers.get("Content-Length")
    if length and length.isdecimal() and int(length) > max_bytes:
        raise too_large
    content = bytearray()
    async for data in reply.aiter_bytes():
        content += data
        if len(content) > max_bytes:
            raise too_large
    return bytes(content)
