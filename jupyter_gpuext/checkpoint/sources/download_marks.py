"""Tells a download in PyTorch's cache from a file that was saved there. Any Python of a box may load this."""

from __future__ import annotations

import contextlib
import functools
import os
from collections.abc import Callable
from typing import Any

_SECOND = 10**9
#: The mark is this part of a second in the file's time. So it needs no list, and any later write takes it away.
_MARK_NS = 314_159_000


def mark(path: str | os.PathLike[str]) -> None:
    with contextlib.suppress(OSError):
        info = os.stat(path)
        os.utime(path, ns=(info.st_atime_ns, info.st_mtime_ns - (info.st_mtime_ns - _MARK_NS) % _SECOND))


def is_marked(info: os.stat_result) -> bool:
    return info.st_mtime_ns % _SECOND == _MARK_NS


def marking(download: Callable[..., None]) -> Callable[..., None]:
    """Wraps `torch.hub.download_url_to_file`."""

    @functools.wraps(download)
    def download_url_to_file(url: Any, dst: Any, *arguments: Any, **options: Any) -> None:
        download(url, dst, *arguments, **options)
        if "/torch/hub/" in (path := os.path.abspath(os.path.expanduser(dst))):
            mark(path)

    return download_url_to_file
