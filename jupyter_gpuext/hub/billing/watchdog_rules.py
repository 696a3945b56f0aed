"""What the hub does about a session's box, so that its bill ends. This reads no clock and changes nothing."""

from __future__ import annotations

from dataclasses import dataclass
from enum import Enum, auto

from ...model.guard import LAST_SAVE_S, LONGEST_SAVE_S, SAVE_S, time_past_limit_s

#: A box that has not answered for so long is news.
SILENCE_IS_NEWS_S = 120


class Action(Enum):
    """What the watchdog can do about a box."""

    #: Save the work, and release the box.
    SLEEP = auto()
    #: Without a save: stop the box, or destroy it where it cannot stop.
    END_AT_LIMIT = auto()
    END_IDLE = auto()
    END_HELD = auto()
    CALL_OFF_AT_LIMIT = auto()
    CALL_OFF_STALLED = auto()
    ASK_PROVIDER = auto()
    TELL_OF_SILENCE = auto()


@dataclass(frozen=True)
class StartFacts:
    """A session that is getting a box."""

    is_spent: bool
    is_billed: bool
    #: Since the start last got any further, and how long it may stand still.
    stalled_s: float
    patience_s: float | None


@dataclass(frozen=True)
class Facts:
    """A box that is in use."""

    is_billed: bool
    can_keep_disk: bool
    is_guarded: bool
    answers: bool
    #: The box or its provider answers. A laptop that is offline must not give up on a sound box.
    is_online: bool
    #: A limit is reached.
    is_spent: bool
    #: It has done no work for the idle time. A silent box that was working is not known to be idle.
    is_idle: bool
    work_is_home: bool
    #: Its memory holds a variable that is not even on its own disk.
    stop_loses_work: bool
    save_has_failed: bool
    #: Since anything of the session's last got any further.
    stalled_s: float
    away_s: float | None
    #: It is at work under an earlier release's agent. There is no link to that, but the box is not silent.
    upgrade_waits: bool


@dataclass(frozen=True)
class Counts:
    """For how long each has held without a break, in time that the laptop was awake and online."""

    spent_s: float = 0
    idle_s: float = 0
    silent_s: float = 0

    def after(self, seconds: float, facts: Facts) -> Counts:
        seconds *= facts.is_online
        return Counts(
            (self.spent_s + seconds) * facts.is_spent,
            (self.idle_s + seconds) * facts.is_idle,
            (self.silent_s + seconds) * (not facts.answers and not facts.upgrade_waits),
        )


def decide_start(start: StartFacts) -> Action | None:
    if start.is_spent:
        return Action.CALL_OFF_AT_LIMIT
    if start.is_billed and start.patience_s is not None and start.stalled_s >= start.patience_s:
        return Action.CALL_OFF_STALLED
    return None


def decide(facts: Facts, counts: Counts) -> list[Action]:
    if facts.is_billed and (end := _end(facts, counts)):
        return [end]
    if facts.answers:
        return [Action.SLEEP] * (facts.is_spent or facts.is_idle)
    is_news = counts.silent_s >= SILENCE_IS_NEWS_S
    return [Action.ASK_PROVIDER, *[Action.TELL_OF_SILENCE] * is_news] * facts.is_billed


def gives_up_on_copy(counts: Counts, *, is_spent: bool, away_s: float | None, guard_s: float) -> bool:
    """Whether to destroy a box whose work cannot be put away for a stop. Time in which that fails counts as silence.

    A guard may succeed where the laptop cannot, so it has its `guard_s` first.
    """
    if is_spent and counts.silent_s >= SAVE_S and counts.spent_s >= guard_s:
        return True
    return away_s is not None and counts.silent_s >= away_s + guard_s


def _end(facts: Facts, counts: Counts) -> Action | None:
    may_be_saving = facts.answers and not facts.save_has_failed
    is_saving = may_be_saving and facts.stalled_s < SAVE_S
    if counts.spent_s >= (time_past_limit_s(can_stop=facts.can_keep_disk) if is_saving else SAVE_S):
        return Action.END_AT_LIMIT
    # Large variables take long to write on the box, and nothing shows how far that has got.
    is_stuck = not is_saving and counts.idle_s >= (LONGEST_SAVE_S if may_be_saving else SAVE_S)
    if is_stuck and ((facts.can_keep_disk and not facts.stop_loses_work) or facts.work_is_home):
        return Action.END_IDLE
    if facts.away_s is None:
        return None
    # A guard that still runs goes first, since it can save.
    if counts.silent_s >= facts.away_s + LAST_SAVE_S * facts.is_guarded:
        return Action.END_HELD
    return Action.END_HELD if counts.idle_s >= max(facts.away_s, LONGEST_SAVE_S if is_saving else SAVE_S) else None
