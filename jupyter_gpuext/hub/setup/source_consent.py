"""A package that the project names outside itself, and that the laptop has not installed, needs consent to be sent."""

from __future__ import annotations

import asyncio
import hashlib
import os
from collections.abc import Mapping
from pathlib import Path

from ...environment.declared import Declared, read_declared
from ...environment.origins import Origin, origin_at, origins_for
from ...home import Home
from ...model.text import printable
from ...settings import Settings
from ...system import private_dir
from ..state.events import Reporter
from ..state.records import Setup


async def offer_sources(setup: Setup, home: Home, report: Reporter) -> None:
    """Once for each project and source. The project may be a stranger's, and a box can write its files."""

    def look() -> list[Origin]:
        declared = read_declared(Path(setup.folder), start=setup.start)
        installed = origins_for(setup.context.python) if _on_laptop(declared, {}) else {}
        return [one for one in _on_laptop(declared, installed).values() if not _marker(setup, home, one).exists()]

    builds_environment = Settings(**setup.settings).env == "auto" and setup.target != "local"
    if builds_environment and (new := await asyncio.to_thread(look)):
        listed = printable(", ".join(map(str, new)))
        if await report.confirm(f"The project requires {listed}. Build that on the laptop, and send it to the box?"):
            private_dir(home.state / "agreed-sources")
            for origin in new:
                _marker(setup, home, origin).touch()


def agreed_sources(setup: Setup, home: Home, declared: Declared, installed: Mapping[str, Origin]) -> dict[str, Origin]:
    """By their lines."""
    return {line: one for line, one in _on_laptop(declared, installed).items() if _marker(setup, home, one).exists()}


def _on_laptop(declared: Declared, installed: Mapping[str, Origin]) -> dict[str, Origin]:
    found = {}
    for line, place in declared.places.items():
        is_elsewhere = line.startswith("git+file:") or (line in declared.outside and isinstance(place, Path))
        if is_elsewhere and not any(one.is_at(place) for one in installed.values()):
            origin = origin_at(place)
            if origin and origin.path and os.path.exists(origin.path):
                found[line] = origin
    return found


def _marker(setup: Setup, home: Home, origin: Origin) -> Path:
    key = f"{setup.origin!a} {str(origin)!a} {origin.subdirectory!a}"
    return home.state / "agreed-sources" / hashlib.sha256(key.encode()).hexdigest()
