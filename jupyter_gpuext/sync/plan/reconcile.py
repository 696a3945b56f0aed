"""The three-way comparison of the last agreed state with both sides. No I/O."""

from __future__ import annotations

import posixpath
from collections.abc import Container, Iterable
from dataclasses import dataclass, field

from ...protocol.entries import (
    DIRECTORY,
    FILE,
    LOG_SUFFIXES,
    Change,
    Entries,
    Entry,
    Snapshot,
    ancestors,
    logged_by,
    parent_of,
    same,
    same_time,
)
from ..reasons import UNREAD


@dataclass
class Plan:
    """The changes and conflicts that the comparison found."""

    push: list[Change] = field(default_factory=list)
    pull: list[Change] = field(default_factory=list)
    #: Paths that both sides changed. The box's version moves to another name; the next plan copies both.
    conflicts: list[str] = field(default_factory=list)
    #: Paths on which the sides already agree, and the stored state does not know it yet.
    agreed: dict[str, Entry | None] = field(default_factory=dict)
    #: Files that the box changed where the laptop cannot look, and why it cannot.
    blocked: dict[str, str] = field(default_factory=dict)
    #: Paths that the laptop changed where the box cannot look, and why it cannot.
    delayed: dict[str, str] = field(default_factory=dict)


def reconcile(
    base: Entries, local: Snapshot, remote: Snapshot, protected: Container[str] = (), paths: Iterable[str] | None = None
) -> Plan:
    """`protected` holds the paths that the box may never change on the laptop.

    `paths` saves looking at every one. It must include all on which the three states are not the same.
    """
    plan = Plan()
    unreadable = local.unreadable.keys() | remote.unreadable.keys()
    # A side with nothing in it is new or not mounted. It has not deleted everything.
    emptied = not local.entries or not remote.entries
    wanted: dict[str, Entry | None] = {}
    conflicts: set[str] = set()

    for path in base.keys() | local.entries.keys() | remote.entries.keys() if paths is None else paths:
        was = base.get(path)
        here = local.entries.get(path)
        there = remote.entries.get(path)
        if here == there == was:
            continue
        if unreadable and (obstacles := unreadable.intersection([path, *ancestors(path)])):
            has_new_content = there not in (None, DIRECTORY) and not same(there, was)
            if has_new_content and (why := local.unreadable.get(min(obstacles))):
                plan.blocked[path] = why
            elif not same(here, was) and (why := remote.unreadable.get(min(obstacles))):
                plan.delayed[path] = why
            continue
        if emptied and not same(here, there):
            was = None
        if same(here, there):
            if not here or not there or same_time(here, there):
                plan.agreed[path] = here
            else:
                is_the_boxs_time = was and same(was, here) and same_time(was, here) and path not in protected
                wanted[path] = there if is_the_boxs_time else here
        elif same(there, was) or (there is None and (not same(here, was) or path in protected)):
            wanted[path] = here
        elif (same(here, was) or here is None or _is_blank_beside(here, was, there)) and path not in protected:
            wanted[path] = there
        elif _is_blank_beside(there, was, here):
            wanted[path] = here
        else:
            conflicts.add(path)
    _keep_logs_with_their_databases(wanted, conflicts, local, remote)

    # Whether a deleted folder goes is decided for all of it, once its files have been read.
    unread = (path for side in (local, remote) for path, why in side.unreadable.items() if why == UNREAD)
    if undecided := {folder for path in unread for folder in ancestors(path) if wanted.get(folder, DIRECTORY) is None}:
        wanted = {
            path: entry for path, entry in wanted.items() if entry or undecided.isdisjoint((path, *ancestors(path)))
        }

    # Whatever survives needs its folders, even where the other side deleted or replaced them.
    surviving = [*(path for path, entry in wanted.items() if entry), *conflicts, *unreadable]
    for folder in set(map(parent_of, surviving)):
        for parent in (folder, *ancestors(folder)):
            if parent in wanted and wanted[parent] is None:
                wanted[parent] = DIRECTORY
            elif wanted.get(parent, DIRECTORY) != DIRECTORY:
                conflicts.add(parent)

    plan.conflicts = sorted(path for path in conflicts if conflicts.isdisjoint(ancestors(path)))
    for path in sorted(wanted):
        entry = wanted[path]
        if conflicts and (path in conflicts or not conflicts.isdisjoint(ancestors(path))):
            continue
        for changes, side in ((plan.push, remote), (plan.pull, local)):
            if side.entries.get(path) != entry:
                changes.append(Change(path, side.entries.get(path), entry))
    return plan


def _is_blank_beside(one: Entry | None, was: Entry | None, other: Entry | None) -> bool:
    """Whether `one` is a blank file that a reader made where it found none. That is no conflict with `other`."""
    return bool(one and one.is_blank and (not was or was.is_blank) and other and other.kind == FILE)


def _keep_logs_with_their_databases(
    wanted: dict[str, Entry | None], conflicts: set[str], local: Snapshot, remote: Snapshot
) -> None:
    """One side's log would damage the other side's version of the database."""
    for log in [path for path in (*wanted, *conflicts) if path.endswith(LOG_SUFFIXES)]:
        main = logged_by(log)
        if not main:
            continue
        pair = (main, log)
        if any(main in side.unreadable for side in (local, remote)):
            wanted.pop(log, None)
            conflicts.discard(log)
        elif main in local.entries and main in remote.entries:
            changed = [
                s for s in (local, remote) if any(not same(wanted[p], s.entries.get(p)) for p in pair if p in wanted)
            ]
            if len(changed) == 2 or not conflicts.isdisjoint(pair):
                conflicts.add(main)
                conflicts.discard(log)
                wanted.pop(log, None)


def conflict_name(path: str, box: str, taken: Container[str]) -> str:
    stem, extension = posixpath.splitext(path)
    name = f"{stem}.conflict-{box}{extension}"
    number = 1
    while name in taken:
        number += 1
        name = f"{stem}.conflict-{box}-{number}{extension}"
    return name
