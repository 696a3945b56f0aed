"""Which package indexes pip, uv and Poetry are set to use. A box reads its own with this, so it needs no packages."""

from __future__ import annotations

import configparser
import contextlib
import netrc
import os
import re
import sys
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any
from urllib.parse import quote, unquote, urlsplit

PYPI = "https://pypi.org/simple"
#: PyTorch's own index holds builds, which are chosen for the box and not for the laptop.
_PUBLIC_HOSTS = ("pypi.org", "pypi.python.org", "download.pytorch.org")
_OF_PIP = ("PIP_INDEX_URL", "PIP_EXTRA_INDEX_URL", "PIP_FIND_LINKS")
_OF_UV = ("UV_INDEX", "UV_EXTRA_INDEX_URL", "UV_DEFAULT_INDEX", "UV_INDEX_URL", "UV_FIND_LINKS")
_VARIABLE = re.compile(
    "|".join([*_OF_PIP, *_OF_UV, "(PIP|UV)_CONFIG_FILE|PIP_CERT|NETRC|POETRY_CONFIG_DIR"])
    + r"|(UV_INDEX|POETRY_HTTP_BASIC)_\w+_(USERNAME|PASSWORD)"
)


@dataclass(frozen=True)
class Index:
    """A package index, or a flat folder or page of packages."""

    #: Without a login. A folder has a `file:` URL.
    url: str
    #: One page or folder of files, as for `--find-links`.
    is_flat: bool = False
    name: str = ""
    #: It serves only the packages that are pinned to it.
    is_explicit: bool = False
    replaces_pypi: bool = False
    login: tuple[str, str] | None = field(default=None, repr=False)

    @property
    def is_public(self) -> bool:
        return urlsplit(self.url).hostname in _PUBLIC_HOSTS

    @property
    def is_remote(self) -> bool:
        return not self.url.startswith("file:")

    def __str__(self) -> str:
        """Never the path of a URL, which may hold a token. A mistyped URL has been taken for a folder."""
        path = unquote(urlsplit(self.url).path)
        return urlsplit(self.url).netloc or (path.rpartition("@")[2].partition("/")[0] if "@" in path else path)


#: Stands for those of a file that cannot be read.
UNKNOWN = Index("", is_flat=True)


def index_at(place: str, base: Path, **more: Any) -> Index:
    """`place` is a URL, or a path from `base`. Raises `ValueError` for one that is neither."""
    place = place.strip().strip("'\"")
    # A password with / or # in it would pass for a port, and be shown as part of the host.
    if raw := re.fullmatch(r"(https?://[^/:@\[]*:)(?![0-9]*(?:/|$))([^@]*[/#?].*)(@[^@]*)", place):
        place = raw[1] + quote(raw[2], safe="%") + raw[3]
    parts = urlsplit(place)
    if parts.scheme not in ("http", "https", "file"):
        return Index(Path(os.path.abspath(base / os.path.expanduser(place))).as_uri(), **more)
    login = (unquote(parts.username or ""), unquote(parts.password or "")) if "@" in parts.netloc else None
    url = parts._replace(netloc=parts.netloc.rpartition("@")[2]).geturl()
    return Index(url if more.get("is_flat") else url.rstrip("/"), login=login, **more)


def is_about_indexes(variable: str) -> bool:
    return bool(_VARIABLE.fullmatch(variable))


def of_pip(environ: Mapping[str, str], python: str) -> Iterator[Index]:
    """Those of every file, as a package may date from before one overrode another."""
    home = _home(environ)
    name = "pip.ini" if sys.platform == "win32" else "pip.conf"
    folders = [*(folder / "pip" for folder in _config_folders(environ)), home / ".pip", home / "pip", Path("/etc")]
    files = [folder / name for folder in (*folders, Path(python).parent, Path(python).parent.parent)]
    settings = [(variable[4:], environ.get(variable, "")) for variable in _OF_PIP]
    for path in [*files, *map(Path, filter(None, [environ.get("PIP_CONFIG_FILE")]))]:
        parser = configparser.RawConfigParser(strict=False)
        with contextlib.suppress(configparser.Error, OSError, ValueError):
            parser.read_string(path.read_text("utf-8-sig", "replace"))  # pip takes the system's code page
        sections = (section for section in ("global", "install") if parser.has_section(section))
        settings += [setting for section in sections for setting in parser.items(section)]
    for key, value in settings:
        if f"PIP_{(option := key.upper().lstrip('-').replace('-', '_'))}" in _OF_PIP:
            yield from _each(value.split(), home, is_flat=option == "FIND_LINKS")


def of_uv(environ: Mapping[str, str]) -> Iterator[Index]:
    """Those of the variables, the user and the system, in uv's order."""
    home = _home(environ)
    for variable in _OF_UV:
        is_flat = variable == "UV_FIND_LINKS"
        is_default = variable in ("UV_DEFAULT_INDEX", "UV_INDEX_URL")
        for word in re.split("," if is_flat else r"\s+", environ.get(variable, "")):
            name, place = named.groups() if (named := re.fullmatch(r"([\w.-]+)=(.+)", word)) else ("", word)
            yield from _each([place], home, is_flat=is_flat, name=name, replaces_pypi=is_default)
    files = [folder / "uv" / "uv.toml" for folder in (*_config_folders(environ), Path("/etc"))]
    for path in [*map(Path, filter(None, [environ.get("UV_CONFIG_FILE")])), *files]:
        with contextlib.suppress(TypeError, AttributeError, LookupError):  # uv refuses such a file too
            yield from in_uv_table(_read_toml(path), path.parent)


def in_uv_table(table: Mapping[str, Any], base: Path) -> Iterator[Index]:
    """Of a `uv.toml`, or of `[tool.uv]`."""
    for one in table.get("index", []):
        kind = {"is_explicit": bool(one.get("explicit")), "replaces_pypi": bool(one.get("default"))}
        yield from _each([one["url"]], base, name=str(one.get("name", "")), is_flat=one.get("format") == "flat", **kind)
    for part in (table, table.get("pip", {})):
        yield from _each(part.get("extra-index-url", []), base)
        yield from _each([part.get("index-url", "")], base, replaces_pypi=True)
        yield from _each(part.get("find-links", []), base, is_flat=True)


def with_logins(indexes: Iterable[Index], environ: Mapping[str, str]) -> dict[Index, Index]:
    """Each with its login. A lock file leaves that out, so it may come from another setting for the same server."""
    own = {index: index.login or _stored_login(index, environ) for index in indexes}
    by_server = {urlsplit(index.url)[:2]: login for index, login in own.items() if login}
    by_url = {index.url: login for index, login in own.items() if login}
    return {
        index: replace(index, login=login or by_url.get(index.url) or by_server.get(urlsplit(index.url)[:2]))
        for index, login in own.items()
    }


def _stored_login(index: Index, environ: Mapping[str, str]) -> tuple[str, str] | None:
    if index.name:
        for tool in ("UV_INDEX", "POETRY_HTTP_BASIC"):
            prefix = f"{tool}_{re.sub('[^A-Z0-9]', '_', index.name.upper())}"
            login = (environ.get(f"{prefix}_USERNAME", ""), environ.get(f"{prefix}_PASSWORD", ""))
            if any(login):
                return login
        folders = [folder / "pypoetry" for folder in _config_folders(environ)]
        for folder in [*map(Path, filter(None, [environ.get("POETRY_CONFIG_DIR")])), *folders]:
            with contextlib.suppress(LookupError, TypeError):
                stored = _read_toml(folder / "auth.toml")["http-basic"][index.name]
                return str(stored["username"]), str(stored["password"])
    for path in filter(None, [environ.get("NETRC"), *(_home(environ) / name for name in (".netrc", "_netrc"))]):
        with contextlib.suppress(OSError, ValueError, netrc.NetrcParseError):
            if entry := netrc.netrc(path).hosts.get(urlsplit(index.url).hostname or ""):
                return entry[0], entry[2] or ""
    return None


def _each(places: Iterable[str], base: Path, **more: Any) -> Iterator[Index]:
    for place in filter(None, places):
        with contextlib.suppress(ValueError):
            yield index_at(place, base, **more)


def _home(environ: Mapping[str, str]) -> Path:
    return Path(environ.get("HOME") or Path.home())


def _config_folders(environ: Mapping[str, str]) -> list[Path]:
    """The user's and the system's, on any platform."""
    home = _home(environ)
    support = "Library/Application Support"
    users = [environ.get("XDG_CONFIG_HOME") or home / ".config", home / support]
    users.append(environ.get("APPDATA") or home / "AppData/Roaming")
    systems = [*environ.get("XDG_CONFIG_DIRS", "").split(os.pathsep), "/etc/xdg", f"/{support}"]
    return [Path(folder) for folder in (*users, *systems, environ.get("PROGRAMDATA")) if folder]


def _read_toml(path: Path) -> dict[str, Any]:
    with contextlib.suppress(OSError, ValueError, ImportError, RecursionError):
        if sys.version_info >= (3, 11):
            import tomllib
        else:
            import tomli as tomllib
        return tomllib.loads(path.read_text("utf-8-sig"))
    return {}
