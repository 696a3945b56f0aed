"""The verb `files`, which lists and fetches the box's own files. It reads a checkpoint, so it wakes nothing."""

from __future__ import annotations

import asyncio
import os
import posixpath
from collections import Counter
from dataclasses import replace
from pathlib import Path

from ...checkpoint.storage import listing
from ...checkpoint.storage.listing import Packed, is_within, shown
from ...checkpoint.storage.manifest import OwnFiles
from ...model import api, hints
from ...model.api import Outcome, OwnFile
from ...model.errors import GpuextError, NotFound, Refused, UsageError
from ...model.text import counted, printable, quoted, suggestion, with_reasons
from ...model.units import format_bytes
from ...protocol.own_files import SaveFiles
from ..checkpoints.unpack import unpack
from ..session.lifecycle import Lifecycle
from ..session.session import Session
from .shared import outcome_of, work_left_on_disk

LISTED = 30
IN_MEMORY = "it holds credentials, which are kept in memory only"
_ELSEWHERE = hints.Hint("Name another folder with --to.", ())


async def files(lifecycle: Lifecycle, request: api.FilesRequest) -> Outcome:
    session = lifecycle.session
    checkpoints = session.checkpoints
    if request.get and not os.path.isabs(request.to):
        raise UsageError("The folder to fetch into must be a full path. Give one with --to.")
    if work_left_on_disk(session):
        raise Refused(
            "The newest files are on the stopped box's disk.", hint=hints.run("Run `wake` first.", "Wake", "wake")
        )
    if session.lease and lifecycle.takes_requests:
        await session.lease.box.link.call(SaveFiles())
        if session.lease and session.lease.box.has_new_checkpoint:
            await session.lease.saver.collect(session.report.progress)
    async with checkpoints.lock:
        head = session.record.head or ""
        own = (checkpoints.store.manifest(head).own_files if head else None) or OwnFiles()
        async with checkpoints.readable(head, [pack.listing for pack in own.packs]) as store:
            packed = await asyncio.to_thread(lambda: [one for pack in own.packs for one in listing.read(pack, store)])
        packed = [one for one in packed if one.entry.kind != "removed"]
        text = await _get(session, own, packed, request) if request.get else _overview(head, own, packed)
    return replace(outcome_of(lifecycle, text), files=[] if request.get else _described(own, packed))


def _not_kept(own: OwnFiles) -> dict[str, str]:
    reasons = {shown(name): IN_MEMORY for name in own.private} | own.left
    return {_line(name): _line(why) for name, why in reasons.items()}


def _described(own: OwnFiles, packed: list[Packed]) -> list[OwnFile]:
    kept = [OwnFile(_line(shown(one.entry.name)), one.entry.kind, one.entry.size) for one in packed]
    return kept + [OwnFile(name, "file", 0, why) for name, why in _not_kept(own).items()]


def _overview(checkpoint: str, own: OwnFiles, packed: list[Packed]) -> str:
    """A line for each file, or if they are many, for each folder at the greatest depth that leaves few enough."""
    parents = {posixpath.dirname(one.entry.name) for one in packed}
    leaves = [one.entry for one in packed if one.entry.name not in parents]
    for depth in (None, *range(8, 1, -1)):
        tops = ["/".join(entry.name.split("/")[:depth]) for entry in leaves]
        if len(set(tops)) <= LISTED:
            break
    counts = Counter(tops)
    sizes = Counter[str]()
    for top, entry in zip(tops, leaves, strict=True):
        sizes[top] += entry.size
    files = {entry.name for entry in leaves if entry.kind != "folder"}
    lines = [
        f"{format_bytes(size):>9}  {_line(shown(top))}{'/' * (top not in files)}"
        + f"  ({counted(counts[top], 'file')})" * (counts[top] > 1)
        for top, size in sorted(sizes.most_common(LISTED))
    ]
    lines += [f"… and {len(sizes) - LISTED:,} more, which --json lists"] * (len(sizes) > LISTED)
    lines += [f"Checkpoint {checkpoint} holds these. `files --get PATH` fetches one."] * bool(lines)
    lines += [f"Not in a checkpoint: {name} ({why})" for name, why in _not_kept(own).items()]
    return "\n".join(lines) or "No cell or shell has left a file outside the project, or at an ignored path in it."


async def _get(session: Session, own: OwnFiles, packed: list[Packed], request: api.FilesRequest) -> str:
    plans: dict[Path, tuple[str, list[Packed]]] = {}
    for wanted in request.get:
        top, found = _find(wanted, own, packed, request.home)
        target = Path(request.to, posixpath.basename(top))
        if target in plans or os.path.lexists(target):
            raise Refused(f"{target} is taken, so nothing was fetched.", hint=_ELSEWHERE)
        plans[target] = (top, found)
    lines = []
    for target, (top, found) in plans.items():
        async with session.checkpoints.readable(session.record.head or "", [one.blob for one in found]) as store:
            try:
                skipped = await asyncio.to_thread(unpack, found, top, store, target)
            except OSError as error:
                raise GpuextError(f"Cannot write {target}: {error.strerror}.", hint=_ELSEWHERE) from None
        left_out = {_line(shown(name)): why for name, why in skipped.items()}
        left_out |= {name: why for name, why in _not_kept(own).items() if is_within(name, shown(top))}
        if not os.path.lexists(target):
            raise Refused(f"Not fetched: {with_reasons(left_out)}. Name what it leads to.")
        if left_out:
            session.report.warn(f"Not fetched: {with_reasons(left_out)}.")
        lines.append(f"Fetched {target} ({format_bytes(sum(one.entry.size for one in found))}).")
    return printable("\n".join(lines))


def _find(wanted: str, own: OwnFiles, packed: list[Packed], laptop_home: str) -> tuple[str, list[Packed]]:
    """A shell has put the laptop's home in the place of a `~`, and a cell may have written the box's in full."""
    path = wanted.replace(os.sep, "/")
    homes = [home for home in (laptop_home.replace(os.sep, "/"), own.home) if home and is_within(path, home)]
    paths = map(posixpath.normpath, [path, *("~" + path.removeprefix(home) for home in homes)])
    names = list(filter(listing.is_name, map(listing.name_from, paths)))
    for name in names:
        if found := [one for one in packed if is_within(one.entry.name, name)]:
            return name, found
    for other, why in _not_kept(own).items():
        if any(is_within(shown(name), other) or is_within(other, shown(name)) for name in names):
            raise Refused(f"No checkpoint holds {other}: {why}. A cell can copy it into the project.")
    if not names:
        raise UsageError(f"{quoted(wanted)} is too much to fetch. Name a file or a folder in it.")
    guess = suggestion(wanted, (shown(one.entry.name) for one in packed[:1000]))
    raise NotFound(printable(f"The box has no {quoted(wanted)} of its own.{guess} List them with `files`."))


def _line(text: str) -> str:
    return printable(text).replace("\n", "\\n")
