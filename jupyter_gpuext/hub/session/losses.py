"""What a lost box costs a session: what is still saved, what runs again, and what the user is told."""

from __future__ import annotations

import re
from dataclasses import dataclass

from ...checkpoint.storage.contents import describe_midway
from ...checkpoint.storage.manifest import Midway
from ...model.text import counted, with_reasons
from ...protocol.from_client import Request
from ...resumable.automatic.cell_source import begins_with_loop, has_loop, runs_in_other_processes
from ...settings import Settings
from ..box.files_ahead import describe_ahead
from ..box.lease import Lease
from ..cells.requests import REPLAY
from ..checkpoints.cell_history import listed
from ..fleet.superseded import DETACHED_RUN, NEXT_CELL, SupersededDisks
from ..state.records import UNSEEN_WORK
from .session import Session

#: A cell that keeps losing its box before it has saved anything new is given up.
FRUITLESS_RUNS = 10
_MAY_RESUME = re.compile(
    r"^[^#\n]*(\b(resumable|TrainerCheckpoints|LightningCheckpoints)\s*\("
    r"|\b(resume_from_checkpoint|ckpt_path)\s*=\s*\w+\.checkpoint\b)",
    re.MULTILINE,
)
_TRAINER = re.compile(
    r"^[^#\n]*(trainer(\w*|\(.*\))\.(train|fit)\(|\.fit\(.*\bepochs *=)", re.MULTILINE | re.IGNORECASE
)
_STEP = re.compile(r"^[^#\n]*(\.(backward|step)|train\w+|(?<!\.)train)\(", re.MULTILINE)


def may_resume(cell: Request, settings: Settings) -> bool:
    """Whether the cell is run again unasked, though it has saved nothing yet."""
    return looks_like_training(cell, settings) or (settings.save_loops == "on" and begins_with_loop(cell.code))


def looks_like_training(cell: Request, settings: Settings) -> bool:
    code = cell.code
    if runs_in_other_processes(code):  # nothing saves there, and a new start may overwrite its own checkpoints
        return False
    is_plain = settings.save_loops == "on" and (_TRAINER.search(code) or (_STEP.search(code) and has_loop(code)))
    return bool(is_plain or _MAY_RESUME.search(code))


@dataclass(frozen=True)
class Loss:
    """What is to be done about one lost box."""

    text: str
    keeps_disk: bool
    #: The running cell or the detached run goes on, on the next box.
    work_goes_on: bool


class Losses:
    """Settles the loss of each box, and remembers what the next start needs to know of it."""

    def __init__(self, session: Session, superseded: SupersededDisks) -> None:
        self._session = session
        self.superseded = superseded
        #: The next wake takes the place of a box that has just been lost.
        self.is_replacement_due = False
        self._drilled: Lease | None = None
        #: The cell and the checkpoint of the last loss, and how many losses in a row had both the same.
        self._last_attempt: tuple[str | None, str | None] = (None, None)
        self._same_attempts = 0

    def forget_replacement(self) -> None:
        self.is_replacement_due = False

    def expect_drill(self, lease: Lease) -> None:
        """Its loss will not count as a preemption."""
        self._drilled = lease

    def settle(self, lease: Lease, cause: str, *, has_disk: bool) -> Loss:
        """Tell the user, and queue the cells that run again."""
        session = self._session
        requests = session.requests
        box = lease.box.record
        is_guards_doing = box.was_due_to_end(session.ledger.clock.now())
        if is_guards_doing:
            cause = "It was due to end while the laptop was away."
        elif box.offer.spot and lease is not self._drilled:
            session.record.note_preemption(box.offer.id)
        self._drilled = None
        cell = session.cell
        is_a_run = session.record.is_a_run
        lost, are_all = lease.saver.history.since(self._goes_on_from(lease, has_disk))
        is_rerun = self._is_worth_running_again(cell, lost, are_all, has_midway=self._midway(lease) is not None)
        replays = is_a_run and are_all and (is_rerun or not cell)
        goes_on = is_rerun or (session.record.run_output is not None and not self._is_fruitless(DETACHED_RUN))
        text = self.describe(lease, cause, has_disk=has_disk, goes_on=goes_on or replays)
        if (goes_on or replays) and box.stranded and not lease.only_on_boxes:
            awaited = cell if cell and not cell.startswith(REPLAY) else NEXT_CELL
            self.superseded.add(box.id, DETACHED_RUN if session.record.run_output else awaited)
        if is_guards_doing:
            session.report.warn(text)
        else:
            session.report.announce("preempted", text)
        if cell and not goes_on:  # the cell's own error says it
            session.report.take_back(text)
        if is_rerun:
            requests.run_again()
        if replays:
            requests.replay_first(lost)
        elif not goes_on and (lost or (is_a_run and not are_all)):
            requests.refuse_next(text, even_if_none_waits=is_a_run)
        self.is_replacement_due = goes_on or requests.cell_waiting
        return Loss(text, bool(box.stranded) or (has_disk and box.can.is_queued), goes_on)

    def describe(self, lease: Lease, cause: str, *, has_disk: bool, goes_on: bool = False) -> str:
        """Also notes on the box's row what is worth keeping its disk for."""
        session = self._session
        box = lease.box
        head = session.record.head
        files = lease.only_on_boxes
        if box.state.files_unsaved and not (session.cell or box.state.unsaved):
            files["the newest of its own files"] = "they were written after the last checkpoint"
        stranded = dict(files)
        if box.has_new_checkpoint:
            stranded[f"checkpoint {box.state.checkpoint}"] = "it was on its way home"
        if not lease.is_quiet:
            stranded |= UNSEEN_WORK
        box.record.note_left(stranded if has_disk and box.record.can_keep_disk else {}, head)
        basis = self._goes_on_from(lease, has_disk)
        info = session.checkpoints.find(basis)
        lost, are_all = lease.saver.history.since(basis)
        ahead = lease.saver.files_ahead.of(basis)
        sentences = [f"The box is gone. {cause}"]
        if box.record.stranded:
            sentences.append("Its disk is kept for the work that is not home, and the next wake tries to start it.")
        elif files:
            sentences.append(f"These files went with it: {with_reasons(files)}.")
        place = f", at {info.loop}" if info and info.loop else ""
        start = f"checkpoint {basis}{place}" if info or basis != head else "no variables"
        sentences.append(f"The session goes on from {start}{', on the next box' * goes_on}.")
        if session.cell and not goes_on:
            sentences.append("The running cell was cut short.")
            if midway := self._midway(lease):
                session.checkpoints.pin(midway.state.id)
                sentences.append(describe_midway(midway))
        if ahead:
            sentences.append(describe_ahead(ahead, runs_again=goes_on))
        if goes_on:
            return " ".join(sentences)
        if lost:
            what = f"the variables of {counted(len(lost), 'cell')} since then"
            them = "them" if lost[1:] else "it"
            advice = f"The box took {what}" if ahead else f"Lost with it: {what}, so run {them} again"
            sentences.append(f"{advice}:\n{listed(lost)}")
        elif not are_all:
            sentences.append(f"{'Then run' if ahead else 'Run'} any cell again that ran after that checkpoint.")
        elif not session.cell and not files and not ahead:
            sentences.append("It held nothing newer that we know of.")
        return " ".join(sentences)

    def _goes_on_from(self, lease: Lease, has_disk: bool) -> str | None:
        """A cluster's disk is sure to be there for the next job or pod, with the newest checkpoint on it."""
        record = lease.box.record
        is_kept = has_disk and record.can.is_queued and record.can_keep_disk and not lease.saver.is_paused
        return (lease.box.state.checkpoint if is_kept else None) or self._session.record.head

    def _midway(self, lease: Lease) -> Midway | None:
        midway = lease.saver.midway
        return midway if midway and midway.request == self._session.cell else None

    def _is_worth_running_again(self, cell: str | None, lost: list[Request], are_all: bool, has_midway: bool) -> bool:
        session = self._session
        wanted = session.requests.wanted_cell
        if not wanted:
            return False
        is_young_loop = may_resume(wanted, session.settings) and not lost and not has_midway
        starts_over = are_all and (session.record.is_a_run or is_young_loop)
        return not self._is_fruitless(cell) and (starts_over or session.checkpoints.goes_on_with(cell))

    def _is_fruitless(self, cell: str | None) -> bool:
        """Counts this loss."""
        attempt = (cell, self._session.checkpoints.variables_id(self._session.record.head))
        self._same_attempts = self._same_attempts + 1 if attempt == self._last_attempt else 1
        self._last_attempt = attempt
        return self._same_attempts > FRUITLESS_RUNS
