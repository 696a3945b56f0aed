"""Log in to a rented box: with the key made for it, and with nothing of the user's own SSH set-up."""

from __future__ import annotations

import asyncio

import asyncssh

from ...model.errors import AccessDenied, Unreachable
from ...model.targets import SshAddress
from .asyncssh_transport import CIPHERS, AsyncsshTransport
from .builtin import failure_reason
from .common import CONNECT_TIMEOUT_S, KEEPALIVE_S


def new_key(comment: str) -> tuple[str, str]:
    """The private and the public half, in OpenSSH's formats."""
    key = asyncssh.generate_private_key("ssh-ed25519", comment=comment)
    return key.export_private_key().decode(), key.export_public_key().decode().strip()


async def connect(address: SshAddress, private_key: str, host_key: str | None) -> tuple[AsyncsshTransport, str]:
    """Returns the connection and the box's host key. No provider tells us that key, so the first one is taken."""
    try:
        connection = await asyncssh.connect(
            address.host,
            address.port or 22,
            username=address.user or "root",
            client_keys=[asyncssh.import_private_key(private_key)],
            known_hosts=([asyncssh.import_public_key(host_key)], [], []) if host_key else None,
            preferred_auth="publickey",
            agent_path=None,
            gss_host=None,
            config=None,
            x509_trusted_certs=None,
            encryption_algs=CIPHERS,
            keepalive_interval=KEEPALIVE_S,
            connect_timeout=CONNECT_TIMEOUT_S,
        )
    except asyncssh.PermissionDenied:
        raise AccessDenied(f"{address} refuses the key that it was created with.") from None
    except (OSError, ValueError, asyncio.TimeoutError, asyncssh.Error) as error:
        if host_key and isinstance(error, (asyncssh.HostKeyNotVerifiable, asyncssh.KeyExchangeFailed)):
            raise AccessDenied(f"The host key of {address} has changed, so someone may be posing as it.") from None
        raise Unreachable(f"Cannot reach {address}: {failure_reason(error)}.") from None
    shown = connection.get_server_host_key()
    assert shown
    return AsyncsshTransport([connection]), shown.export_public_key().decode().strip()
