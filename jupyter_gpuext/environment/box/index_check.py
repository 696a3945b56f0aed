"""On a box: say whether its own index has the very files that the laptop knows. It runs before any package is there.

The question is on standard input. No package's code is run to answer it.
"""

from __future__ import annotations

import base64
import contextlib
import gzip
import hashlib
import json
import os
import platform
import re
import sys
import tempfile
import zipfile
from concurrent.futures import ThreadPoolExecutor
from http.client import HTTPException
from typing import Any
from urllib.error import HTTPError
from urllib.request import Request, urlopen

from .. import index_pages, indexes
from ..index_pages import File
from ..indexes import Index
from . import box_root, image_environ, site_packages

TIMEOUT_S = 20
#: A wheel is fetched for its METADATA only where the index does not give that file's digest.
MAX_WHEEL_BYTES = 100 << 20
_FAULTS = (OSError, ValueError, EOFError, HTTPException)


class _OwnIndexes:
    def __init__(self) -> None:
        environ = image_environ.applied() if box_root.plan()["is_rented"] else os.environ
        found = [one for one in indexes.with_logins(indexes.of_uv(environ), environ).values() if not one.is_explicit]
        default = next((one for one in found if one.replaces_pypi), Index(indexes.PYPI))
        self._flat = [one for one in found if one.is_flat]
        self._in_order = [*(one for one in found if not one.is_flat and not one.replaces_pypi), default]
        self._present = site_packages.installed()
        self._is_down = False

    def judge(self, name: str, version: str, digests: list[str], metadata: str) -> str:
        """`same` if it lists all `digests`, or has a wheel with that `metadata`. Else `other`, `unsure` or `down`."""
        if name in self._present:  # it is not installed again
            return "same"
        if self._is_down:
            return "down"
        try:
            listed = self._files(name)
            if digests:
                own = {index_pages.digest_of(file) for _, file in listed} - {""}
                return "same" if set(digests) <= own else "other" if own or not listed else "unsure"
        except _FAULTS as error:
            self._is_down = self._is_down or not isinstance(error, HTTPError)
            return "down"
        release = [(index, file) for index, file in listed if file.version.partition("+")[0] == version]
        if not release:
            return "other"
        wheels = [(index, file) for index, file in release if file.name.endswith(".whl")]
        if known := {file.metadata_sha256 for _, file in wheels} - {""}:
            return "same" if metadata in known else "other"
        return _open_one(wheels, metadata)

    def _files(self, name: str) -> list[tuple[Index, File]]:
        """As uv finds them: from the first index that has the name."""
        first = next(filter(None, (_listed(index, name) for index in self._in_order)), [])
        return [*first, *(one for index in self._flat for one in _listed(index, name))]


def _listed(index: Index, name: str) -> list[tuple[Index, File]]:
    url = index_pages.page_of(index, name)
    if not index.is_remote:
        return [(index, file) for file in index_pages.read_folder(url).get(name, [])]
    try:
        with _open(url, index, {"Accept": index_pages.ACCEPT, "Accept-Encoding": "gzip"}) as reply:
            stream = gzip.open(reply) if reply.headers["Content-Encoding"] == "gzip" else reply  # noqa: SIM115
            page = index_pages.read_page(stream.read(index_pages.MAX_PAGE_BYTES), reply.url)
    except HTTPError as error:
        if error.code == 404:
            return []
        raise
    return [(index, file) for file in page.get(name, [])]


def _open_one(wheels: list[tuple[Index, File]], metadata: str) -> str:
    """Wheels for other platforms may differ, so only one for all of them can prove a difference."""
    ours = rf"-any\.whl|(cp{sys.version_info[0]}{sys.version_info[1]}|abi3|none)-manylinux.*{platform.machine()}"
    for index, file in [(index, file) for index, file in wheels if re.search(ours, file.name)][:1]:
        with contextlib.suppress(*_FAULTS, zipfile.BadZipFile, StopIteration), tempfile.TemporaryFile() as copy:
            with _open(file.url, index, {}) as reply:
                while copy.tell() < MAX_WHEEL_BYTES and (data := reply.read(1 << 20)):
                    copy.write(data)
            wheel = zipfile.ZipFile(copy)
            inner = next(name for name in wheel.namelist() if re.fullmatch(r"[^/]+\.dist-info/METADATA", name))
            if hashlib.sha256(wheel.read(inner)).hexdigest() == metadata:
                return "same"
            return "other" if file.name.endswith("-any.whl") else "unsure"
    return "unsure"


def _open(url: str, index: Index, headers: dict[str, str]) -> Any:
    request = Request(url, headers=headers)
    if index.login and url.split("/")[:3] == index.url.split("/")[:3]:
        request.add_unredirected_header(
            "Authorization", f"Basic {base64.b64encode(':'.join(index.login).encode()).decode()}"
        )
    return urlopen(request, timeout=TIMEOUT_S)


def _status(url: str) -> int:
    """0 for no answer."""
    try:
        with urlopen(url, timeout=TIMEOUT_S):
            return 200
    except _FAULTS as error:
        return error.code if isinstance(error, HTTPError) else 0


def main() -> None:
    question = json.load(sys.stdin)
    own = _OwnIndexes()
    with ThreadPoolExecutor(16) as threads:
        answer = {
            "verdicts": list(threads.map(lambda one: own.judge(*one), question["packages"])),
            "statuses": list(threads.map(_status, question["urls"])),
            "python": sys.version_info[:2],
            "machine": platform.machine(),
            "glibc": platform.libc_ver()[1],
            "macos": platform.mac_ver()[0],
        }
    print(f"gpuext:answer={json.dumps(answer)}")


if __name__ == "__main__":
    main()
