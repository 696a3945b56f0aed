"""Where a provider's API is, and whether we may go there."""

from __future__ import annotations

import ipaddress
import re
from collections.abc import Mapping
from urllib.parse import urlsplit
from urllib.request import proxy_bypass_environment  # type: ignore[attr-defined]

from ..model.errors import Refused, UsageError


class Offline(Refused):
    """The request would leave this machine, which the environment forbids."""

    def __init__(self) -> None:
        super().__init__("GPUEXT_OFFLINE is set, which allows loopback addresses only. Unset it.")


def variable(name: str, what: str) -> str:
    return f"GPUEXT_{re.sub('[^A-Z0-9]', '_', name.upper())}_{what}"


def endpoint(name: str, default: str, environ: Mapping[str, str]) -> str:
    """`GPUEXT_NAME_URL`, or else `default`. One with no path keeps the default's."""
    source = variable(name, "URL")
    if not (url := environ.get(source, "").strip().rstrip("/")):
        return default
    try:
        parts = urlsplit(url)
        is_plain = bool(re.fullmatch(r"https?://[\w.:\[\]-]+(/[\w./~%-]*)?", url, re.ASCII)) and parts.port != 0
    except ValueError:
        is_plain = False
    if not is_plain or not parts.hostname:  # never echoed: it may hold a password
        raise UsageError(f"{source} is not a plain URL. Write it like https://host[:port][/path], or unset it.")
    if parts.scheme == "http" and not is_loopback(parts.hostname):
        raise UsageError(f"{source} would send your key unencrypted. Use https, or a loopback address.")
    return url if parts.path else url + urlsplit(default).path


def metadata_url(environ: Mapping[str, str]) -> str | None:
    """Where a box asks its cloud about a preemption. None where it may not."""
    url = endpoint("metadata", "http://169.254.169.254", environ)
    try:
        check_allowed(urlsplit(url).hostname, environ)
    except Offline:
        return None
    return url


def is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host == "localhost"


def check_allowed(host: str | None, environ: Mapping[str, str]) -> None:
    if environ.get("GPUEXT_OFFLINE", "").lower() not in ("", "0", "false", "off") and not is_loopback(host or ""):
        raise Offline


def proxy_for(host: str, environ: Mapping[str, str]) -> str | None:
    exceptions = environ.get("no_proxy") or environ.get("NO_PROXY") or ""
    if is_loopback(host) or proxy_bypass_environment(host, {"no": exceptions}):
        return None
    proxy = environ.get("https_proxy") or environ.get("HTTPS_PROXY") or None
    return f"http://{proxy}" if proxy and "://" not in proxy else proxy


def ssh_port(environ: Mapping[str, str]) -> int:
    """For a provider whose API names none."""
    text = environ.get("GPUEXT_SSH_PORT") or "22"
    if not re.fullmatch("[0-9]{1,5}", text) or not 0 < int(text) < 65536:
        raise UsageError("GPUEXT_SSH_PORT is not a port. Correct it, or unset it.")
    return int(text)
