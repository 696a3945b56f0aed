"""Notes which files this process has from the Hub and from `torch.hub`. A cache may be anywhere, and keeps no URL."""

from __future__ import annotations

import contextlib
import functools
import importlib.machinery
import ipaddress
import os
import sys
import types
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any
from urllib.parse import urlsplit

from ..storage.manifest import Source
from .caches import torch_cache
from .download_marks import marking
from .downloads import Unavailable, version_of

Look = tuple[int, int, int, int]
#: The files that the Hub's library was asked for.
hub_paths: set[str] = set()
#: By path, a download with its server's version of it, and how its file looked when it ended.
_fetched: dict[str, tuple[Source, Look]] = {}


def look_of(path: str) -> Look:
    """It changes whenever the file does."""
    status = os.stat(path)
    return status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns


def addresses() -> dict[str, Source]:
    """By path. Each has the version that we saw arrive, or else the start of the SHA-256 that its name gives."""
    found = {}
    weights = getattr(sys.modules.get("torchvision.models._api"), "WeightsEnum", None)
    for kind in weights.__subclasses__() if weights else ():
        for url in (str(one.url) for one in kind):
            name = url.rpartition("/")[2]
            hash_start = name.rpartition("-")[2].partition(".")[0]
            if len(hash_start) >= 8:
                found[str(torch_cache() / name)] = Source("url", url, sha256=hash_start)
    for path, (source, look) in list(_fetched.items()):
        with contextlib.suppress(OSError):
            if look_of(path) == look:
                found[path] = source
    return found


def is_lasting(url: str) -> bool:
    """A signed address expires, and is a secret. A server on this machine goes with it."""
    parts = urlsplit(url)
    host = parts.hostname or "localhost"
    with contextlib.suppress(ValueError):
        if ipaddress.ip_address(host).is_loopback or ipaddress.ip_address(host).is_unspecified:
            return False
    return parts.scheme in ("http", "https") and host != "localhost" and not parts.query and not parts.username


def _noting_address(download: Callable[..., None]) -> Callable[..., None]:
    def download_url_to_file(url: Any, dst: Any, *arguments: Any, **options: Any) -> None:
        marking(download)(url, dst, *arguments, **options)
        with contextlib.suppress(OSError, ValueError, Unavailable):
            path = os.path.abspath(os.path.expanduser(dst))
            source = Source("url", str(url), os.path.getsize(path))
            if is_lasting(source.path) and (version := version_of(source)):
                _fetched[path] = (replace(source, revision=version), look_of(path))

    return download_url_to_file


def _noting_path(find: Callable[..., str]) -> Callable[..., str]:
    def get_pointer_path(*arguments: Any, **options: Any) -> str:
        path = find(*arguments, **options)
        hub_paths.add(os.path.abspath(path))
        return path

    return get_pointer_path


#: By module, a function that its other functions look up at each call. Without it, only the usual caches are searched.
_WRAPPED: dict[str, tuple[str, Callable[[Any], Any]]] = {
    "torch.hub": ("download_url_to_file", _noting_address),
    "huggingface_hub.file_download": ("_get_pointer_path", _noting_path),
}


class _Loader(importlib.machinery.SourceFileLoader):
    def exec_module(self, module: types.ModuleType) -> None:
        super().exec_module(module)
        name, wrap = _WRAPPED[module.__name__]
        if function := getattr(module, name, None):
            setattr(module, name, functools.wraps(function)(wrap(function)))


class _Finder:
    def find_spec(
        self, name: str, path: Sequence[str] | None = None, target: object = None
    ) -> importlib.machinery.ModuleSpec | None:
        spec = importlib.machinery.PathFinder.find_spec(name, path) if name in _WRAPPED else None
        if not spec or type(spec.loader) is not importlib.machinery.SourceFileLoader:
            return None
        spec.loader = _Loader(name, spec.loader.path)
        return spec


def install() -> None:
    """Before those libraries are imported."""
    sys.meta_path.insert(sys.meta_path.index(importlib.machinery.PathFinder), _Finder())
