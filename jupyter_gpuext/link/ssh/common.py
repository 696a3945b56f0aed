"""What the built-in SSH client and the system's have in common: their inputs, and how they word a failure."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass

from ...model.api import Ask
from ...model.errors import AccessDenied, Unreachable, needs_consent

CONNECT_TIMEOUT_S = 10
KEEPALIVE_S = 15


@dataclass(frozen=True)
class SshOptions:
    """How to reach one host, and whom to ask for a passphrase."""

    #: The client's environment, for `SSH_AUTH_SOCK` and `PATH`.
    environ: Mapping[str, str]
    ask: Ask
    config: str = ""
    identity: str = ""


def unreachable(host: object, reason: str) -> Unreachable:
    return Unreachable(f"Cannot reach {host}: {reason}. Check the address and your network or VPN, then try again.")


def key_refused(host: object) -> AccessDenied:
    return AccessDenied(
        f"{host} refused your login. Check the user name, and give the right key with --identity FILE "
        "or add it with ssh-add."
    )


def host_key_changed(host: object, entry: str) -> AccessDenied:
    return AccessDenied(
        f"The host key of {host} has changed, so someone may be posing as it. If the host was rebuilt, "
        f"remove the old key with `ssh-keygen -R {entry}` and try again."
    )


def host_key_unknown(host: object) -> AccessDenied:
    refusal = needs_consent(
        f"The host key of {host} is not in known_hosts, and was not accepted.",
        "Log in once with ssh to check and save it, or add --yes to trust the key that it shows now.",
    )
    return AccessDenied(refusal.message, code=refusal.code, hint=refusal.hint)
