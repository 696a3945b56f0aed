"""The Arrow files that `datasets.load_dataset` builds from a repository of the Hub, and building them again."""

from __future__ import annotations

import contextlib
import json
import os
import re
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

from ...model.text import last_lines
from ...system import undebugged_children
from ..storage.manifest import Source
from .caches import hub_caches
from .downloads import Unavailable

_BUILD = """
import sys, datasets
repository, config, revision, cache = sys.argv[1:]
builder = datasets.load_dataset_builder(repository, config, revision=revision, cache_dir=cache)
builder.download_and_prepare()
"""
#: A build that is only a trial gets this long, and more while it writes faster than a home link would carry the bytes.
TRIAL_S = 60.0
TRIAL_BYTES_PER_S = 5_000_000


def dataset_source_at(path: str) -> Source | None:
    """None for what `map` wrote, and for a call with options, whose folder has their hash after the config's name."""
    file = Path(path)
    if file.suffix != ".arrow" or file.name.startswith("cache-") or not re.fullmatch("[0-9a-f]{40}", file.parent.name):
        return None
    commit = file.parent.name
    with contextlib.suppress(OSError, ValueError, LookupError, TypeError):
        config = json.loads(file.with_name("dataset_info.json").read_bytes())["config_name"]
        # Only the Hub's cache spells the repository's name as it is.
        snapshots = sorted(one for cache in hub_caches() for one in cache.glob(f"datasets--*/snapshots/{commit}"))
        if snapshots and file.parents[2].name == config:
            repository = snapshots[0].parents[1].name.removeprefix("datasets--").replace("--", "/")
            return Source("dataset", f"{config}/{file.name}", repository=repository, revision=commit)
    return None


def build_key(source: Source) -> tuple[str, str, str]:
    """The same for all the files of one build."""
    return source.repository, source.path.rpartition("/")[0], source.revision


class Build:
    """Builds a dataset in a temporary cache. It is a process of its own, so it knows only what a new box would."""

    def __init__(self, source: Source) -> None:
        self._cache = tempfile.TemporaryDirectory(prefix="gpuext-dataset-", ignore_cleanup_errors=True)
        self._said = Path(self._cache.name, "said")
        self._began = time.monotonic()
        self._allowed_s = TRIAL_S
        self._is_given_up = False
        quiet = {"HF_HUB_DISABLE_TELEMETRY": "1", "HF_UPDATE_DOWNLOAD_COUNTS": "0", "TQDM_DISABLE": "1"}
        quiet["GPUEXT_BACKGROUND"] = "1"  # or a sleep would take it for a job of the user, and ask
        with open(self._said, "wb") as said, undebugged_children():
            self._process = subprocess.Popen(
                [sys.executable, "-c", _BUILD, *build_key(source), self._cache.name],
                stdin=subprocess.DEVNULL,
                stdout=said,
                stderr=said,
                cwd=self._cache.name,
                env={**os.environ, **quiet},
                start_new_session=True,  # an interrupt of a cell is not meant for it
            )

    def file_of(self, source: Source, poll: Callable[[], None]) -> Path:
        """A source with no hash yet is on trial, and can travel instead. One that a checkpoint needs is waited for."""
        while self._process.poll() is None and not self._is_given_up:
            poll()
            with contextlib.suppress(subprocess.TimeoutExpired):
                self._process.wait(0.05)
            self._is_given_up = not source.sha256 and self._is_late()
        if self._is_given_up:
            raise Unavailable(f"building it a second time takes over {self._allowed_s:.0f} s")
        name = source.path.rpartition("/")[2]
        found = next(Path(self._cache.name).glob(f"*/*/*/{source.revision}/{name}"), None)
        if self._process.returncode or not found:
            said = last_lines(self._said.read_text(errors="replace"), 1)[:200].rstrip(".")
            raise Unavailable(f"`load_dataset` fails with {said}" if self._process.returncode else "it lacks that file")
        return found

    def _is_late(self) -> bool:
        taken_s = time.monotonic() - self._began
        if taken_s > self._allowed_s:
            written = 0
            for path in Path(self._cache.name).rglob("*"):
                with contextlib.suppress(OSError):  # it has been renamed
                    written += path.lstat().st_size
            self._allowed_s = TRIAL_S + written / TRIAL_BYTES_PER_S
        return taken_s > self._allowed_s and self._process.poll() is None

    def close(self) -> None:
        self._process.kill()
        self._process.wait()
        self._cache.cleanup()
