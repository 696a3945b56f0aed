"""Turn the three-way decision into what may be done now, and say why the rest may not. No I/O."""

from __future__ import annotations

from collections.abc import Container, Iterable
from dataclasses import dataclass, field

from ...protocol.entries import FILE, Change, Entry, same
from ...settings import FOLDER_FILE
from ..agreed import Agreed
from ..disk.ignore import IGNORE_FILE
from ..disk.naming import fully_folded, stand_in
from ..plan import steps
from ..plan.generations import superseded
from ..plan.mass_deletion import MassDeletionCheck
from ..plan.reconcile import reconcile
from ..reasons import CHANGED, DELETION_PAUSED, HARMLESS, OUTSIDE, PASSING, UNREAD
from .side import Side


@dataclass
class Actions:
    """What one round is to do, and why it leaves the other paths alone."""

    push: list[Change] = field(default_factory=list)
    pull: list[Change] = field(default_factory=list)
    conflicts: list[str] = field(default_factory=list)
    #: Files whose names the laptop cannot hold, and the names under which the box is to copy them.
    stand_ins: list[tuple[str, str]] = field(default_factory=list)
    agreed: dict[str, Entry | None] = field(default_factory=dict)
    #: The paths that need no more attention.
    settled: list[str] = field(default_factory=list)
    skipped: dict[str, str] = field(default_factory=dict)
    #: Those of the skipped whose content exists only on the box.
    stranded: dict[str, str] = field(default_factory=dict)
    #: Those of the skipped that the laptop changed, and the box cannot take.
    undelivered: dict[str, str] = field(default_factory=dict)
    #: The pulls that delete what a newer generation has taken the place of, and their series.
    superseded: dict[str, str] = field(default_factory=dict)
    #: Whether these steps will make others possible.
    needs_another_pass: bool = False
    #: Whether a file that was saved on the laptop waits for the box to finish reading its own.
    awaits_box: bool = False


class Protected(Container[str]):
    """The paths that a box may never change on the laptop, however it spells them."""

    def __init__(self, open_notebooks: Iterable[str]) -> None:
        self._folded = set(map(fully_folded, open_notebooks))

    def __contains__(self, path: object) -> bool:
        folded = fully_folded(str(path))
        return folded in self._folded or folded.rpartition("/")[2] in (IGNORE_FILE, FOLDER_FILE)


class Planner:
    """Makes a round's actions from the agreed state and the entries of both sides."""

    def __init__(self, here: Side, there: Side, box: str) -> None:
        self._here = here
        self._there = there
        self._box = box
        self.protected = Protected(())
        self.mass_deletion = MassDeletionCheck()
        #: What each file of `stand_ins` held when copied. An edit of the copy stays until the original changes.
        self.stood_in: dict[str, Entry] = {}
        #: Files that a program keeps from coming home, of which a copy comes under another name.
        self.set_aside: set[str] = set()

    def plan(self, agreed: Agreed, unsettled: set[str], just_arrived: list[str]) -> Actions:
        base = agreed.entries
        here = self._here
        there = self._there
        plan = reconcile(base, here.snapshot, there.snapshot, self.protected, unsettled)
        actions = Actions(conflicts=plan.conflicts, agreed=plan.agreed)
        actions.settled = [
            path
            for path in unsettled
            if path in plan.agreed or here.entries.get(path) == there.entries.get(path) == base.get(path)
        ]
        actions.awaits_box = any(why in PASSING for why in plan.delayed.values())
        left_on_box = there.unreadable | there.refused
        actions.skipped = dict.fromkeys(here.outward_links, OUTSIDE) | here.unreadable | left_on_box
        actions.stranded = {path: why for path, why in left_on_box.items() if why not in HARMLESS}
        actions.stranded |= {path: f"on the laptop, {why}" for path, why in plan.blocked.items()}
        actions.undelivered = {path: f"on the box, {why}" for path, why in plan.delayed.items() if why != UNREAD}

        push = steps.with_renames(self._that_fit(plan.push, there, actions), there.unmovable)
        actions.push = steps.without(push, steps.possible_renames(push, here.unread.values()))
        outward = [change.path for change in plan.pull if change.path in there.outward_links]
        actions.skipped |= dict.fromkeys(outward, OUTSIDE)
        pull = [c for c in plan.pull if c.path not in there.outward_links and c.path not in self.set_aside]
        pull = steps.with_renames(self._that_fit(pull, here, actions), here.unmovable)
        arrivals = (*(c.path for c in pull if c.new), *there.unreadable, *filter(there.entries.get, just_arrived))
        removals = [change for change in pull if not change.new]
        actions.superseded = superseded(removals, arrivals, agreed.box_made)
        # After a wake, a run replaces the checkpoints of an earlier box. The trash keeps those for the full time.
        replaced = superseded(removals, arrivals, {one.path for one in removals if agreed.is_from_any_box(one.path)})
        actions.pull = self._unless_paused(pull, replaced, actions)
        return actions

    def _unless_paused(self, pull: list[Change], replaced: Container[str], actions: Actions) -> list[Change]:
        allowed = steps.without(pull, steps.possible_renames(pull, self._there.unread.values()))
        deletions = [change.path for change in steps.true_deletions(allowed) if change.path not in replaced]
        held = self.mass_deletion.hold(deletions, len(self._here.entries))
        actions.skipped |= dict.fromkeys(held, DELETION_PAUSED)
        allowed = steps.without(allowed, held)
        if len(allowed) < len(pull):
            in_place_of_folders = {change.path for change in pull if change.content_size is not None}
            in_place_of_folders.difference_update(change.path for change in allowed)
            actions.stranded |= dict.fromkeys(in_place_of_folders, "the folder that it replaces is still on the laptop")
        return allowed

    def _that_fit(self, changes: list[Change], target: Side, actions: Actions) -> list[Change]:
        bad_names = steps.bad_names(changes, target.naming, target.spellings)
        for path, bad_name in bad_names.items():
            actions.skipped[path] = bad_name.reason if bad_name else CHANGED
            actions.needs_another_pass |= not bad_name
            if target is self._there:
                actions.undelivered[path] = actions.skipped[path]
            if target is self._there or (entry := self._there.entries[path]).kind != FILE:
                continue
            if bad_name:
                folder, slash, name = bad_name.path_at_fault.rpartition("/")
                copy = folder + slash + stand_in(name, self._box) + path[len(bad_name.path_at_fault) :]
                actions.skipped[path] += f", so it comes home as {copy}"
                if same(entry, self._there.entries.get(copy)) or same(entry, self.stood_in.get(path)):
                    continue
                actions.stand_ins.append((path, copy))
            actions.stranded[path] = bad_name.reason if bad_name else CHANGED
        return [change for change in changes if change.path not in bad_names] if bad_names else changes
