"""Credentials for the built-in client, offered as ssh would offer them."""

from __future__ import annotations

import contextlib
from collections.abc import Sequence
from pathlib import Path

import asyncssh

from ...model.api import Ask
from ...model.text import printable

DEFAULT_KEYS = [f"~/.ssh/id_{kind}" for kind in ("ed25519", "ecdsa", "rsa", "ed25519_sk", "ecdsa_sk")]
_UNREADABLE = (OSError, ValueError)


class Login(asyncssh.SSHClient):
    """One attempt to log in to one host.

    `remembered` holds the passphrases and passwords that worked, in memory only, so that a dropped link
    reconnects unattended.
    """

    def __init__(
        self,
        who: str,
        ask: Ask,
        remembered: dict[str, str],
        identities: Sequence[str],
        certificates: Sequence[str],
        agent_keys: Sequence[asyncssh.SSHKeyPair],
        identities_only: bool,
    ) -> None:
        self._who = who
        self._ask = ask
        self._remembered = remembered
        self._certificates = [Path(name).expanduser() for name in certificates]
        self._keys: list[asyncssh.SSHKeyPair] = []
        self._locked: list[Path] = []
        self._password: str | None = None
        self._questions_left = 3
        self.unknown_host_key: asyncssh.SSHKey | None = None
        self.greeted = False

        named: list[asyncssh.SSHKeyPair] = []
        for path in (Path(name).expanduser() for name in identities or DEFAULT_KEYS):
            in_agent = [key for key in agent_keys if key.public_data == _public_half(path)]
            named += in_agent or self._load(path)
        others = [] if identities_only else [key for key in agent_keys if key not in named]
        self._keys = named + others if identities else others + named

    def validate_host_public_key(self, host: str, addr: str, port: int, key: asyncssh.SSHKey) -> bool:
        self.unknown_host_key = key
        return False

    async def public_key_auth_requested(self) -> Sequence[asyncssh.SSHKeyPair] | None:
        self.greeted = True
        while not self._keys and self._locked:
            path = self._locked.pop(0)
            for _ in range(3):
                passphrase = await self._ask(f"Passphrase for {path}:", "secret")
                if not passphrase:
                    break
                with contextlib.suppress(*_UNREADABLE):
                    self._keys = self._read(path, passphrase)
                    self._remembered[str(path)] = passphrase
                    break
        keys = self._keys
        self._keys = []
        return keys or None

    async def password_auth_requested(self) -> str | None:
        self._password = self._remembered.pop(self._who, None)
        if self._password is None:
            self._password = await self._question(f"Password for {self._who}:", secret=True)
        return self._password

    def kbdint_auth_requested(self) -> str | None:
        return "" if self._questions_left else None

    async def kbdint_challenge_received(
        self, name: str, instructions: str, lang: str, prompts: Sequence[tuple[str, bool]]
    ) -> Sequence[str] | None:
        answers = []
        for prompt, echo in prompts:
            text = printable(f"({self._who}) {instructions}\n{prompt}" if instructions else f"({self._who}) {prompt}")
            answer = await self._question(text, secret=not echo)
            if answer is None:
                return None
            answers.append(answer)
        return answers

    def auth_completed(self) -> None:
        if self._password is not None:
            self._remembered[self._who] = self._password

    async def _question(self, text: str, *, secret: bool) -> str | None:
        self.greeted = True
        if not self._questions_left:
            return None
        answer = await self._ask(text, "secret" if secret else "text")
        self._questions_left = 0 if answer is None else self._questions_left - 1
        return answer

    def _load(self, path: Path) -> list[asyncssh.SSHKeyPair]:
        try:
            return self._read(path, self._remembered.get(str(path)))
        except _UNREADABLE as error:
            if "passphrase" in str(error).lower():
                self._locked.append(path)
            return []

    def _read(self, path: Path, passphrase: str | None) -> list[asyncssh.SSHKeyPair]:
        return list(asyncssh.load_keypairs([path], passphrase, [c for c in self._certificates if c.exists()]))


def _public_half(path: Path) -> bytes | None:
    for candidate in (Path(f"{path}.pub"), path):
        with contextlib.suppress(*_UNREADABLE):
            return asyncssh.read_public_key(candidate).public_data
    return None
