"""A `--store` bucket. Its keys stay in the hub, and a box gets addresses that each allow one request, briefly."""

from __future__ import annotations

import asyncio
import contextlib
import importlib.util
import json
import re
import secrets
import time
from collections.abc import Collection, Iterator, Mapping
from datetime import datetime, timedelta, timezone
from pathlib import Path
from typing import Any, Literal
from urllib.parse import urlsplit

from blake3 import blake3

from ...checkpoint.storage.manifest import CHUNK_BYTES, is_digest
from ...checkpoint.storage.signed_urls import with_range
from ...model.errors import BadKey, GpuextError, UsageError
from ...model.stores import BucketAddress
from ...model.text import last_lines
from ...providers.clouds.aws import credentials as aws_credentials
from ...providers.endpoints import check_allowed, is_loopback, proxy_for
from .away_copies import AwayCopies, Located

SIGNED_FOR = timedelta(minutes=15)
#: A lifecycle rule may delete chunks meanwhile.
LISTING_LASTS_S = 300
DESCRIPTION = "session.json"
MAX_DESCRIPTION_BYTES = 256 << 20
_RETRIES = {"max_retries": 2, "retry_timeout": timedelta(seconds=20)}
_STATUS = re.compile(r"\b[345]\d\d [A-Z][A-Za-z ]+|<(?:Code|Message)>([^<]{1,200})<")


class Bucket:
    """One session's chunks, in a folder of their own."""

    def __init__(
        self, address: BucketAddress, session: str, environ: Mapping[str, str], away: AwayCopies | None = None
    ) -> None:
        self._environ = environ
        self._away = away or AwayCopies()
        self._has_aws_keys = address.scheme in ("s3", "r2")
        for name in ["obstore", *["botocore"] * self._has_aws_keys]:
            if not importlib.util.find_spec(name):
                raise GpuextError(
                    f"--store needs {name}. Run `pip install 'jupyter-gpuext[store]'`, then `gpuext hub stop`."
                )
        self.address = address
        self._obstore = importlib.import_module("obstore")
        self._folder = "/".join(filter(None, [address.prefix, "gpuext", session]))
        #: What a request that writes must carry.
        self.headers = {"x-ms-blob-type": "BlockBlob"} if address.scheme == "az" else {}
        self._known: set[str] | None = None
        self._listed_at = 0.0
        with self._telling():
            self._store = _OPENERS[address.scheme](importlib.import_module("obstore.store"), address, environ)

    async def missing(self, digests: Collection[str]) -> list[str]:
        if self._known is None or abs(time.time() - self._listed_at) > LISTING_LASTS_S:
            self._known = await self._list()
            self._listed_at = time.time()
        return [digest for digest in digests if digest not in self._known]

    def note_stored(self, digests: Collection[str]) -> None:
        if self._known is not None:
            self._known.update(digests)
        for digest in digests:
            self._away.located.pop(digest, None)

    async def remove_damaged(self, digests: Collection[str]) -> None:
        """So that the next checkpoint with this content stores it again. A box's word is not taken for it."""
        self._known = await self._list()
        with self._telling():
            for digest in self._known.intersection(digests):
                stored = await self._obstore.get_async(self._store, self._path(digest))
                if stored.meta["size"] > CHUNK_BYTES or blake3(bytes(await stored.bytes_async())).hexdigest() != digest:
                    await self._obstore.delete_async(self._store, self._path(digest))
                    self._known.discard(digest)

    async def sign(self, method: Literal["GET", "PUT"], digests: list[str]) -> dict[str, str]:
        located = self._away.located if method == "GET" else {}
        elsewhere = {digest: located[digest] for digest in digests if digest in located}
        own = [digest for digest in digests if digest not in elsewhere]
        urls = await self._sign(method, list(map(self._path, own)), SIGNED_FOR)
        return dict(zip(own, urls, strict=True)) | await self.sign_ranges(elsewhere)

    async def sign_ranges(self, places: Located) -> dict[str, str]:
        keys = sorted({key for key, _, _ in places.values()})
        urls = dict(zip(keys, await self._sign("GET", keys, SIGNED_FOR), strict=True))
        return {digest: with_range(urls[key], offset, size) for digest, (key, offset, size) in places.items()}

    def box_folder(self, box: str) -> str:
        return f"{self._folder}/boxes/{box}"

    async def sign_for_box(self, box: str, count: int, seconds: float) -> list[str]:
        """Each lets it write one file of its own folder, and nothing else."""
        keys = [f"{self.box_folder(box)}/{number}" for number in range(count)]
        return await self._sign("PUT", keys, timedelta(seconds=seconds))

    async def describe(self, description: bytes) -> None:
        await self._check_keys()
        with self._telling():
            await self._obstore.put_async(self._store, self._path(DESCRIPTION), description)

    async def descriptions(self) -> dict[str, bytes]:
        """Of every session at this address, by its folder."""
        await self._check_keys()
        with self._telling():
            listed = await self._obstore.list_with_delimiter_async(self._store, self._folder.rpartition("/")[0])
        folders = listed["common_prefixes"]
        found = await asyncio.gather(*(self.read(f"{one}/{DESCRIPTION}", MAX_DESCRIPTION_BYTES) for one in folders))
        return {folder: data for folder, data in zip(folders, found, strict=True) if data}

    async def read(self, key: str, most_bytes: int) -> bytes:
        """Empty if there is no such file."""
        await self._check_keys()
        with self._telling(), contextlib.suppress(FileNotFoundError):
            stored = await self._obstore.get_async(self._store, key)
            if stored.meta["size"] > most_bytes:
                raise GpuextError(f"{key} in {self.address} is too large to be ours. Delete it.")
            return bytes(await stored.bytes_async())
        return b""

    async def remove_unused_copies(self) -> None:
        """What boxes wrote, once it has been taken in and no checkpoint needs it."""
        needed = {key for key, _, _ in self._away.located.values()}
        waiting = tuple(f"{self.box_folder(one.folder)}/" for one in self._away.writers.values())
        keys = await self._keys(f"{self._folder}/boxes")
        await self._delete_keys([key for key in keys if key not in needed and not key.startswith(waiting)])

    async def keep_only(self, digests: Collection[str]) -> None:
        stored = await self._list()
        await self._delete(stored - set(digests))
        for digest in [one for one in self._away.located if one in stored or one not in digests]:
            del self._away.located[digest]
        await (self.remove_unused_copies() if digests else self._delete_keys(await self._keys(self._folder)))

    async def remove(self, digests: Collection[str]) -> None:
        await self._delete(await self._list() & set(digests))

    async def _delete(self, unneeded: set[str]) -> None:
        if unneeded:
            self._known = self._known and self._known - unneeded
            await self._delete_keys(list(map(self._path, unneeded)))

    async def _delete_keys(self, keys: list[str]) -> None:
        if keys:
            with self._telling():
                await self._obstore.delete_async(self._store, keys)

    async def _sign(self, method: Literal["GET", "PUT"], keys: list[str], lasts: timedelta) -> list[str]:
        if not keys:
            return []
        await self._check_keys()
        with self._telling():
            return list(await self._obstore.sign_async(self._store, method, keys, lasts))

    async def check(self, *, may_write: bool) -> None:
        await self._list()
        if may_write:
            with self._telling():
                await self._obstore.put_async(self._store, self._path("probe"), b"")
                await self._obstore.delete_async(self._store, self._path("probe"))

    async def _check_keys(self) -> None:
        """The library would hide why there are none."""
        if self._has_aws_keys:
            await _aws_keys(self.address, self._environ)

    async def _list(self) -> set[str]:
        return set(filter(is_digest, (key.rpartition("/")[2] for key in await self._keys(self._folder))))

    async def _keys(self, folder: str) -> list[str]:
        await self._check_keys()
        with self._telling():
            return [one["path"] for one in await self._obstore.list(self._store, folder).collect_async()]

    def _path(self, digest: str) -> str:
        return f"{self._folder}/{digest}"

    @contextlib.contextmanager
    def _telling(self) -> Iterator[None]:
        """The library's own text is long, and may hold a signed address."""
        try:
            yield
        except GpuextError:
            raise
        except Exception as error:
            said = dict.fromkeys(match[1] or match[0].strip() for match in _STATUS.finditer(str(error)))
            why = last_lines("; ".join(said)) or "it cannot be reached, or its key cannot be read"
            raise GpuextError(
                f"Cannot use {self.address}: {why.rstrip('.')}. Check the bucket's name, region and key."
            ) from None


class Buckets:
    """The buckets that a session's checkpoints are in. `--store` may change, and earlier ones stay where they are."""

    def __init__(self, session: str, away: AwayCopies) -> None:
        self._session = session
        self._away = away
        self.environ: dict[str, str] = {}
        self._open: dict[BucketAddress, Bucket] = {}

    def use_keys(self, environ: Mapping[str, str]) -> None:
        """Besides those that it has."""
        self.replace_keys(aws_credentials.merged(self.environ, environ))

    def replace_keys(self, environ: dict[str, str]) -> None:
        if environ != self.environ:
            self.environ = environ
            self._open = {}

    def at(self, address: BucketAddress) -> Bucket:
        if address not in self._open:
            self._open[address] = Bucket(address, self._session, self.environ, self._away)
        return self._open[address]


async def check_bucket(address: BucketAddress, environ: Mapping[str, str], *, may_write: bool) -> None:
    bucket = await asyncio.to_thread(Bucket, address, f"probe-{secrets.token_hex(4)}", environ)
    await bucket.check(may_write=may_write)


def _s3(stores: Any, address: BucketAddress, environ: Mapping[str, str]) -> Any:
    endpoint = aws_credentials.endpoint_of(environ, "s3")
    region = aws_credentials.region_of(environ)
    if address.scheme == "r2":
        account = endpoint or _need(environ, address, "R2_ACCOUNT_ID")
        endpoint = endpoint or f"https://{account}.r2.cloudflarestorage.com"
        region = "auto"
    endpoint = endpoint or f"https://s3.{region}.amazonaws.com"

    async def keys() -> dict[str, Any]:
        """They count as nearly expired, so that botocore is asked each time, and renews them when it sees fit."""
        found = await _aws_keys(address, environ)
        until = datetime.now(timezone.utc) + timedelta(minutes=1)
        given = {"access_key_id": found.access_key, "secret_access_key": found.secret_key, "token": found.token}
        return {**given, "expires_at": until}

    # Given a source of keys, the library looks neither at the hub's own variables nor for a metadata service.
    options = _options(endpoint, "AWS_ENDPOINT_URL, or the profile's endpoint_url,", environ)
    return stores.S3Store(address.bucket, endpoint=endpoint, region=region, credential_provider=keys, **options)


async def _aws_keys(address: BucketAddress, environ: Mapping[str, str]) -> Any:
    if not (keys := await asyncio.to_thread(aws_credentials.keys_of, environ)):
        raise BadKey(
            f"{address} needs AWS_ACCESS_KEY_ID, or an AWS profile. Set that up where Jupyter or `gpuext` starts."
        )
    return keys


def _gcs(stores: Any, address: BucketAddress, environ: Mapping[str, str]) -> Any:
    path = _need(environ, address, "GOOGLE_APPLICATION_CREDENTIALS")
    key = {}
    with contextlib.suppress(OSError, ValueError, TypeError):
        key = dict(json.loads(Path(path).read_bytes()))
    if "private_key" not in key:  # no other kind can sign an address
        raise BadKey(f"{address} needs a service account's key. Point GOOGLE_APPLICATION_CREDENTIALS at its JSON file.")
    options = _options(key.get("gcs_base_url", "https://storage.googleapis.com"), "gcs_base_url", environ)
    return stores.GCSStore(address.bucket, service_account_key=json.dumps(key), **options)


def _azure(stores: Any, address: BucketAddress, environ: Mapping[str, str]) -> Any:
    account, key = (_need(environ, address, f"AZURE_STORAGE_ACCOUNT_{what}") for what in ("NAME", "KEY"))
    endpoint = environ.get("AZURE_STORAGE_ENDPOINT") or f"https://{account}.blob.core.windows.net"
    options = _options(endpoint, "AZURE_STORAGE_ENDPOINT", environ)
    return stores.AzureStore(address.bucket, account_name=account, account_key=key, endpoint=endpoint, **options)


_OPENERS = {"s3": _s3, "r2": _s3, "gs": _gcs, "az": _azure}


def _options(endpoint: str, source: str, environ: Mapping[str, str]) -> dict[str, Any]:
    parts = urlsplit(endpoint)
    if not parts.hostname or parts.scheme not in ("https", "http" if is_loopback(parts.hostname) else ""):
        raise UsageError(f"{source} is not an https URL, so checkpoints would travel unencrypted. Correct it.")
    check_allowed(parts.hostname, environ)
    proxy = proxy_for(parts.hostname, environ)
    client = {"allow_http": parts.scheme == "http", **({"proxy_url": proxy} if proxy else {})}
    return {"client_options": client, "retry_config": _RETRIES}


def _need(environ: Mapping[str, str], address: BucketAddress, name: str) -> str:
    if not environ.get(name):
        raise BadKey(f"{address} needs {name}. Set it where Jupyter or `gpuext` starts, and try again.")
    return environ[name]
