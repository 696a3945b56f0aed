"""What a box's environment is to hold: the laptop's packages, and what the user added on earlier boxes."""

from __future__ import annotations

import asyncio
import contextlib
import functools
from dataclasses import replace
from pathlib import Path

import msgspec

from ...environment.declared import Declared, read_declared
from ...environment.imports import used_by
from ...environment.origins import Origin, origins_for
from ...environment.provision import Plan
from ...environment.recipe import Additions, Recipe
from ...environment.translate import Platform, editables_only, translate, travels
from ...environment.variables import HASH_SEED
from ...link.shell import Shell, facts
from ...model.errors import Unhealthy, newer_format
from ...model.text import printable, slug, with_reasons
from ...sync.disk.ignore import IgnoreFile
from ...system import read_marker, write_atomically, write_marker
from ..state.context import SessionContext
from ..state.environs import Environs
from ..state.records import BoxRecord
from .private_packages import PrivatePackages
from .sent_packages import SentPackages
from .source_consent import agreed_sources


def additions_file(session: SessionContext) -> Path:
    return session.dir / "additions.json"


class Packages:
    """Works out one box's recipe, and hears what its installer reports."""

    def __init__(self, session: SessionContext, box: BoxRecord) -> None:
        self._session = session
        self._report = session.report
        self._box = box
        self._told: set[str] = set()
        #: Why the installer found the box to be of no use.
        self._unfit: list[str] = []
        #: Known once `plan` has been carried out.
        self.recipe = Recipe()
        self._declared = Declared()
        self._origins: dict[str, Origin] = {}
        self._agreed: dict[str, Origin] = {}
        self._used: set[str] = set()
        self.additions = self._read_additions()

    @property
    def request(self) -> dict[str, object]:
        """For the steps of the box's installer."""
        is_rented = self._box.can.is_ours_alone
        return {"additions": vars(self.additions), "is_rented": is_rented, "may_be_replaced": self.is_new_to_us}

    @property
    def is_new_to_us(self) -> bool:
        """Whether it is a rented box that holds nothing yet, which can be given up for another."""
        return self._box.is_rented and not (self._box.set_up_s or self._box.stranded or self._box.machine)

    def plan(self) -> Plan:
        box = self._box
        python = self._base_python()
        return Plan(
            box.root,
            box.id,
            box.path_in_repository or slug(Path(box.setup.origin).name, "folder"),
            python,
            box.setup.context.python_version,
            functools.partial(self._work_out, is_ours_to_fill=python is None),
            self._settle,
            needs_uv=bool(self.additions.pip or self._session.settings.data or box.rank),
            is_rented=box.can.is_ours_alone,
            is_here=box.can.shares_laptop_python,
            allocation={"kind": box.can.kind, "way": box.own_way} if box.can.is_queued else None,
            kernel_environ={name: value for name, value in box.setup.context.switches.items() if name == HASH_SEED},
        )

    def use_additions(self, additions: Additions) -> None:
        self.additions = additions

    def note_additions(self, additions: object, failures: object) -> None:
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
        self._unfit += facts(lines, "unfit")

    def require_fit(self) -> None:
        reasons = self._unfit
        self._unfit = []
        if reasons and self.is_new_to_us:
            raise Unhealthy(printable(reasons[0])[:600])
        for reason in reasons:
            self._report.warn(reason)

    async def _work_out(self, platform: Platform, *, is_ours_to_fill: bool) -> Recipe:
        record = self._session.record
        is_elsewhere = self._box.can.kind == "job"
        folder = Path(record.setup.folder)
        context = record.setup.context
        secrets = self._session.secret_values()
        if is_elsewhere and self._session.settings.gpus.count:  # a login node has no GPU to go by
            platform = replace(platform, gpu_vendor=platform.gpu_vendor or "NVIDIA")

        def work_out() -> tuple[Recipe, list[str]]:
            self._used = used_by(folder, record.notebook, IgnoreFile(folder).rules().ignores)
            self._declared = read_declared(folder, secrets, record.setup.start)
            if context.unfetchable or any(travels(one.name) for one in context.editables):
                self._origins = origins_for(context.python)
            self._agreed = agreed_sources(record.setup, self._session.home, self._declared, self._origins)
            self._declared.places = {line: to for line, to in self._declared.places.items() if line not in self._agreed}
            # `pip install -e git+...` clones into the environment, which may lie in the folder and is not synced.
            synced = [one for one in context.editables if any(self._synced_place(Path(path)) for path in one.paths)]
            return translate(
                replace(context, editables=synced), self._declared, self._used, folder, platform, self._origins
            )

        self.recipe, warnings = (
            await asyncio.to_thread(work_out) if is_ours_to_fill else (editables_only(context, folder), [])
        )
        self.recipe = replace(self.recipe, sees_driver=not is_elsewhere, has_gpu=platform.gpu_vendor is not None)
        for warning in warnings if not self._box.rank else ():  # a worker's are the head's
            self._report.warn(warning)
        return self.recipe

    async def _settle(self, shell: Shell) -> None:
        session = self._session
        context = self._session.record.setup.context
        if self.recipe.requirements or self.recipe.unnamed or self._agreed:
            environ = context.environ | Environs(session.home).of(session.record.id)
            sent = SentPackages(self.recipe, self._synced_place, environ, session.dir / "built", self._report)
            if (
                line := await sent.settle(shell, self._origins, self._agreed.values(), self._used)
            ) and not self._box.rank:
                self._tell_once(line)
            kept = session.dir / "wheels"
            private = PrivatePackages(self.recipe, context.python, self._declared, environ, kept, self._report)
            await private.settle(shell)

    def _synced_place(self, path: Path) -> str | None:
        folder = Path(self._session.record.setup.folder)
        if not path.is_relative_to(folder):
            return None
        names = path.relative_to(folder).parts
        ignores = IgnoreFile(folder).rules().ignores
        is_ignored = any(ignores("/".join(names[: depth + 1]), True) for depth in range(len(names)))
        return None if is_ignored else f"./{'/'.join(names)}"

    def _tell_once(self, line: str) -> None:
        """Not again at each wake."""
        path = self._session.dir / "sent-packages"
        names = " ".join(sorted(self.recipe.sent))
        if read_marker(path) == [self._session.record.since, names]:
            return self._report.log(line)
        write_marker(path, [self._session.record.since, names])
        return self._report.warn(line)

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
