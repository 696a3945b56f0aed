"""On a box: put the folder's `data` entries in place, each whole or not at all."""

from __future__ import annotations

import contextlib
import hashlib
import json
import os
import shutil
import subprocess
import sys
from collections.abc import Mapping
from pathlib import Path

from ...model.text import last_lines
from . import box_root
from .box_root import recall, remember, say

_CLIENTS = {"s3": "obstore", "gs": "obstore", "hf": "huggingface_hub"}


def fetch_all(entries: Mapping[str, str], volume: str | None) -> None:
    """On a volume, an entry is fetched once for all boxes, and the folder gets a link to it."""
    for name, url in entries.items():
        target = box_root.folder() / name
        digest = hashlib.sha256(url.encode()).hexdigest()[:16]
        if recall("data", {}).get(name) == digest and target.exists():
            continue
        if os.path.lexists(target) and name not in recall("data", {}):
            say("warning", f"{name} is not fetched, since the box has one that we did not fetch. Remove it there.")
            continue
        say("progress", f"Fetching {name}")
        kept = Path(volume, "gpuext-data", digest).expanduser() if volume else None
        staged = (kept or target).with_name(f".gpuext-data-{digest}-{box_root.plan()['box']}")
        try:
            target.parent.mkdir(parents=True, exist_ok=True)
            origin = []
            if not (kept and kept.exists()):
                origin = _fetch(url, staged)
                _remove(kept or _checked(target))
                staged.rename(kept or target)
            if kept:
                _remove(_checked(target))
                target.symlink_to(kept)
            remember("data-origins", {**recall("data-origins", {}), name: origin})
            remember("data", {**recall("data", {}), name: digest})
        except OSError as error:
            _remove(staged)
            sys.exit(
                f"Could not fetch {name}: {str(error).rstrip('.')}. Check its address, and name its key with --secret."
            )


def origin_of(name: str) -> tuple[str, str, str] | None:
    """None unless that file of the folder is part of an entry, and has not changed since the entries were fetched.

    If it is from the Hugging Face Hub, its repository, its path there and the commit. Otherwise these are empty.
    """
    entry = next((entry for entry in recall("data", {}) if f"{name}/".startswith(f"{entry}/")), None)
    with contextlib.suppress(OSError):
        if entry and (box_root.folder() / name).stat().st_ctime_ns <= (box_root.STATE / "data.json").stat().st_mtime_ns:
            repository, inner, commit = recall("data-origins", {}).get(entry) or ("", "", "")
            return repository, (inner + name.removeprefix(entry)).lstrip("/") if commit else "", commit
    return None


def _fetch(url: str, staged: Path) -> list[str]:
    """Returns, for the Hugging Face Hub, the repository, the path in it and the commit."""
    _remove(staged)
    staged.parent.mkdir(parents=True, exist_ok=True)
    command = [sys.executable, "-I", str(Path(__file__).with_name("fetch.py")), str(staged)]
    if client := _CLIENTS.get(url.partition(":")[0]):
        with_client = ["run", "-q", "--no-project", "--isolated", "--python", sys.executable, "--with", client]
        command = [box_root.plan()["uv"], *with_client, "python", *command[1:]]
    quiet = {"HF_HUB_DISABLE_TELEMETRY": "1", "HF_HUB_DISABLE_PROGRESS_BARS": "1", box_root.INSTALLING: "1"}
    # The address goes through standard input, as it may be signed.
    done = subprocess.run(command, input=url, capture_output=True, text=True, env={**os.environ, **quiet})
    if done.returncode:
        raise OSError(last_lines(done.stderr.replace(url, "its address"), 1))
    with contextlib.suppress(ValueError):
        return list(json.loads(done.stdout))
    return []


def _checked(target: Path) -> Path:
    """The sync runs meanwhile, and may have brought a link to somebody's own data."""
    if not target.parent.resolve().is_relative_to(box_root.folder().resolve()):
        raise OSError("its folder is a link that leads outside")
    return target


def _remove(path: Path) -> None:
    if path.is_dir() and not path.is_symlink():
        shutil.rmtree(path)
    else:
        path.unlink(missing_ok=True)
