"""On the laptop: choose a package's file for a box, or make a wheel again from what is installed."""

from __future__ import annotations

import contextlib
import csv
import email
import hashlib
import io
import json
import re
import subprocess
import tarfile
import zipfile
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path

from packaging import tags
from packaging.requirements import InvalidRequirement, Requirement
from packaging.utils import InvalidWheelFilename, canonicalize_name, parse_wheel_filename

from .index_pages import File

_OF_THE_INSTALLER = re.compile(r"\.dist-info/(RECORD|INSTALLER|REQUESTED|direct_url\.json|uv_\w+\.json)$|\.pyc$")
_OLD_NAMES = {17: "manylinux2014", 12: "manylinux2010", 5: "manylinux1"}


@dataclass(frozen=True)
class Installed:
    """One package of the laptop's environment."""

    #: Its `.dist-info` folder.
    info: Path
    version: str
    is_of_conda: bool

    @property
    def release(self) -> str:
        return self.version.partition("+")[0]

    @property
    def is_pure(self) -> bool:
        with contextlib.suppress(OSError):
            return b"-none-any" in (self.info / "WHEEL").read_bytes()
        return False

    def metadata_sha256(self) -> str:
        """An installer leaves this file as the wheel had it."""
        with contextlib.suppress(OSError):
            return hashlib.sha256((self.info / "METADATA").read_bytes()).hexdigest()
        return ""


def installed_for(python: str) -> dict[str, Installed]:
    found: dict[str, Installed] = {}
    with contextlib.suppress(OSError, ValueError, IndexError, subprocess.SubprocessError):
        command = [python, "-c", "import json, sys; print(json.dumps(sys.path[1:]))"]
        output = subprocess.check_output(command, stdin=subprocess.DEVNULL, cwd=Path(python).parent, timeout=60)
        for info in (one for folder in json.loads(output.splitlines()[-1]) for one in Path(folder).glob("*.dist-info")):
            name, _, version = info.stem.rpartition("-")
            is_of_conda = (info / "INSTALLER").exists() and (info / "INSTALLER").read_bytes().strip() == b"conda"
            found.setdefault(canonicalize_name(name), Installed(info, version, is_of_conda))
    return found


def tags_of(python: Sequence[int], machine: str, glibc: str, macos: str) -> list[tags.Tag]:
    """Those that a box can install, best first."""
    if version := re.match(r"(\d{1,2})\.(\d{1,2})", macos):
        platforms = list(tags.mac_platforms((int(version[1]), int(version[2])), machine))
    else:
        newest = int(found[1]) if (found := re.match(r"2\.(\d{1,2})", glibc)) else 0
        names = (name for minor in range(newest, 4, -1) for name in (f"manylinux_2_{minor}", _OLD_NAMES.get(minor)))
        platforms = [f"{name}_{machine}" for name in (*names, "linux") if name]
    interpreter = f"cp{python[0]}{python[1]}"
    return [*tags.cpython_tags(python, [interpreter], platforms), *tags.compatible_tags(python, interpreter, platforms)]


def best_file(files: Iterable[File], wanted: list[tags.Tag]) -> File | None:
    """A wheel, or else the source."""
    ranks = {tag: rank for rank, tag in enumerate(wanted)}
    ranked = []
    for file in files:
        if not file.name.endswith(".whl"):
            ranked.append((len(ranks), file))
            continue
        with contextlib.suppress(InvalidWheelFilename):
            ranked += [(ranks[tag], file) for tag in parse_wheel_filename(file.name)[3] if tag in ranks]
    return min(ranked, key=lambda one: one[0])[1] if ranked else None


def repack(info: Path, wanted: list[tags.Tag], into: Path, max_bytes: int) -> Path | None:
    """From its `.dist-info` folder. None if the box could not run it, or if it is too large or no longer whole."""
    with contextlib.suppress(OSError, ValueError, csv.Error):
        origin = info / "direct_url.json"
        if origin.exists() and re.search(r'"editable": *true', origin.read_text()):
            return None  # its files are elsewhere
        own = email.message_from_string((info / "WHEEL").read_text("utf-8")).get_all("Tag", [])
        tag = next((tag for tag in wanted if any(tag in tags.parse_tag(one) for one in own)), None)
        if not tag:
            return None
        rows = [row for row in csv.reader((info / "RECORD").read_text("utf-8").splitlines()) if row]
        # Commands lie outside, and are made anew from the entry points.
        names = [row[0] for row in rows if not re.match(r"/|\w:|(.*/)?\.\./", row[0])]
        names = [name for name in names if not _OF_THE_INSTALLER.search(name)]
        if sum((info.parent / name).stat().st_size for name in names) > max_bytes:
            return None
        path = into / f"{info.stem}-{tag}.whl"
        record = io.StringIO()
        csv.writer(record).writerows((name, "", "") for name in (*names, f"{info.name}/RECORD"))
        with zipfile.ZipFile(path, "w", zipfile.ZIP_DEFLATED, compresslevel=2, strict_timestamps=False) as wheel:
            for name in names:
                wheel.write(info.parent / name, name)
            wheel.writestr(f"{info.name}/RECORD", record.getvalue())
        return path
    return None


def modules_of(path: Path) -> set[str]:
    """The top-level modules of a wheel. A source archive does not say."""
    with contextlib.suppress(OSError, zipfile.BadZipFile), zipfile.ZipFile(path) as wheel:
        return set(re.findall(r"^(\w+)(?:/.*)?\.(?:py|(?:[\w-]+\.)?so)$", "\n".join(wheel.namelist()), re.MULTILINE))
    return set()


def requirements_of(path: Path) -> list[Requirement]:
    """What a wheel or a source archive says that it needs, with any extra."""
    text = b""
    found = []
    with contextlib.suppress(OSError, EOFError, StopIteration, zipfile.BadZipFile, tarfile.TarError):
        if path.suffix == ".gz":
            with tarfile.open(path) as source:
                member = source.extractfile(next(one for one in source if re.fullmatch(r"[^/]+/PKG-INFO", one.name)))
                text = member.read(1 << 20) if member else b""
        else:
            with zipfile.ZipFile(path) as wheel:
                name = next(one for one in wheel.namelist() if re.fullmatch(r"[^/]+/(METADATA|PKG-INFO)", one))
                text = wheel.open(name).read(1 << 20)
    for line in email.message_from_bytes(text).get_all("Requires-Dist", []):
        with contextlib.suppress(InvalidRequirement):
            found.append(Requirement(str(line)))
    return found
