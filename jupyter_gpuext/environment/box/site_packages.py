"""On a box: what our environment holds, and how packages that lie elsewhere are made part of it."""

from __future__ import annotations

import configparser
import contextlib
import json
import re
import shlex
import shutil
import sys
import sysconfig
from collections.abc import Sequence
from importlib import metadata
from pathlib import Path
from urllib.parse import unquote, urlsplit

SITE = Path(sysconfig.get_path("purelib"))
#: The installer that a stand-in names.
_OURS = "gpuext"


def canonical(name: str) -> str:
    return re.sub(r"[-_.]+", "-", name).lower()


def metadata_folders() -> dict[str, Path]:
    return {canonical(path.stem.rpartition("-")[0]): path for path in SITE.glob("*.dist-info")}


def installed() -> dict[str, str]:
    """Versions by name, from the folders' names alone."""
    return {name: path.stem.rpartition("-")[2] for name, path in metadata_folders().items()}


def requirement_for(name: str, version: str, folder: Path) -> str:
    """What would install it again. A path in the folder is relative, since the next box may have it elsewhere."""
    with contextlib.suppress(StopIteration, ValueError, KeyError, TypeError):
        origin = json.loads(
            next(iter(metadata.distributions(name=name, path=[str(SITE)]))).read_text("direct_url.json") or ""
        )
        url = origin["url"]
        inner = f"#subdirectory={origin['subdirectory']}" if "subdirectory" in origin else ""
        if vcs := origin.get("vcs_info"):
            return f"{name} @ {vcs['vcs']}+{url}@{vcs['commit_id']}{inner}"
        if not url.startswith("file:"):
            return f"{name} @ {url}{inner}"
        path = Path(unquote(urlsplit(url).path))
        place = f"./{path.relative_to(folder)}" if path.is_relative_to(folder) else str(path)
        return f"-e {place}" if origin.get("dir_info", {}).get("editable") else place
    return f"{name}=={version}"


def add_paths(name: str, lines: Sequence[str]) -> None:
    (SITE / f"{name}.pth").write_text("".join(f"{line}\n" for line in lines))


def stand_in(name: str, version: str, fields: str, entry_points: str) -> None:
    """Metadata with no files, so that uv and pip take the package as installed, and can remove nothing of it."""
    if canonical(name) in installed() or not re.fullmatch(r"[\w.-]+", name) or not re.fullmatch(r"[\w.!+]+", version):
        return
    staged = SITE / ".stand-in"
    final = SITE / f"{canonical(name).replace('-', '_')}-{version}.dist-info"
    shutil.rmtree(staged, ignore_errors=True)
    staged.mkdir()
    files = {
        "METADATA": fields or f"Metadata-Version: 2.1\nName: {name}\nVersion: {version}\n",
        "INSTALLER": _OURS,
        "entry_points.txt": entry_points,
    }
    files["RECORD"] = "".join(f"{final.name}/{file},,\n" for file in (*files, "RECORD"))
    for file, text in files.items():
        (staged / file).write_text(text, "utf-8")
    staged.rename(final)
    _write_commands(entry_points)


def stand_in_for(dist: metadata.Distribution) -> None:
    fields = dist.read_text("METADATA") or dist.read_text("PKG-INFO") or ""
    stand_in(dist.metadata["Name"], dist.version, fields, dist.read_text("entry_points.txt") or "")


def _write_commands(entry_points: str) -> None:
    """The package's own commands would start the Python that they came with."""
    parser = configparser.RawConfigParser(delimiters="=", strict=False)
    parser.optionxform = str  # type: ignore[assignment,method-assign]
    with contextlib.suppress(configparser.Error):
        parser.read_string(entry_points)
        for command, target in parser.items("console_scripts"):
            call = re.fullmatch(r"([\w.]+)\s*:\s*([\w.]+).*", target)
            path = Path(sys.prefix, "bin", command)
            if call and re.fullmatch(r"\w[\w.-]*", command) and not path.exists():
                code = f"import sys, {call[1]} as m; sys.argv[0] = {command!r}; sys.exit(m.{call[2]}())"
                path.write_text(f'#!/bin/sh\nexec {shlex.join([sys.executable, "-c", code])} "$@"\n')
                path.chmod(0o755)
