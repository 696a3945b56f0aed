"""Where this machine has the files of sources: in the caches of Hugging Face and PyTorch, and in the project."""

from __future__ import annotations

import contextlib
import os
import re
import sys
from collections import deque
from collections.abc import Iterator
from pathlib import Path
from urllib.parse import urlsplit

from ..storage.manifest import Source

SUFFIXES = (".safetensors", ".pth", ".pt", ".bin", ".ckpt")
#: The search of a folder ends after so many entries, and so many of any one folder in it, such as one of images.
_MOST_ENTRIES = 20_000
_MOST_OF_A_FOLDER = 1000
_IN_HUB_CACHE = re.compile(r".*/(model|dataset|space)s--([^/]+)/snapshots/([0-9a-f]{40})/(.+)")


def hugging_face_home() -> Path:
    return _setting("HF_HOME") or _cache_home() / "huggingface"


def hub_cache() -> Path:
    return _setting("HF_HUB_CACHE") or _setting("HUGGINGFACE_HUB_CACHE") or hugging_face_home() / "hub"


def hub_caches() -> set[Path]:
    """The library read its setting when it was imported, and a cell may have changed that since."""
    in_use = getattr(sys.modules.get("huggingface_hub.constants"), "HF_HUB_CACHE", hub_cache())
    return {hub_cache(), Path(in_use)}


def hub_files() -> Iterator[str]:
    for cache in hub_caches():
        for snapshots in cache.glob("*--*/snapshots"):
            yield from weights_under(snapshots)


def torch_cache() -> Path:
    return (_setting("TORCH_HOME") or _cache_home() / "torch") / "hub" / "checkpoints"


def weights_under(top: Path) -> Iterator[str]:
    """The nearest first, and none in a hidden folder or among installed packages."""
    folders = deque([str(top)])
    left = _MOST_ENTRIES
    while folders and left > 0:
        with contextlib.suppress(OSError), os.scandir(folders.popleft()) as entries:
            for _, entry in zip(range(_MOST_OF_A_FOLDER), entries, strict=False):
                left -= 1
                if entry.name.endswith(SUFFIXES) and entry.is_file():
                    yield entry.path
                elif entry.name[0] != "." and entry.name not in ("site-packages", "node_modules") and entry.is_dir():
                    folders.append(entry.path)


def hub_source_at(path: str) -> Source | None:
    """The path in a cache of Hugging Face says which commit of which repository a file is from."""
    found = _IN_HUB_CACHE.fullmatch(path.replace(os.sep, "/"))
    if not found:
        return None
    repository = f"{found[1]}s/".removeprefix("models/") + found[2].replace("--", "/")
    return Source("hub", found[4], repository=repository, revision=found[3])


def download_place(source: Source) -> Path:
    """For a file of the Hub, that is where its library looks, so that loading the model again downloads nothing."""
    if source.kind == "url":
        return torch_cache() / f"{str(source.sha256)[:16]}-{_name_in_url(source)}"
    kind, _, rest = source.repository.partition("/")
    name = source.repository if kind in ("datasets", "spaces") and rest else f"models/{source.repository}"
    return hub_cache() / name.replace("/", "--") / "snapshots" / source.revision / source.path


def own_places(source: Source, folder: Path) -> list[Path]:
    if source.kind in ("project", "data"):
        return [folder / source.path]
    if source.kind == "url":
        return [download_place(source), torch_cache() / _name_in_url(source)]
    if source.kind == "hub":
        return [download_place(source), *([folder / source.entry] if source.entry else [])]
    return []


def has_size(path: Path, size: int) -> bool:
    with contextlib.suppress(OSError):
        return path.is_file() and path.stat().st_size == size
    return False


def _name_in_url(source: Source) -> str:
    return re.sub(r"[^\w.-]", "_", urlsplit(source.path).path.rpartition("/")[2])


def _cache_home() -> Path:
    return _setting("XDG_CACHE_HOME") or Path.home() / ".cache"


def _setting(name: str) -> Path | None:
    value = os.environ.get(name)
    return Path(os.path.expandvars(os.path.expanduser(value))) if value else None
