"""On a box: where the installer's files are, found from the environment that we run in."""

from __future__ import annotations

import contextlib
import fcntl
import json
import os
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any
from urllib.parse import unquote

from ...model.secrets import NAMES_VARIABLE, guarded_values
from ..recipe import SENT_FOLDER, Recipe
from . import site_packages

ROOT = Path(sys.prefix).resolve().parent
STATE = ROOT / "state" / "packages"
CONDA = ROOT / "conda"
CONDA_SITE = CONDA / "lib" / f"python{sys.version_info[0]}.{sys.version_info[1]}" / "site-packages"
#: Set for the installer's own processes, whose imports must not wait for it.
INSTALLING = "GPUEXT_INSTALLING"
#: Set for the installer that runs in the background, whose work is not the user's.
BACKGROUND = "GPUEXT_BACKGROUND"


def plan() -> dict[str, Any]:
    return dict(json.loads((ROOT / "code" / "plan.json").read_text()))


def recipe() -> Recipe:
    return Recipe(**json.loads((ROOT / "code" / "recipe.json").read_text()))


def private_pins(of: Recipe) -> dict[str, str]:
    """By name, a constraint by which what the laptop sent comes from nowhere else, unless the user replaced it."""
    pins = {}
    present = site_packages.installed()
    for name, file in of.sent.items():
        url = file if "://" in file else (ROOT / SENT_FOLDER / file).as_uri()
        origin = unquote(site_packages.requirement_for(name, "", folder()))
        if name not in present or origin.endswith(unquote(url.partition("#")[0].rpartition("/")[2])):
            pins[name] = f"{name} @ {url}"
    return pins


def folder() -> Path:
    return ROOT / "work" / str(plan()["folder"])


def recall(name: str, default: Any) -> Any:
    with contextlib.suppress(OSError, ValueError):
        return json.loads((STATE / f"{name}.json").read_text())
    return default


def remember(name: str, value: object) -> None:
    write(f"{name}.json", without_secrets(json.dumps(value)).encode())


def without_secrets(text: str) -> str:
    """An index's URL may hold one. uv puts the variable's value back in."""
    for name in os.environ.get(NAMES_VARIABLE, "").split(","):
        for value in guarded_values(os.environ, [name]):
            text = text.replace(value.decode(errors="surrogatepass"), f"${{{name}}}")
    return text


def write(name: str, data: bytes) -> None:
    STATE.mkdir(parents=True, exist_ok=True)
    staged = STATE / f".{name}.{os.getpid()}"
    staged.write_bytes(data)
    staged.replace(STATE / name)


@contextlib.contextmanager
def locked(*, wait: bool = True) -> Iterator[None]:
    """Held by whoever changes the environment. Without `wait`, raises `BlockingIOError` if somebody does.

    Waiters queue at a turnstile, or the background, which asks again at once, would always get there first.
    """
    STATE.mkdir(parents=True, exist_ok=True)
    with open(STATE / "turnstile", "w") as turnstile, open(STATE / "lock", "w") as lock:
        for file, operation in ((turnstile, fcntl.LOCK_EX), (lock, fcntl.LOCK_EX), (turnstile, fcntl.LOCK_UN)):
            try:
                fcntl.flock(file, operation | fcntl.LOCK_NB * (not wait))
            except BlockingIOError:
                raise
            except OSError:
                pass  # some network filesystems have no locks
        yield


def is_busy() -> bool:
    with contextlib.suppress(BlockingIOError), locked(wait=False):
        return False
    return True


def say(kind: str, text: str) -> None:
    """A line for the hub: `progress`, `warning`, or `unfit` where another box might do better."""
    print(f"gpuext:{kind}={' '.join(text.split())}", flush=True)
