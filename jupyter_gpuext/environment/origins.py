"""On the laptop: where each package that no index gave came from, and a file of it for a box."""

from __future__ import annotations

import contextlib
import json
import os
import re
import subprocess
import tempfile
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

from packaging.tags import Tag
from uv import find_uv_bin

from ..model.errors import GpuextError
from ..model.text import last_lines
from . import wheels
from .index_pages import File, local_path

BUILD_S = 180


@dataclass(frozen=True)
class Origin:
    """Where one package came from, as its installer noted it."""

    #: None for one that the project only names.
    installed: wheels.Installed | None
    url: str
    is_editable: bool = False
    #: For a git repository: the commit, and the name under which it was asked for.
    commit: str = ""
    revision: str = ""
    subdirectory: str = ""

    @property
    def path(self) -> Path | None:
        return Path(os.path.realpath(local_path(self.url))) if self.url.startswith("file:") else None

    @property
    def open_url(self) -> str | None:
        """For a box to try by itself."""
        if not re.fullmatch(r"https?://[^/@]+/[^?]*", self.url):
            return None
        inner = f"#subdirectory={self.subdirectory}" * bool(self.subdirectory)
        return (f"git+{self.url}@{self.commit}" if self.commit else self.url) + inner

    def __str__(self) -> str:
        return str(self.path or without_login(self.url).partition("?")[0])

    def is_at(self, place: str | Path) -> bool:
        """Whether a project that names this path or URL means this very package."""
        if isinstance(place, Path):
            return place == self.path
        address, _, fragment = without_login(place).removeprefix("git+").partition("#")
        address, _, revision = address.partition("@")
        inner = re.search(r"subdirectory=([^&]*)", fragment)
        return (
            _bare(address) == _bare(without_login(self.url))
            and (revision in ("", self.revision) or self.commit.startswith(revision))
            and (inner[1] if inner else "") == self.subdirectory
        )


def without_login(url: str) -> str:
    return re.sub(r"//[^/@\s]+@", "//", url)


def origin_at(place: str | Path) -> Origin | None:
    """For a path or a `git+file:` URL."""
    if isinstance(place, Path):
        return Origin(None, place.as_uri())
    parts = re.fullmatch(r"git\+(file:/[^@#\0]+)(?:@(\w[^#]*))?(?:#(?:.*subdirectory=(\w[^&]*))?.*)?", place)
    if not parts or ".." in place or "%00" in place:
        return None
    return Origin(None, parts[1], commit=parts[2] or "HEAD", subdirectory=parts[3] or "")


def origins_for(python: str) -> dict[str, Origin]:
    found = {}
    for name, installed in wheels.installed_for(python).items():
        with contextlib.suppress(OSError, ValueError, LookupError, TypeError, AttributeError):
            noted = json.loads((installed.info / "direct_url.json").read_bytes())
            git = noted.get("vcs_info", {})
            is_editable = bool(noted.get("dir_info", {}).get("editable"))
            revisions = (git.get("commit_id", ""), git.get("requested_revision", ""))
            if not installed.is_of_conda:
                found[name] = Origin(installed, noted["url"], is_editable, *revisions, noted.get("subdirectory", ""))
    return found


def build(origin: Origin, tags: list[Tag], into: Path, environ: Mapping[str, str]) -> Path:
    """From a source that the user has installed or agreed to. A version from git is written into the result.

    A wheel where any platform can use it, and else a source archive.
    """
    environ = {**os.environ, **environ, "GIT_TERMINAL_PROMPT": "0", "NO_COLOR": "1"}
    with tempfile.TemporaryDirectory() as scratch:
        source = origin.path
        if origin.commit:
            source = Path(scratch, "clone")
            # Through the environment, as the URL may hold a token.
            remote = {"GIT_CONFIG_COUNT": "1", "GIT_CONFIG_KEY_0": f"url.{origin.url}.insteadOf"}
            _run(
                ["git", "clone", "-qn", "origin:", str(source)], {**environ, **remote, "GIT_CONFIG_VALUE_0": "origin:"}
            )
            _run(["git", "-C", str(source), "checkout", "-qf", origin.commit, "--"], environ)
            _run(["git", "-C", str(source), "submodule", "update", "-q", "--init", "--recursive"], environ)
        if source and source.is_file() and not (origin.installed and source.suffix == ".whl"):
            if not source.name.endswith((".whl", ".tar.gz", ".zip")):
                raise GpuextError("it is not a package")
            return source
        if not source or not source.is_dir():
            raise GpuextError("the laptop's build does not suit the box, and its source is not there")
        command = [find_uv_bin(), "build", "-q", "--out-dir", str(into), str(source / origin.subdirectory)]
        if origin.installed and not origin.installed.is_pure:
            _run([*command, "--sdist"], environ)
        else:
            try:  # by way of the archive, which leaves no `build` folder in the source
                _run(command, environ)
            except GpuextError:
                _run([*command, "--wheel"], environ)
    made = [File(path.name, "", path.as_uri()) for path in into.iterdir() if path.suffix in (".whl", ".gz")]
    if not (best := wheels.best_file(made, tags)):
        raise GpuextError("its build does not suit the box")
    return into / best.name


def _run(argv: list[str], environ: Mapping[str, str]) -> None:
    try:
        done = subprocess.run(
            argv, stdin=subprocess.DEVNULL, capture_output=True, env=environ, timeout=BUILD_S, start_new_session=True
        )
    except (OSError, subprocess.TimeoutExpired) as error:
        why = error.strerror if isinstance(error, OSError) else f"it took over {BUILD_S} s"
        raise GpuextError(f"the laptop could not pack it: {why}") from None
    if done.returncode:
        why = last_lines(without_login(done.stderr.decode(errors="replace")), 3)[-300:]
        raise GpuextError(f"the laptop could not pack it: {why}")


def _bare(url: str) -> str:
    return url.rstrip("/").removesuffix(".git")
