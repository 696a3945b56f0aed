"""The laptop's logins at Hugging Face, W&B and Kaggle, as the variables that give a box the same."""

from __future__ import annotations

import contextlib
import json
import netrc
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import NamedTuple
from urllib.parse import urlsplit

from ..model.errors import UsageError
from ..settings import read_text

#: They say where the libraries keep their logins.
PLACES = ("HF_HOME", "HF_TOKEN_PATH", "XDG_CACHE_HOME", "XDG_CONFIG_HOME", "NETRC", "KAGGLE_CONFIG_DIR")
_UNREADABLE = (UsageError, OSError, ValueError, LookupError, TypeError, RuntimeError, netrc.NetrcParseError)


class Login(NamedTuple):
    """One service, and the modules and commands that log in to it."""

    title: str
    variables: tuple[str, ...]
    users: frozenset[str]


_OF_HUGGING_FACE = (
    *("huggingface_hub", "transformers", "datasets", "diffusers", "peft", "trl", "evaluate", "tokenizers", "timm"),
    *("sentence_transformers", "open_clip", "unsloth", "vllm", "pyannote", "transformer_lens", "lerobot"),
    *("!hf", "!huggingface-cli"),
)
HUGGING_FACE = Login("Hugging Face", ("HF_TOKEN",), frozenset(_OF_HUGGING_FACE))
WANDB = Login("W&B", ("WANDB_API_KEY",), frozenset({"wandb", "weave", "!wandb"}))
KAGGLE = Login(
    "Kaggle", ("KAGGLE_USERNAME", "KAGGLE_KEY", "KAGGLE_API_TOKEN"), frozenset({"kaggle", "kagglehub", "!kaggle"})
)
LOGINS = (HUGGING_FACE, WANDB, KAGGLE)
VARIABLES = tuple(name for login in LOGINS for name in login.variables)


def stored(places: Mapping[str, str]) -> dict[str, str]:
    """What the libraries' own login commands have written. One that cannot be read is no login."""
    found: dict[str, str] = {}
    for read in (_hugging_face, _wandb, _kaggle) if "HOME" in places else ():
        with contextlib.suppress(*_UNREADABLE):
            for name, value in read(places, Path(places["HOME"])):
                if isinstance(value, str) and value.strip() and "\0" not in value:
                    found[name] = value.strip()
    return found


def _hugging_face(places: Mapping[str, str], home: Path) -> Iterator[tuple[str, object]]:
    folder = places.get("HF_HOME") or Path(places.get("XDG_CACHE_HOME") or home / ".cache", "huggingface")
    yield "HF_TOKEN", read_text(Path(places.get("HF_TOKEN_PATH") or Path(folder, "token")).expanduser())


def _wandb(places: Mapping[str, str], home: Path) -> Iterator[tuple[str, object]]:
    path = places.get("NETRC") or next(filter(Path.exists, [home / ".netrc"]), home / "_netrc")
    server = urlsplit(places.get("WANDB_BASE_URL") or "https://api.wandb.ai").netloc
    # Not `authenticators`, which falls back on the file's default entry: that password is another service's.
    yield "WANDB_API_KEY", netrc.netrc(Path(path).expanduser()).hosts[server][2]


def _kaggle(places: Mapping[str, str], home: Path) -> Iterator[tuple[str, object]]:
    usual = next(
        filter(Path.exists, [home / ".kaggle"]), Path(places.get("XDG_CONFIG_HOME") or home / ".config", "kaggle")
    )
    yield "KAGGLE_API_TOKEN", read_text(home / ".kaggle" / "access_token")
    account = json.loads(read_text(Path(places.get("KAGGLE_CONFIG_DIR") or usual, "kaggle.json")))
    yield from {"KAGGLE_USERNAME": account["username"], "KAGGLE_KEY": account["key"]}.items()
