"""Providers' keys: those that `login` stored, and help with finding those of the vendors' own tools."""

from __future__ import annotations

import asyncio
import contextlib
import hashlib
import re
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import msgspec

from ..link.tasks import within
from ..model.errors import Damaged, GpuextError, UsageError, newer_format
from ..settings import read_text
from ..system import write_atomically

FORMAT_VERSION = 1
SERVICE = "jupyter-gpuext"
#: A keyring may wait for ever for somebody to unlock it.
KEYRING_TIMEOUT_S = 30


@dataclass(frozen=True)
class Key:
    """A provider's API key, and where it was found."""

    secret: str = field(repr=False)
    #: The variable or file that it came from, in words.
    source: str
    #: It is in a client's environment, where a later hub cannot look it up.
    is_fleeting: bool = False
    #: The user lets boxes hold it, so that they can end themselves.
    is_shared: bool = False

    @property
    def fingerprint(self) -> str:
        return hashlib.sha256(self.secret.encode()).hexdigest()[:16]


def clean_key(text: str, source: str) -> str:
    """Strip what a paste adds. A key goes into headers and scripts, so the rest must be plain."""
    secret = text.strip().strip("\"'").removeprefix("Bearer ").strip()
    if not re.fullmatch(r"[\w.:+/=~@-]{1,4096}", secret, re.ASCII):
        raise UsageError(f"{source} is not a key: it is empty, or has spaces or odd characters. Copy the key again.")
    return secret


def from_variable(environ: Mapping[str, str], name: str) -> Iterator[Key]:
    if environ.get(name, "").strip():
        yield Key(clean_key(environ[name], name), name, is_fleeting=True)


def from_file(path: Path, extract: Callable[[str], Any] = str) -> Iterator[Key]:
    """The key in another tool's file. A file that cannot be read gives none."""
    with contextlib.suppress(GpuextError, ValueError, LookupError, TypeError, AttributeError, RecursionError):
        found = extract(read_text(path))
        if isinstance(found, str):
            yield Key(clean_key(found, str(path)), str(path))


def key_in_lines(text: str) -> str | None:
    """From a line such as `apiKey: KEY` or `api_key = KEY`."""
    found = re.search(r"^\s*api[_-]?key\s*[:=]\s*(\S+)", text, re.IGNORECASE | re.MULTILINE)
    return found[1] if found else None


def user_home(environ: Mapping[str, str]) -> Path:
    return Path(environ.get("HOME") or Path.home())


@dataclass
class _Entry:
    #: None means that it is in the keyring.
    key: str | None
    shared: bool


@dataclass
class _File:
    version: int = FORMAT_VERSION
    providers: dict[str, _Entry] = field(default_factory=dict)


class KeyStore:
    """The keys that `login` stored: in the keyring if there is one, else in a private file, which lists both."""

    def __init__(self, path: Path, installation: str) -> None:
        self._path = path
        self._installation = installation

    async def get(self, provider: str) -> Key | None:
        if not (entry := self._read().providers.get(provider)):
            return None
        if entry.key:
            return Key(entry.key, str(self._path), is_shared=entry.shared)
        if not (secret := await self._keyring("get_password", provider)):
            raise GpuextError(f"Your keyring does not give up the key. Unlock it, or run `gpuext login {provider}`.")
        return Key(secret, "your keyring", is_shared=entry.shared)

    async def put(self, provider: str, secret: str, *, shared: bool) -> str:
        """Returns where it went."""
        self._read()
        await self._keyring("set_password", provider, secret)
        in_keyring = await self._keyring("get_password", provider) == secret
        stored = self._read()
        stored.providers[provider] = _Entry(None if in_keyring else secret, shared)
        write_atomically(self._path, msgspec.json.encode(stored), durable=True)
        return "your keyring" if in_keyring else str(self._path)

    async def forget(self, provider: str) -> bool:
        stored = self._read()
        if not (entry := stored.providers.pop(provider, None)):
            return False
        write_atomically(self._path, msgspec.json.encode(stored), durable=True)
        if not entry.key:
            await self._keyring("delete_password", provider)
        return True

    def _read(self) -> _File:
        try:
            data = msgspec.json.decode(self._path.read_bytes(), type=dict[str, Any])
            if data.get("version") != FORMAT_VERSION:
                raise newer_format(str(self._path), data.get("version"), FORMAT_VERSION)
            return msgspec.convert(data, _File)
        except FileNotFoundError:
            return _File()
        except (OSError, ValueError):
            raise Damaged(f"{self._path} cannot be read. Remove it, and run `gpuext login` again.") from None

    async def _keyring(self, method: str, provider: str, *arguments: str) -> str | None:
        def call() -> Any:
            import keyring  # slow, and most commands do not need it

            return getattr(keyring, method)(SERVICE, f"{provider}@{self._installation}", *arguments)

        with contextlib.suppress(Exception):  # each backend has errors of its own
            found = await within(asyncio.to_thread(call), KEYRING_TIMEOUT_S)
            return found if isinstance(found, str) else None
        return None
