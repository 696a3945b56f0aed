"""The part of the laptop's git settings that a box gets: what changes git's answers, and names no program or secret."""

from __future__ import annotations

import re
from collections.abc import Iterable

from .program import bytes_of, c_quoted

_ALLOWED = re.compile(
    r"core\.(autocrlf|eol|filemode|symlinks|ignorecase|quotepath|whitespace)|clean\.requireforce"
    r"|status\.(short|branch|aheadbehind|relativepaths|showuntrackedfiles|renames|renamelimit)"
    r"|diff\.(algorithm|context|interhunkcontext|indentheuristic|mnemonicprefix|noprefix|relative|renames|renamelimit)"
    r"|diff\.ignoresubmodules|submodule\..+\.(ignore|active)|advice\.statushints|log\.date|tag\.sort"
    r"|remote\..+\.(url|fetch)"
)
#: Git's own, so that those of a host's user do not show through.
_DEFAULTS = (("core.autocrlf", "false"), ("clean.requireforce", "true"), ("status.showuntrackedfiles", "normal"))


def config_for_box(settings: Iterable[tuple[str, str]], branch: str, algorithm: str, abbrev: int) -> bytes:
    own = [("core.repositoryformatversion", "0")]
    if algorithm != "sha1":
        own = [("core.repositoryformatversion", "1"), ("extensions.objectformat", algorithm)]
    upstream = (f"branch.{branch}.remote", f"branch.{branch}.merge")
    allowed = [(key, value) for key, value in settings if _ALLOWED.fullmatch(key) or key in upstream]
    lines = []
    for key, value in (*own, *_DEFAULTS, *allowed, ("core.abbrev", str(abbrev))):
        section, _, rest = key.partition(".")
        subsection, _, name = rest.rpartition(".")
        value = without_credentials(value) if name in ("url", "remote") else value
        if value and ":" not in subsection:  # a remote may be named by its URL
            lines.append(f"[{section}{' ' + c_quoted(subsection) if subsection else ''}]\n{name} = {c_quoted(value)}\n")
    return bytes_of("".join(lines))


def without_credentials(url: str) -> str:
    """A token may come before the host, or as a query. The address of a remote helper may be a whole command."""
    if re.match(r"[\w+.-]+::", url):
        return ""
    scheme, slashes, rest = url.partition("://")
    if not slashes:
        return re.sub(r"\A[^/@]*:.*@", "", url, flags=re.DOTALL)
    login, _, place = rest.rpartition("@")
    if "?" in login and "/" in login.partition("?")[0]:  # either may hold the other's sign
        return ""
    is_plain_user = scheme.endswith("ssh") and re.fullmatch(r"[\w.-]+", login)
    return f"{scheme}://{login + '@' if is_plain_user else ''}{re.split('[?#]', place)[0]}"
