"""State of the kernel that no variable holds, and that may hold variables or cells' code.

Each piece is saved as a hidden variable, so it keeps what it shares with the others, and fails alone. Its value is a
function and its arguments, which is called once all have loaded.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from typing import Any

from ...model.text import some
from .. import log_handlers, widgets
from ..storage.contents import OURS
from ..storage.manifest import Manifest

_PREFIX = OURS + "state:"


def capture(
    calls: Mapping[str, tuple[Any, ...]], folder: Path, variables: Iterable[object]
) -> dict[str, tuple[Any, ...]]:
    """Those `calls`, with the log handlers and widgets."""
    held = list(variables)
    objects = {**log_handlers.unusual(folder, held), **widgets.with_callbacks()}
    ids = set(map(id, held))
    loads = {name: (id, one) for name, one in objects.items() if id(one) not in ids}  # loading them is enough
    return {_PREFIX + name: call for name, call in {**calls, **loads}.items()}


def name_for_the_user(manifest: Manifest) -> None:
    """Those that are not saved are then reported as variables are."""
    manifest.skipped = {name.removeprefix(_PREFIX): why for name, why in manifest.skipped.items()}
    manifest.doubtful = {name.removeprefix(_PREFIX): why for name, why in manifest.doubtful.items()}
    manifest.postponed = [name.removeprefix(_PREFIX) for name in manifest.postponed]


def restore(variables: dict[str, Any], failed: dict[str, str], notice: Callable[[str], None]) -> None:
    """Takes its own out of `variables` and `failed`."""
    lost = [name for name in list(failed) if name.startswith(_PREFIX) and failed.pop(name)]
    for name in sorted(name for name in variables if name.startswith(_PREFIX)):
        function, *arguments = variables.pop(name)
        try:
            function(*arguments)
        except Exception:
            lost.append(name)
    if lost:
        names = some([name.removeprefix(_PREFIX) for name in lost])
        notice(f"Could not bring back {names}. Run the cell that sets that again.")
