"""The targets of `attach`, and their parser."""

from __future__ import annotations

import functools
import re
from dataclasses import dataclass

from .errors import UsageError
from .text import printable, quoted, suggestion
from .wishes import Wish, looks_like_gpus, parse_wish

MAX_TARGET_LENGTH = 300
_NEXT_STEP = "Use a GPU such as A100, H100:8 or 24GB, or local, or ssh://[user@]host[:port], slurm://host or k8s://."
#: Stands for whichever provider has the best offer.
CLOUD = "cloud"
_SCHEMES = {"slurm": "slurm", "sbatch": "slurm", "k8s": "k8s", "kube": "k8s", "kubernetes": "k8s"}
# No part may start with "-": the system's ssh would read it as an option.
_ADDRESS = re.compile(
    r"(?:(?P<user>\w[\w.@+-]*)@)?"
    r"(?:\[(?P<ipv6>[0-9A-Fa-f:.]+)\]|(?P<host>\w[\w.+-]*))"
    r"(?::(?P<port>[0-9]{1,5}))?/?"
)


@dataclass(frozen=True)
class SshAddress:
    """A host, with its user and port where they are given."""

    host: str
    user: str | None = None
    port: int | None = None

    def __str__(self) -> str:
        host = f"[{self.host}]" if ":" in self.host else self.host
        return (f"{self.user}@" if self.user else "") + host + (f":{self.port}" if self.port else "")


@dataclass(frozen=True)
class Target:
    """The parsed argument of `attach`: a GPU to rent, or a machine or cluster to use."""

    provider: str
    address: SshAddress | None = None
    wish: Wish | None = None
    #: A kubeconfig's. Empty is its current one.
    context: str = ""
    #: A partition or a namespace. Empty is the default one.
    place: str = ""

    @property
    def is_named_machine(self) -> bool:
        """It is reached with the user's own access."""
        return not self.wish and self.provider != "local"

    def __str__(self) -> str:
        if not self.is_named_machine:
            return str(self.wish or self.provider)
        # The name of an EKS context has a slash in it, so the last slash is the one that counts.
        place = f"/{self.place}" if self.place or "/" in self.context else ""
        return f"{self.provider}://{self.address or self.context}{place}"


def parse_address(text: str, scheme: str = "ssh") -> SshAddress:
    if re.match(r"[^@/]*:[^@]*@", text):
        raise UsageError("A password cannot be part of the target. Leave it out: you are asked for it.")
    match = _ADDRESS.fullmatch(text)
    port = int(match["port"]) if match and match["port"] else None
    if not match or (port is not None and not 0 < port < 65536):
        raise UsageError(
            f"{quoted(text)} is not an SSH address. Write {scheme}://[user@]host[:port], with a port up to 65535; "
            "a folder on the host goes in --remote-dir."
        )
    return SshAddress(match["ipv6"] or match["host"], match["user"], port)


@functools.lru_cache(maxsize=256)
def is_for_rent(target: str) -> bool:
    return parse_target(target).wish is not None


def parse_target(text: str) -> Target:
    text = text.strip()
    if len(text) > MAX_TARGET_LENGTH:
        raise UsageError(f"The target is longer than {MAX_TARGET_LENGTH} characters. {_NEXT_STEP}")
    if text.lower() == "local":
        return Target("local")
    scheme, separator, rest = text.partition("://")
    if separator and scheme.lower() == "ssh":
        return Target("ssh", parse_address(rest))
    if separator and scheme.lower() == "slurm":
        return _slurm(rest)
    if separator and scheme.lower() == "k8s":
        return _kubernetes(rest)
    shown = re.sub(r":[^/@]+@", "@", text)  # never echo a password
    hint = _guess_target(shown)
    if not hint and looks_like_gpus(text):
        return Target(CLOUD, wish=parse_wish(text))
    if not hint and _ADDRESS.fullmatch(shown):
        hint = f" Did you mean ssh://{shown}?"
    raise UsageError(f"Unknown target {quoted(shown)}.{hint} {_NEXT_STEP}")


def parse_via(text: str) -> SshAddress:
    scheme, _, rest = text.strip()[:MAX_TARGET_LENGTH].partition("://")
    if scheme.lower() != "ssh":
        raise UsageError("--via takes a machine of yours that is always on. Write it like ssh://[user@]host[:port].")
    return parse_address(rest)


def _slurm(text: str) -> Target:
    host, _, partition = text.partition("/")
    address = parse_address(text if "@" in partition else host, "slurm")  # which refuses a password with a slash
    if not re.fullmatch(r"(\w[\w.+-]*(,\w[\w.+-]*)*)?/?", partition, re.ASCII):
        raise UsageError(f"{quoted(partition)} is not a partition. Write slurm://login-host/partition.")
    return Target("slurm", address, place=partition.rstrip("/"))


def _kubernetes(text: str) -> Target:
    context, slash, namespace = text.rpartition("/")
    if not slash:
        context = text
        namespace = ""
    if not context.isprintable() or not re.fullmatch("([a-z0-9]([a-z0-9-]{0,61}[a-z0-9])?)?", namespace):
        raise UsageError(
            f"{quoted(text)} is not a context and a namespace. Write k8s://[context][/namespace], "
            "with a last slash after a context that has one in its name."
        )
    return Target("k8s", context=context, place=namespace)


def _guess_target(text: str) -> str:
    scheme, *rest = re.split("[:/ ]+", text, maxsplit=1)
    if meant := _SCHEMES.get(scheme.lower()):
        return f" Did you mean {meant}://{printable(' '.join(''.join(rest).split()))}?"
    address = re.sub(r"^(?:\w*://|ssh[:/ ]+)", "", text, flags=re.IGNORECASE)
    if _ADDRESS.fullmatch(address) and (address != text or "@" in text or "." in text):
        return f" Did you mean ssh://{address}?"
    return suggestion(text, ["local"])
