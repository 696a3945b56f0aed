"""A machine that the user can already log in to."""

from __future__ import annotations

from decimal import Decimal
from pathlib import Path

from ...link.ssh import builtin as ssh_builtin
from ...link.ssh import system_client as ssh_system
from ...link.ssh.asyncssh_transport import AsyncsshTransport
from ...link.ssh.common import SshOptions
from ...link.transport import Transport
from ...model.capabilities import Capabilities
from ...model.errors import UsageError
from ...model.offers import Offer
from ...model.targets import SshAddress, Target
from ...settings import Settings
from ..abilities import Stop
from ..base import Access, Box, Provider

Login = AsyncsshTransport | ssh_system.SystemSsh


class SshLogin:
    """Logs in to a host with the user's own SSH set-up."""

    def __init__(self) -> None:
        self._remembered: dict[str, str] = {}

    async def connect(self, address: SshAddress, access: Access) -> Login:
        settings = access.settings
        options = SshOptions(access.context.environ, access.ask, settings.ssh_config, settings.identity)
        if settings.ssh_client == "system":
            return await ssh_system.connect(address, options)
        return await ssh_builtin.connect(address, options, self._remembered)


def check_ssh_files(settings: Settings) -> None:
    for flag, path in (("--ssh-config", settings.ssh_config), ("--identity", settings.identity)):
        if path and not Path(path).exists():
            raise UsageError(f"There is no file {path}. Check the path given for {flag}.")


def remote_root(label: str, settings: Settings) -> str:
    base = settings.remote_dir or "~/.gpuext"
    return f"{base.rstrip('/')}/{label}" if base.startswith(("/", "~")) else f"~/{base}/{label}"


class SshProvider(Stop, Provider):
    """The provider for `ssh://` targets. The host outlives the box, so only `connect` has anything to do."""

    title = "an SSH host"
    capabilities = Capabilities(can_stop=True, borrowed=True)

    def __init__(self, state: Path) -> None:
        self._login = SshLogin()

    async def offers(self, target: Target, access: Access) -> list[Offer]:
        check_ssh_files(access.settings)
        return [Offer("ssh", Decimal(0))]

    def root(self, label: str, session: str, access: Access) -> str:
        return remote_root(label, access.settings)

    async def connect(self, box: Box, access: Access) -> Transport:
        assert box.target.address
        return await self._login.connect(box.target.address, access)

    async def create(self, box: Box, access: Access) -> None:
        pass

    stop = start = destroy = create
