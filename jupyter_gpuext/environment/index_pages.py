"""The files that an index lists for a package. Both the laptop and a box read these pages."""

from __future__ import annotations

import hashlib
import json
import re
from dataclasses import dataclass
from html.parser import HTMLParser
from pathlib import Path
from urllib.parse import unquote, urljoin, urlsplit
from urllib.request import url2pathname

from .indexes import Index

ACCEPT = "application/vnd.pypi.simple.v1+json, text/html;q=0.1"
MAX_PAGE_BYTES = 64 << 20
_WHEEL = re.compile(r"(\w[\w.]*)-([\w.!+]+)(?:-[\w.]+){3,4}\.whl", re.ASCII)
_SOURCE = re.compile(r"(\w[\w.-]*)-([0-9][\w.!+]*)\.(?:tar\.gz|zip)", re.ASCII)


@dataclass(frozen=True)
class File:
    """One wheel or source archive that an index lists."""

    name: str
    version: str
    url: str
    #: Of the file, and of the METADATA in it. Empty where the index does not say.
    sha256: str = ""
    metadata_sha256: str = ""


def page_of(index: Index, package: str) -> str:
    return index.url if index.is_flat else f"{index.url}/{package}/"


def read_page(content: bytes, url: str) -> dict[str, list[File]]:
    """By package. Raises `ValueError` for what is not an index's page."""
    if content.lstrip()[:1] != b"{":
        anchors = _Anchors()
        anchors.feed(content.decode(errors="replace"))
        return _by_package(anchors.links, url)
    try:
        links = []
        for one in json.loads(content)["files"]:
            inner = one.get("core-metadata")
            of_metadata = inner.get("sha256", "") if isinstance(inner, dict) else ""
            links.append((str(one["url"]), str(one["hashes"].get("sha256", "")), str(of_metadata)))
    except (LookupError, TypeError, AttributeError, RecursionError):
        raise ValueError from None
    return _by_package(links, url)


def read_folder(url: str) -> dict[str, list[File]]:
    """For a `file:` URL."""
    path = local_path(url)
    page = path if path.is_file() else path / "index.html"
    if page.is_file():
        return read_page(page.read_bytes(), page.as_uri())
    return _by_package([(one.as_uri(), "", "") for one in sorted(path.glob("*"))], url)


def local_path(url: str) -> Path:
    return Path(url2pathname(urlsplit(url).path))


def digest_of(file: File) -> str:
    """Its SHA-256, or empty if the index does not give it. A local file is hashed."""
    if file.sha256 or not file.url.startswith("file:"):
        return file.sha256
    digest = hashlib.sha256()
    with open(local_path(file.url), "rb") as content:
        while data := content.read(1 << 20):
            digest.update(data)
    return digest.hexdigest()


def _by_package(links: list[tuple[str, str, str]], page: str) -> dict[str, list[File]]:
    found: dict[str, list[File]] = {}
    schemes = ("http:", "https:", *["file:"] * page.startswith("file:"))  # a server may not name this machine's files
    for link, sha256, of_metadata in links:
        url = urljoin(page, link).partition("#")[0]
        name = unquote(urlsplit(url).path.rpartition("/")[2])
        if url.startswith(schemes) and (parts := _WHEEL.fullmatch(name) or _SOURCE.fullmatch(name)):
            file = File(name, parts[2], url, sha256.lower(), of_metadata.lower())
            found.setdefault(re.sub(r"[-_.]+", "-", parts[1]).lower(), []).append(file)
    return found


class _Anchors(HTMLParser):
    def __init__(self) -> None:
        super().__init__()
        self.links: list[tuple[str, str, str]] = []

    def handle_starttag(self, tag: str, attrs: list[tuple[str, str | None]]) -> None:
        given = {name: value or "" for name, value in attrs}
        if tag == "a" and (link := given.get("href")):
            of_metadata = given.get("data-core-metadata", "").partition("sha256=")[2]
            self.links.append((link, link.partition("#sha256=")[2], of_metadata))
