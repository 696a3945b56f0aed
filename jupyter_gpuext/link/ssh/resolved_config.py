"""Has OpenSSH work out one host's settings, and writes them down in the plain form that asyncssh reads."""

from __future__ import annotations

import asyncio
import getpass
import os
import re
import shlex
import shutil
import subprocess
from collections.abc import Iterator

from ...model.targets import SshAddress
from ...system import POSIX
from .common import CONNECT_TIMEOUT_S, SshOptions

#: What bears on reaching a host and logging in. The rest is for terminals and forwards, or is ours to choose.
_WORDS = (
    *("hostname", "user", "port", "addressfamily", "bindaddress", "connecttimeout", "compression", "proxyjump"),
    *("identityfile", "certificatefile", "identitiesonly", "identityagent", "hostkeyalias", "stricthostkeychecking"),
    *("ciphers", "macs", "kexalgorithms", "hostkeyalgorithms", "preferredauthentications", "passwordauthentication"),
    *("kbdinteractiveauthentication", "gssapidelegatecredentials"),
)
_FILE_LISTS = ("userknownhostsfile", "globalknownhostsfile")
_Settings = dict[str, list[str]]


async def resolve(address: SshAddress, options: SshOptions) -> str | None:
    """None if there is no ssh, or if it rejects the files."""
    environ = {**os.environ, **options.environ}
    if not (program := shutil.which("ssh", path=environ.get("PATH"))):
        return None
    given = (("-F", options.config or _moved_config()), ("-l", address.user), ("-p", address.port))
    flags = [str(word) for pair in given if pair[1] for word in pair]
    own, usual = await asyncio.gather(
        asyncio.to_thread(_ask, [program, "-G", *flags, "--", address.host], environ),
        asyncio.to_thread(_ask, [program, "-G", "-F", os.devnull, "--", address.host], environ),
    )
    return "".join(f"{line}\n" for line in _lines(own, usual)) if own and usual else None


def _moved_config() -> str | None:
    """ssh goes by the account's home, whatever HOME says."""
    if os.path.expanduser("~") == os.path.expanduser(f"~{getpass.getuser()}"):
        return None
    return next(filter(os.path.isfile, [os.path.expanduser("~/.ssh/config")]), os.devnull)


def _ask(argv: list[str], environ: dict[str, str]) -> _Settings:
    try:
        output = subprocess.check_output(
            argv, stdin=subprocess.DEVNULL, stderr=subprocess.DEVNULL, env=environ, timeout=6 * CONNECT_TIMEOUT_S
        )
    except (OSError, subprocess.SubprocessError):
        return {}
    settings: _Settings = {}
    for line in output.decode(errors="replace").splitlines():
        name, _, value = line.partition(" ")
        settings.setdefault(name, []).append(value)
    return settings


def _lines(own: _Settings, usual: _Settings) -> Iterator[str]:
    """Where the user has chosen nothing, asyncssh keeps its own defaults."""
    (key_alias,) = own.get("hostkeyalias", ["%n"])
    for name, values in own.items():
        for given in values if values != usual.get(name) else ():
            value = given.replace("%k", key_alias) if name in ("identityfile", "certificatefile") else given
            if name in _FILE_LISTS:  # ssh prints them unquoted
                yield f"{name} {shlex.join(re.split(r' (?=[/~]|[A-Za-z]:)', value))}"
            elif name == "proxycommand":  # the shell stays, since asyncssh takes a closed stderr for the end
                yield f"{name} {shlex.join(['sh', '-c', f'({value}); exit']) if POSIX else value}"
            elif name == "proxyjump":  # ssh puts brackets around any numeric address
                yield name + " " + shlex.quote(re.sub(r"\[([\d.]+)\]", r"\1", value))
            elif name == "hostkeyalgorithms" and set(value.split(",")) >= set(usual[name][0].split(",")):
                continue  # a list would keep asyncssh from asking first for the kind of key that it knows
            elif name == "pubkeyauthentication" and value in ("no", "false"):
                yield f"{name} no"
            elif name in _WORDS and (name, value) != ("connecttimeout", "0"):
                yield f"{name} {shlex.quote(value)}"
