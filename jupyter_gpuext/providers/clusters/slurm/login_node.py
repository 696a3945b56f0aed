"""One SSH login for each cluster, kept from job to job, so that a second factor is asked for once."""

from __future__ import annotations

import asyncio
from collections import defaultdict
from collections.abc import Callable

from ....link.transport import Command, Transport
from ....model.targets import SshAddress
from ...base import Access
from ...hosts.ssh import Login, SshLogin


class SharedLogin:
    """A `Transport` that runs each line through `wrap` on a login. Closing it leaves the login open."""

    #: sshd allows one login ten channels, which all sessions on the cluster share.
    shares_login = False

    def __init__(self, login: Transport, wrap: Callable[[str], str]) -> None:
        self._login = login
        self._wrap = wrap
        self._commands: list[Command] = []

    async def start(self, command: str) -> Command:
        self._commands.append(await self._login.start(self._wrap(command)))
        return self._commands[-1]

    def close(self) -> None:
        for command in self._commands:
            command.close()


class LoginNodes:
    """The open SSH logins, by address."""

    def __init__(self) -> None:
        self._ssh = SshLogin()
        self._open: dict[object, Login] = {}
        self._locks: dict[object, asyncio.Lock] = defaultdict(asyncio.Lock)

    async def reach(self, address: SshAddress, access: Access) -> Transport:
        """The caller must not close it."""
        settings = access.settings
        key = (address, settings.ssh_client, settings.ssh_config, settings.identity)
        async with self._locks[key]:
            if login := self._open.get(key):
                if not login.is_closed:  # its keepalives see to that
                    return login
                self._open.pop(key).close()
            self._open[key] = await self._ssh.connect(address, access)
            return self._open[key]
