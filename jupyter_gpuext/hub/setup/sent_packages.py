"""Sends a box the packages that no index has: those that the laptop has from a folder, a repository or a URL."""

from __future__ import annotations

import asyncio
import hashlib
import re
import shutil
import tempfile
from collections.abc import Callable, Collection, Mapping
from pathlib import Path

from packaging.tags import Tag
from packaging.utils import canonicalize_name

from ...environment import origins, wheels
from ...environment.origins import Origin
from ...environment.recipe import Recipe
from ...link.shell import Shell
from ...model.errors import GpuextError
from ...model.text import some
from ...model.units import format_bytes
from ...system import private_dir
from ..state.events import Reporter
from .private_packages import LARGE_BYTES, MAX_SENT_BYTES, send_file, tags_of_box


class SentPackages:
    """Fills in a recipe's `sent` and `left_out` for the packages that `translate` left to the laptop."""

    def __init__(
        self,
        recipe: Recipe,
        place_of: Callable[[Path], str | None],
        environ: Mapping[str, str],
        kept: Path,
        report: Reporter,
    ) -> None:
        """`place_of` says where the sync puts a path. What is built stays in `kept`, for a wake with no network."""
        self._recipe = recipe
        self._place_of = place_of
        self._environ = environ
        self._kept = kept
        self._report = report
        self._stale: list[str] = []

    async def settle(
        self, shell: Shell, found: Mapping[str, Origin], agreed: Collection[Origin], used: Collection[str]
    ) -> str | None:
        """Returns a line that says what went from outside the project."""
        recipe = self._recipe
        if not recipe.from_laptop and not agreed:
            return None
        tags = await tags_of_box(shell)
        told = []
        installed = [(name, found[name]) for name in recipe.from_laptop]
        for label, origin in [
            *installed,
            *((hashlib.sha256(repr(one).encode()).hexdigest()[:16], one) for one in agreed),
        ]:
            self._report.stage(f"Packing {origin}")
            with tempfile.TemporaryDirectory() as scratch:
                try:
                    path = await asyncio.to_thread(self._pack, label, origin, tags, Path(scratch))
                except (GpuextError, OSError) as error:
                    self._go_without(label, origin, str(error))
                    continue
                name = label if origin.installed else self._require(path)
                size = format_bytes(path.stat().st_size)
                self._report.stage(f"Sending {name} from the laptop ({size})")
                await send_file(shell, name, path)
                self._note(name, path, used)
            if not self._place_in_folder(origin):
                told.append(f"{name} ({origin}, {size})")
        return f"Sent from the laptop, as no index has them: {some(told, 20)}." if told else None

    def _pack(self, name: str, origin: Origin, tags: list[Tag], scratch: Path) -> Path:
        is_download = bool(origin.open_url and not origin.commit)
        limit = LARGE_BYTES if is_download else MAX_SENT_BYTES
        if origin.installed and (path := wheels.repack(origin.installed.info, tags, scratch, limit)):
            return path
        if is_download or self._place_in_folder(origin):  # a box can write in the folder, so we run none of its code
            raise GpuextError("the laptop's build does not suit the box")
        kept = self._kept / name
        try:
            path = origins.build(origin, tags, scratch, self._environ)
        except GpuextError as error:
            if not (earlier := next(kept.glob("*"), None)):
                raise
            self._stale.append(f"The box gets {origin} as it was for the last box, since {error}.")
            return earlier
        if path.stat().st_size > MAX_SENT_BYTES:
            raise GpuextError(f"it is over {format_bytes(MAX_SENT_BYTES)}")
        shutil.rmtree(kept, ignore_errors=True)
        return Path(shutil.copy(path, private_dir(kept)))

    def _require(self, path: Path) -> str:
        """For a package that is known only by its file. Returns its name."""
        recipe = self._recipe
        name = canonicalize_name(re.split(r"-(?=\d)", path.name)[0])
        recipe.requirements[name] = name
        recipe.versions.pop(name, None)
        recipe.first.append(name)
        recipe.from_laptop.append(name)
        return name

    def _note(self, name: str, path: Path, used: Collection[str]) -> None:
        recipe = self._recipe
        recipe.sent[name] = path.name
        recipe.named_by_url += [canonicalize_name(need.name) for need in wheels.requirements_of(path) if need.url]
        for module in wheels.modules_of(path):
            recipe.modules[module] = list(dict.fromkeys([*recipe.modules.get(module, ()), name]))
            if module in used and name not in recipe.first:
                recipe.first.append(name)
        while self._stale:
            self._report.warn(self._stale.pop())

    def _go_without(self, name: str, origin: Origin, why: str) -> None:
        recipe = self._recipe
        if not origin.installed:
            self._report.warn(f"Not installed on the box: {origin} ({why}).")
        elif origin.open_url:
            recipe.sent[name] = origin.open_url
        elif place := self._place_in_folder(origin):
            recipe.unnamed.append(place)
            del recipe.requirements[name]
        else:
            recipe.left_out[name] = why

    def _place_in_folder(self, origin: Origin) -> str | None:
        """A clone holds only what was committed on the laptop."""
        return self._place_of(origin.path / origin.subdirectory) if origin.path and not origin.commit else None
