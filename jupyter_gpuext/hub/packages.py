"""What a box's environment is to hold: the laptop's packages, and what the user added on earlier boxes."""

from __future__ import annotations

import asyncio
import contextlib
import functools
from dataclasses import replace
from pathlib import Path

import msgspec

from ..environment.declared import read_declared
from ..environment.imports import used_by
from ..environment.provision import Plan
from ..environment.recipe import Additions, Recipe
from ..environment.translate import Platform, editables_only, translate
from ..link.shell import facts
from ..model.errors import newer_format
from ..model.text import slug, with_reasons
from ..sync.ignore import IgnoreFile
from ..system import write_atomically
from .records import BoxRecord
from .session import Session


def additions_file(session: Session) -> Path:
    return session.dir / "additions.json"


class Packages:
    def __init__(self, session: Session, box: BoxRecord) -> None:
        self._session, self._report, self._box = session, session.report, box
        self._told: set[str] = set()
        #: Known once `plan` has been carried out.
        self.recipe = Recipe()
        self.additions = self._read_additions()

    @property
    def request(self) -> dict[str, object]:
        """For the steps of the box's installer."""
        return {"additions": vars(self.additions), "is_rented": self._box.can.is_ours_alone}

    def plan(self) -> Plan:
        box, python = self._box, self._base_python()
        return Plan(
            box.root,
            box.id,
            slug(Path(box.setup.folder).name, "folder"),
            python,
            box.setup.context.python_version,
            functools.partial(self._work_out, is_ours_to_fill=python is None),
            needs_uv=bool(self.additions.pip or self._session.settings.data or box.rank),
            is_rented=box.can.is_ours_alone,
            is_here=box.can.shares_laptop_python,
            allocation={"kind": box.can.kind, "way": box.own_way} if box.can.is_queued else None,
        )

    def take_stock(self, additions: object, failures: object) -> None:
        """As the box lists them."""
        found, failed = msgspec.convert([additions, failures], tuple[Additions | None, dict[str, str]])
        if found is not None and found != self.additions and found.version == Additions.version:
            write_atomically(additions_file(self._session), msgspec.json.encode(found), durable=True)
            self.additions = found
        if new := {name: why for name, why in failed.items() if name not in (*self._told, *self.recipe.first)}:
            self._told.update(new)
            self._report.warn(f"Not installed on the box: {with_reasons(new, 3)}.")

    def pass_on_news(self, lines: str) -> None:
        """From the installer's output."""
        for text in facts(lines, "progress"):
            self._report.stage(text)
        for text in facts(lines, "warning"):
            self._report.warn(text)

    async def _work_out(self, platform: Platform, *, is_ours_to_fill: bool) -> Recipe:
        record, is_elsewhere = self._session.record, self._box.can.kind == "job"
        folder, context = Path(record.setup.folder), record.setup.context
        if is_elsewhere and self._session.settings.gpus.count:  # a login node has no GPU to go by
            platform = replace(platform, gpu_vendor=platform.gpu_vendor or "NVIDIA")

        def work_out() -> tuple[Recipe, list[str]]:
            used = used_by(folder, record.notebook, IgnoreFile(folder).rules().ignores)
            return translate(context, read_declared(folder), used, folder, platform)

        self.recipe, warnings = (
            await asyncio.to_thread(work_out) if is_ours_to_fill else (editables_only(context, folder), [])
        )
        self.recipe.sees_driver = not is_elsewhere
        for warning in warnings if not self._box.rank else ():  # a worker's are the head's
            self._report.warn(warning)
        return self.recipe

    def _base_python(self) -> str | None:
        env = self._session.settings.env
        if env not in ("auto", "image", ""):
            return env
        if self._box.can.shares_laptop_python:
            return self._box.setup.context.python
        return "python3" if env == "image" else None

    def _read_additions(self) -> Additions:
        with contextlib.suppress(FileNotFoundError, ValueError):
            found = msgspec.json.decode(additions_file(self._session).read_bytes(), type=Additions)
            if found.version != Additions.version:
                raise newer_format(str(additions_file(self._session)), found.version, Additions.version)
            return found
        return Additions()
