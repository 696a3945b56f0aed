"""The states of a session and of a box, and the transitions between them."""

from __future__ import annotations

from enum import Enum


class State(str, Enum):
    """The state of a session."""

    STARTING = "starting"
    READY = "ready"
    BUSY = "busy"
    RECONNECTING = "reconnecting"
    RECOVERING = "recovering"
    RELEASING = "releasing"
    ASLEEP = "asleep"
    ENDED = "ended"
    FAILED = "failed"


class Trigger(str, Enum):
    """What moves a session from one state to another."""

    START = "a box is wanted"
    RECOVER = "a box is wanted in place of one that was lost"
    UP = "the box answers"
    GIVE_UP = "no box could be had"
    CELL_STARTED = "a cell started"
    CELL_ENDED = "the cell ended"
    LINK_LOST = "the link dropped"
    BOX_LOST = "the box vanished"
    RELEASE = "the work is safe, and the box is being released"
    SLEEP = "the session has no box"
    END = "the session was ended"


S = State
T = Trigger

# fmt: off
TRANSITIONS: dict[State, dict[Trigger, State]] = {
    S.STARTING:     {T.UP: S.READY, T.GIVE_UP: S.FAILED, T.SLEEP: S.ASLEEP},
    S.READY:        {T.CELL_STARTED: S.BUSY, T.LINK_LOST: S.RECONNECTING, T.RELEASE: S.RELEASING,
                     T.BOX_LOST: S.RECOVERING},
    S.BUSY:         {T.CELL_ENDED: S.READY, T.LINK_LOST: S.RECONNECTING, T.RELEASE: S.RELEASING,
                     T.BOX_LOST: S.RECOVERING},
    S.RECONNECTING: {T.UP: S.READY, T.BOX_LOST: S.RECOVERING, T.RELEASE: S.RELEASING},
    S.RECOVERING:   {T.UP: S.READY, T.GIVE_UP: S.FAILED, T.SLEEP: S.ASLEEP},
    S.RELEASING:    {T.SLEEP: S.ASLEEP},
    S.ASLEEP:       {T.START: S.STARTING, T.RECOVER: S.RECOVERING, T.END: S.ENDED},
    S.FAILED:       {T.START: S.STARTING, T.RECOVER: S.RECOVERING, T.END: S.ENDED},
    S.ENDED:        {T.START: S.STARTING},
}
# fmt: on

AWAKE = frozenset({S.READY, S.BUSY, S.RECONNECTING})
AT_REST = frozenset({S.ASLEEP, S.FAILED, S.ENDED})


def advance(state: State, trigger: Trigger) -> State:
    try:
        return TRANSITIONS[state][trigger]
    except KeyError:
        raise ValueError(f"no transition from {state.value} when {trigger.value}") from None


class BoxState(str, Enum):
    """The state of a box in the ledger, which is written before the provider is asked to act."""

    CREATING = "creating"
    STARTING = "starting"
    RUNNING = "running"
    STOPPING = "stopping"
    STOPPED = "stopped"
    DESTROYING = "destroying"
    DESTROYED = "destroyed"
