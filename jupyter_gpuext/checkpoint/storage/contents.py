"""What a checkpoint holds, in a user's terms."""

from __future__ import annotations

import fnmatch
from collections.abc import Collection, Iterable, Mapping

from ...model.text import printable, some
from ...model.units import format_bytes
from .manifest import Manifest, Midway, sizes_of

EXCLUDED = "checkpoint_exclude names it"
NOT_FETCHED = "it is built on a file that could not be fetched again"
#: Before a variable's name, for one that is saved without them.
ADDITIONS_TO = "the hooks or attributes added to "
#: Under this prefix, a `resumable` loop keeps its place among the variables.
OURS = "__gpuext_"


def users(names: Collection[str]) -> list[str]:
    return [name for name in names if not name.startswith(OURS)]


def excluded_among(names: Collection[str], patterns: Iterable[str]) -> dict[str, str]:
    """Those that `checkpoint_exclude` names, as a manifest's `skipped` lists them."""
    return dict.fromkeys(sorted(name for pattern in patterns for name in fnmatch.filter(names, pattern)), EXCLUDED)


def lost_by(
    manifest: Manifest, loaded: Collection[str] = (), failed: Mapping[str, str] | None = None
) -> dict[str, str]:
    """The variables that do not come back from it, each with its cell and the reason."""
    reasons = {**manifest.skipped, **(failed or {})}
    back = set(loaded)
    return manifest.with_origins({name: reasons[name] for name in users(reasons) if name not in back})


def unsaved_in(manifest: Manifest) -> dict[str, str]:
    return lost_by(manifest, [name for cell in manifest.setup for name in cell.made])


def postponed_in(manifest: Manifest) -> dict[str, str]:
    """The variables that it lacks and that another try may save, each with its cell and the reason."""
    return {name: why for name, why in unsaved_in(manifest).items() if name in manifest.postponed}


def describe_graphs(names: Iterable[str]) -> str:
    return f"On another machine, these keep their values but not their autograd graphs: {some(names)}."


def describe_midway(midway: Midway) -> str:
    return printable(
        f"The cell cannot go on by itself, as {midway.why}. "
        f"`%gpu restore {midway.state.id}` has its variables as of {midway.place}."
    )


def sizes_by_variable(manifest: Manifest, among: Collection[str] | None = None) -> dict[str, int]:
    """Largest first. With `among`, only those chunks count."""
    sizes = {}
    for part in manifest.parts:
        if names := users(part.names):
            chunks = sizes_of(part.blobs())
            sizes[some(names, 3)] = sum(size for digest, size in chunks.items() if among is None or digest in among)
    return dict(sorted(sizes.items(), key=lambda item: -item[1]))


def largest(manifest: Manifest, among: Collection[str] | None = None) -> str:
    sizes = list(sizes_by_variable(manifest, among).items())[:3]
    return "; ".join(f"{names} ({format_bytes(size)})" for names, size in sizes if size * 100 >= sizes[0][1])
