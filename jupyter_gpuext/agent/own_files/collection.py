"""The box's own files on its disk, with what a later boot must know of them. Every method blocks."""

from __future__ import annotations

import contextlib
import os
import time
from collections.abc import Callable, Container, Mapping
from dataclasses import asdict, dataclass, field
from pathlib import Path

import msgspec
import psutil

from ...checkpoint.storage import listing
from ...checkpoint.storage.listing import Entry, shown
from ...checkpoint.storage.manifest import Manifest, OwnFiles
from ...checkpoint.storage.store import Store
from ...model.secrets import guarded_values
from ...model.text import printable, some, with_reasons
from ...protocol.own_files import Terms
from ...sync.disk.ignore import OWN_PREFIX, IgnoreRules
from ...system import read_marker, system_id, write_marker
from ..layout import Layout
from . import by_hand, parking, services
from .borrower import Borrower
from .finder import Finder, folders_above
from .packer import Packer
from .placer import Placer
from .scope import Scope
from .timeline import Doing, Timeline
from .watcher import BoxWatcher

_TERMS = "own-files-terms"


@dataclass
class _Notes:
    #: The last checkpoint has what was written before this.
    packed_ns: int = 0
    #: When an agent last ran here, and on which system.
    alive_ns: int = 0
    system: str = ""
    rules: list[str] = field(default_factory=list)
    #: The tops of what no checkpoint holds.
    left: list[str] = field(default_factory=list)


class Collection:
    """Finds, packs and puts back the files, and takes them up again after a boot."""

    def __init__(self, layout: Layout, terms: Terms, timeline: Timeline, on_event: Callable[[], None]) -> None:
        self._layout = layout
        self._terms = terms
        self._store = Store(layout.store)
        self._notes_file = layout.state / "own-files"
        self._lot = layout.state / "parked"
        self._notes = _Notes(**read_marker(self._notes_file) or {})
        self.was_in_use = self._notes.packed_ns > 0
        self._ours_until_ns = self._notes.alive_ns if self._notes.system == system_id() else 0
        self._notes.system = system_id()
        is_laptop = terms.laptop == self._notes.system
        is_shared = is_laptop or not layout.plan["is_rented"]
        self.is_watching_others = not is_laptop
        #: Files are then put back because the session has come, and not because the user asked.
        self.is_being_set_up = False
        self._scope = Scope(layout.folder, layout.work, terms.volume, is_laptop=is_laptop, is_shared=is_shared)
        self._scope.rules = IgnoreRules(self._notes.rules)
        #: A machine of ours that lacks this has a fresh system.
        self._witness = None if is_shared else Path(self._scope.home, f"{OWN_PREFIX}system-{layout.box_id}")
        self._is_fresh = self._witness is not None and not self._witness.exists()
        if self.was_in_use and not is_shared and not self._is_fresh:  # for what a crash kept from the checkpoint
            timeline.note(Doing.NOTHING, self._notes.packed_ns)
            with contextlib.suppress(psutil.Error):  # what a boot writes is the provider's
                if (booted_ns := int(psutil.Process(1).create_time() * 1e9)) > self._notes.packed_ns:
                    timeline.note(Doing.SET_UP, booted_ns)
        self._timeline = timeline
        self._of_services: set[str] = set()
        self._watcher = BoxWatcher(on_event, is_shared=is_shared)
        self.finder = Finder(self._scope, timeline, self._watcher)
        self._packer = Packer(self.finder, self._scope, self._store, layout.state / "database-copy")
        #: The files that a boot began to put back, and the names that had to wait.
        self._owed: tuple[OwnFiles, Placer] | None = None

    @staticmethod
    def earlier_terms(layout: Layout) -> Terms | None:
        found = read_marker(layout.state / _TERMS)
        return found and msgspec.convert(found, Terms)

    @property
    def private(self) -> dict[str, bytes]:
        return self._packer.private

    @property
    def awaits_set_up(self) -> bool:
        """Whether the hub has yet to give a fresh system what its files need."""
        return self.was_in_use and self._is_fresh

    @property
    def is_owing(self) -> bool:
        """Whether files of the newest checkpoint wait for that."""
        return bool(self._owed and self._owed[1].waiting)

    def use_terms(self, terms: Terms) -> None:
        self.finder.version += terms.limit_bytes != self._terms.limit_bytes
        self._terms = terms
        write_marker(self._layout.state / _TERMS, msgspec.to_builtins(terms))

    def is_quiet(self, rules: IgnoreRules | None) -> bool:
        return self._watcher.is_quiet() and (rules is None or rules.lines == self._scope.rules.lines)

    def look(self, rules: IgnoreRules | None, *, deep: bool) -> None:
        scope = self._scope
        again = []
        if rules and rules.lines != scope.rules.lines:
            scope.rules = rules
            again = [path for path in self.finder.own if scope.is_ours_anyway(path)]
            self._remember()
        state = self._layout.state
        secret_links = filter(os.path.islink, read_marker(state / "secret-links") or {})
        scope.leave_out(
            [*(read_marker(state / "not-own") or []), *secret_links],
            (read_marker(state / "links.json") or {}).get("folders", []),
        )
        self.finder.look(deep=deep, again=again)

    def written_elsewhere(self) -> list[str]:
        """The names of what the work wrote into our own folders and those of services, which are not watched."""
        scope = self._scope
        timeline = self._timeline
        paths = []
        for entry in by_hand.in_our_folders(scope.root):
            with contextlib.suppress(OSError):
                if timeline.at(entry.stat(follow_symlinks=False).st_ctime_ns) is not Doing.SET_UP:
                    paths.append(entry.path)
        if not scope.is_shared:  # a host's services outlast the session
            folders = set(scope.service_folders()) - self.finder.own.keys()
            self._of_services &= folders
            self._of_services |= services.written_to(folders - self._of_services, timeline.began_ns, scope, timeline)
        return sorted(map(scope.name_of, (*paths, *self._of_services)))

    def pack(self, should_abandon: Callable[[], bool]) -> OwnFiles | None:
        began_ns = time.time_ns()
        files = self._packer.pack(self._terms.limit_bytes, guarded_values(os.environ), should_abandon)
        tops = set(self._packer.left_paths)
        left = {path for path in self.finder.own if tops and not tops.isdisjoint((path, *folders_above(path)))}
        self._notes.left = sorted(path for path in left if os.path.dirname(path) not in left)
        self._notes.packed_ns = began_ns
        self._remember()
        return files

    def take_new_bytes(self) -> int:
        count = self._packer.new_bytes
        self._packer.new_bytes = 0
        return count

    def take_up(self, files: OwnFiles | None) -> None:
        """At the agent's start, with the files of the newest checkpoint. What the disk has is no older."""
        if files:
            self._packer.once_private = set(files.private)
            self._owed = (files, self.put_back(files, {}, may_replace=self._is_fresh, may_wait=True, is_boot=True))
        self._unpark()
        if self._witness:
            with contextlib.suppress(OSError):
                self._witness.touch()

    def finish_take_up(self, head: Manifest | None, credentials: Mapping[str, bytes]) -> list[str]:
        """Once the set-up has made its folders, and the hub has brought the credentials. Returns warnings."""
        self._notes.packed_ns = self._notes.packed_ns or time.time_ns()
        self._remember()
        if not self._owed or not head:
            return []
        files, first = self._owed
        names = {*first.waiting, *files.private}
        placer = self.put_back(files, credentials, may_replace=self._is_fresh, may_wait=False, only=names)
        placer.failed |= first.failed
        self._owed = None
        return self.missing_of(files, placer, head.id)

    def put_back(
        self,
        files: OwnFiles,
        credentials: Mapping[str, bytes],
        *,
        may_replace: bool,
        may_wait: bool,
        only: Container[str] | None = None,
        is_boot: bool = False,
    ) -> Placer:
        if may_replace and not is_boot and only is None:
            self._owed = None
        packs = [(pack, listing.read(pack, self._store)) for pack in files.packs]
        private = []
        for name, (mode, mtime_ns) in files.private.items():
            path = self._scope.path_of(name) if listing.is_name(name) else ""
            if path and name in credentials and not (os.path.lexists(path) and path in self.finder.own):
                private.append((Entry(name, "file", mode, mtime_ns, len(credentials[name])), credentials[name]))
            elif os.path.lexists(path) and os.lstat(path).st_mtime_ns == mtime_ns:
                self.finder.adopt(path, replaces=False)
        placer = Placer(self.finder, self._scope, self._store, may_replace=may_replace, may_wait=may_wait)
        placer.ours_until_ns = self._ours_until_ns if is_boot else 0
        placer.shared_from_ns = self._layout.shared_from_ns() if is_boot or self.is_being_set_up else None
        placer.place((one for _, its in packs for one in its if only is None or one.entry.name in only), private)
        for pack, contents in packs:
            if all(one.entry.name in placer.placed for one in contents):
                self._packer.take_as_read(pack, contents, guarded_values(os.environ))
        return placer

    def missing_of(self, files: OwnFiles, placer: Placer, checkpoint: str) -> list[str]:
        """Warnings about what is not in place."""

        def is_absent(name: str) -> bool:
            return not os.path.lexists(self._scope.path_of(name if listing.is_name(name) else f"./{name}"))

        notices = []
        if failed := {printable(shown(name)): why for name, why in placer.failed.items()}:
            notices.append(f"Not put back: {with_reasons(failed)}. Checkpoint {checkpoint} has them.")
        if gone := [printable(shown(name)) for name in files.private if is_absent(name)]:
            notices.append(f"Credentials are never stored, so {some(gone)} must be written again.")
        if left := {name: why for name, why in files.left.items() if is_absent(name)}:
            notices.append(f"Not on this box, as no checkpoint holds them: {with_reasons(left)}.")
        return notices

    def park(self) -> None:
        tops = {path for path in self._notes.left if not self._scope.is_ours_anyway(path)}
        if tops and self._terms.loses_system:
            paths = (path for path in self.finder.own if not tops.isdisjoint((path, *folders_above(path))))
            parking.park(sorted(paths), self._lot)

    def close(self) -> None:
        self._watcher.close()
        self._remember()

    def _unpark(self) -> None:
        with contextlib.suppress(OSError), Borrower(may_borrow=not self._scope.is_shared) as borrower:
            parking.bring_back(self._lot, borrower)
        for top in self._notes.left:
            self.finder.adopt(top, replaces=False, whole=True)

    def _remember(self) -> None:
        self._notes.alive_ns = time.time_ns()
        self._notes.rules = self._scope.rules.lines
        write_marker(self._notes_file, asdict(self._notes))
