"""Puts a session back as it was, when an `attach` fails."""

from __future__ import annotations

import contextlib
import copy

from ...model.api import Event
from ...model.states import State
from ...system import write_atomically
from ..setup.packages import additions_file
from .lifecycle import Lifecycle
from .registry import Sessions

#: What has happened meanwhile, and stays true. Every other field of the record goes back.
_FACTS = ("state", "setup", "head", "met_stranger", "preemptions", "forwards", "run_output")
#: These follow the folder, which may have gone or come back meanwhile.
_OF_FOLDER = ("folder_mark", "folder_is_missing")


class SessionBefore:
    """A copy of all that an `attach` may change."""

    def __init__(self, sessions: Sessions, lifecycle: Lifecycle) -> None:
        session = lifecycle.session
        self._sessions = sessions
        self._lifecycle = lifecycle
        self._session = session
        self._record = copy.deepcopy(session.record)
        self._secrets = session.secrets
        self._bucket_keys = session.checkpoints.buckets.environ
        self._environ = session.fleet.environs.of(session.record.id)
        self._setups = {box.id: box.setup for box in session.boxes()}
        path = additions_file(session)
        self._additions = path.read_bytes() if path.exists() else None
        self._parcel: str | None = None
        self._heads: list[str | None] = []

    def note_head(self) -> None:
        """Before the session is pointed at other variables. Until then its own work may still come home."""
        self._heads.append(self._session.record.head)

    def note_parcel(self, checkpoint: str) -> None:
        """The checkpoint that was made of the notebook's own variables."""
        self._parcel = checkpoint

    async def restore(self) -> None:
        session = self._session
        record = session.record
        checkpoints = session.checkpoints
        self._lifecycle.undo_start(self._record.state)
        if self._record.name:
            self._restore_record()
        elif any(
            one is not record and (one.key == record.key or one.name == record.name) for one in self._sessions.records
        ):
            record.since = 0  # it never started, and stays only for its log, so it must not be found before the other
        session.replace_secrets(self._secrets)
        checkpoints.buckets.replace_keys(self._bucket_keys)
        checkpoints.continue_from(self._heads[0] if self._heads else record.head)
        session.save()
        session.report.events.publish(Event("state", record.id, state=session.state))
        self._restore_boxes()
        if self._additions is None:
            additions_file(session).unlink(missing_ok=True)
        else:
            write_atomically(additions_file(session), self._additions, durable=True)
        if self._parcel and self._parcel != record.head:
            with contextlib.suppress(OSError):
                async with checkpoints.lock:
                    await checkpoints.drop([self._parcel])

    def _restore_record(self) -> None:
        record = self._session.record
        before = self._record
        is_same_folder = record.setup.origin == before.setup.origin
        kept = {*_FACTS, *(_OF_FOLDER if is_same_folder else ())}
        if is_same_folder and before.state is not State.ENDED:
            kept.add("rescue")
        record.go_back_to(before, kept)
        self._session.note_problem(self._lifecycle.releases.problem or record.problem)
        self._session.configure(before.setup)

    def _restore_boxes(self) -> None:
        session = self._session
        environs = session.fleet.environs
        in_use = session.lease and session.lease.box.record
        boxes = [in_use if in_use and in_use.id == box.id else box for box in session.boxes()]
        for box in boxes:
            if box.id in self._setups and box.setup != self._setups[box.id]:
                box.use_setup(self._setups[box.id])
                session.ledger.save_box(box)
        # A box of this attempt whose release is not confirmed needs the keys that rented it.
        needed = environs.of(session.record.id) if any(box.id not in self._setups for box in boxes) else {}
        environs.keep(session.record.id, self._environ | needed)
        self._lifecycle.releases.forget_keys_if_done()
