"""Which key and endpoint a request to a provider is made with."""

from __future__ import annotations

import asyncio
import contextlib
import re
from abc import abstractmethod
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Any

from ..link.tasks import within
from ..model import hints
from ..model.errors import BadKey, GpuextError, ProviderError, UnknownOutcome
from .abilities import Keys
from .base import Access
from .endpoints import endpoint, variable
from .http import Api, Reply
from .keys import Key, from_variable
from .rentals import Rental
from .rows import PLAIN_ID


@dataclass(frozen=True)
class Account:
    """A provider's API together with the key that requests are made with."""

    api: Api
    #: None for anonymous access, which only shows prices.
    key: Key | None
    access: Access
    #: The region of the box that the request is about, if any.
    region: str = ""

    @property
    def url(self) -> str:
        return self.api.url

    @property
    def header(self) -> str:
        """The line that authenticates a request."""
        return ": ".join(next(iter(self.api.headers.items())))


class KeyedProvider(Keys):
    """The part of a cloud adapter that finds its key and makes an `Account` of it."""

    name: str
    title: str
    url: str
    #: The vendor's own variable. `GPUEXT_<NAME>_KEY` works for every provider.
    key_variable = ""
    key_word = "key"

    @abstractmethod
    async def describe_account(self, account: Account) -> str:
        """Make a request that needs the key and changes nothing. Returns what is worth telling, such as a balance."""

    def vendor_keys(self, environ: Mapping[str, str]) -> Iterator[Key]:
        """Those in the files of the vendor's own tools."""
        return iter(())

    def variable_keys(self, environ: Mapping[str, str]) -> Iterator[Key]:
        return from_variable(environ, self.key_variable)

    def headers(self, secret: str) -> dict[str, str]:
        return {"Authorization": f"Bearer {secret}"}

    def classify(self, reply: Reply) -> type[ProviderError] | None:
        """The error that a reply is in this provider's own terms. None leaves that to the HTTP status."""
        return None

    def new_id(self, reply: Any, *path: str | int) -> str:
        """The id at `path` in the answer to a create."""
        with contextlib.suppress(LookupError, TypeError):
            for step in path:
                reply = reply[step]
            if type(reply) in (str, int) and re.fullmatch(PLAIN_ID, str(reply)):
                return str(reply)
        raise UnknownOutcome(f"{self.title} did not name what it made.")

    async def key(self, access: Access) -> Key | None:
        """Variables beat `login`, which beats the vendor's files."""
        if access.only_keys is not None:
            return next(iter(access.only_keys), None)
        if not (key := next(self._from_variables(access.environ), None)):
            return await access.keys.get(self.name) or await self._vendor_key(access)
        with contextlib.suppress(GpuextError):
            stored = await access.keys.get(self.name)
            if stored and stored.secret == key.secret:
                return replace(key, is_shared=stored.is_shared)
        return key

    async def check_key(self, access: Access) -> str:
        return await self.describe_account(await self.account(access))

    async def account(self, access: Access, *, or_anonymous: bool = False) -> Account:
        key = await self.key(access)
        if not key and not or_anonymous:
            raise self._no_key()
        return self._account(endpoint(self.name, self.url, access.environ), key, access)

    async def account_for(self, rental: Rental, access: Access) -> Account:
        return (await self.accounts_for(rental, access))[0]

    async def accounts_for(self, rental: Rental, access: Access) -> list[Account]:
        """Every key that we can find, first the one that rented it."""
        keys = [Key(rental.key, "the variable that it was rented with")] if rental.key else []
        trouble: GpuextError = self._no_key()
        try:
            keys += filter(None, [await access.keys.get(self.name)])
        except GpuextError as error:
            trouble = error
        with contextlib.suppress(GpuextError):
            keys += [*(access.only_keys or ()), *self._from_variables(access.environ)]
        keys += self.vendor_keys(access.environ)
        if not keys:
            raise trouble
        distinct = {key.secret: key for key in keys}.values()
        ordered = sorted(distinct, key=lambda key: key.fingerprint != rental.key_fingerprint)
        return [replace(self._account(rental.url, key, access), region=rental.offer.region) for key in ordered]

    async def _vendor_key(self, access: Access) -> Key | None:
        """Of several, the first that is not refused: a key from a second factor expires, and its file stays."""
        keys = list({key.secret: key for key in self.vendor_keys(access.environ)}.values())
        for key in keys[:-1]:
            try:
                await within(self.check_key(replace(access, only_keys=(key,))), 3)
            except BadKey:
                continue
            except (GpuextError, asyncio.TimeoutError):
                pass
            return key
        return keys[-1] if keys else None

    def _from_variables(self, environ: Mapping[str, str]) -> Iterator[Key]:
        yield from from_variable(environ, variable(self.name, "KEY"))
        yield from self.variable_keys(environ)

    def _account(self, url: str, key: Key | None, access: Access) -> Account:
        secret = key.secret if key else None
        headers = self.headers(secret) if secret else {}
        api = Api(self.name, self.title, url, access.environ, secret, headers, self.classify, access.clock)
        return Account(api, key, access)

    def _no_key(self) -> BadKey:
        return BadKey(f"There is no key for {self.title}.", hint=hints.log_in(self.name, "Add one with"))
