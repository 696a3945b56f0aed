"""Offers to give a box the project's `.env`, the laptop's logins, and the secrets that cells have set."""

from __future__ import annotations

import asyncio
import contextlib
import hashlib
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import NamedTuple

import msgspec

from ...environment import dotenv_files, logins
from ...environment.imports import used_by
from ...home import Home
from ...model.api import AttachRequest
from ...model.secrets import DOTENV
from ...model.targets import parse_target
from ...model.text import printable, some
from ...settings import Settings
from ...sync.disk.ignore import IgnoreFile
from ...system import private_dir, write_atomically
from ..state.events import Reporter
from ..state.records import Setup

#: They log to W&B without an import of it in the user's code.
_TRAINERS = frozenset({"transformers", "trl", "lightning", "pytorch_lightning"})


class _Found(NamedTuple):
    words: str
    #: As `--secret` takes them.
    names: tuple[str, ...]


async def offer_secrets(
    setup: Setup, request: AttachRequest, brought: Mapping[str, str], home: Home, report: Reporter
) -> list[str]:
    """Sets `setup.granted`, and returns warnings. `brought` are the values that clients have given the hub.

    Only a person's yes counts, and `--yes` does not: a program that rents with it never meant to hand over a login.
    An answer holds for the project. One about the user's own machines says nothing about a rented one.
    """
    is_rented = bool(parse_target(setup.target).wish)
    path = home.state / "agreed-secrets" / hashlib.sha256(f"{setup.origin!a} {is_rented}".encode()).hexdigest()
    answers = dict[str, bool]()
    with contextlib.suppress(OSError, ValueError):
        answers = msgspec.json.decode(path.read_bytes(), type=dict[str, bool])
    before = dict(answers)
    warnings = list[str]()
    found = await asyncio.to_thread(lambda: list(_find(setup, request, brought, warnings)))
    settings = Settings(**setup.settings)
    settled = {*answers, *settings.secret}
    new = [one for one in found if not settled.issuperset(one.names)]
    names = [name for one in new for name in one.names]
    listed = printable("; ".join(one.words for one in new))
    if setup.settings.get("secret") == "off":
        answers = {}
    elif new and request.dry_run:
        warnings.append(f"It would offer to send, as secrets: {listed}.")
    elif new:
        caution = " A rented box's owner can read its memory." * is_rented
        question = f"The notebook may need {listed}.{caution} Send to this project's boxes, as secrets?"
        answer = None if request.yes else await report.ask(question, "confirm")
        if answer is None:
            warnings.append(f"Not sent to the box: {listed}. To send, attach with --secret {','.join(names)}.")
        else:
            answers |= dict.fromkeys(names, answer == "yes")
    if answers != before and not request.dry_run:
        write_atomically(private_dir(path.parent) / path.name, msgspec.json.encode(answers))
    setup.granted = [name for name, is_agreed in answers.items() if is_agreed]
    return warnings


def _find(setup: Setup, request: AttachRequest, brought: Mapping[str, str], warnings: list[str]) -> Iterator[_Found]:
    folder = Path(setup.folder)
    context = setup.context
    ignores = IgnoreFile(folder).rules().ignores
    for path in dotenv_files.find(folder, setup.start):
        with contextlib.suppress(OSError):
            if why := dotenv_files.why_not(path, folder):
                warnings.append(f"{path} cannot go to the box, as {why}.")
    files = [file for file in dotenv_files.read(folder, setup.start) if ignores(file.path, False) and file.values]
    if files:
        keys = dict.fromkeys(name[:40] for file in files for name, _ in file.values)
        yield _Found(f"{some([file.path for file in files], 5)} ({some(keys, 12)})", (DOTENV,))
    stored = logins.stored(context.login_places)
    # The `local` box reads the user's home by itself.
    available = {**({} if parse_target(setup.target).provider == "local" else stored), **brought}
    wanted = [login for login in logins.LOGINS if not available.keys().isdisjoint(login.variables)]
    used = used_by(folder, request.notebook, ignores) if wanted else set()
    if used & _TRAINERS and "wandb" in context.versions:
        used.add("wandb")
    if context.switches.get("WANDB_MODE") in ("offline", "dryrun", "disabled"):
        used -= logins.WANDB.users
    named = set[str]()
    for login in wanted:
        if used & login.users:
            named.update(login.variables)
            yield _Found(f"your {login.title} login", tuple(name for name in login.variables if name in available))
    for name in request.secrets_of_cells:
        if name not in named:
            yield _Found(f"{name}, which a cell set", (name,))
