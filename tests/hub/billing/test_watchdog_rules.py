"""When the hub ends a box, counted minute by minute."""

from dataclasses import replace

import pytest

from jupyter_gpuext.hub.billing.watchdog_rules import (
    Action,
    Counts,
    Facts,
    StartFacts,
    decide,
    decide_start,
    gives_up_on_copy,
)

MINUTE, HOUR, DAY = 60, 3600, 86400
WORKING = Facts(
    is_billed=True,
    can_keep_disk=True,
    is_guarded=True,
    answers=True,
    is_online=True,
    is_spent=False,
    is_idle=False,
    work_is_home=False,
    stop_loses_work=False,
    save_has_failed=False,
    stalled_s=0,
    away_s=DAY,
    upgrade_waits=False,
)
ENDS = {Action.END_AT_LIMIT, Action.END_IDLE, Action.END_HELD}
SILENT, NO_DISK, STALLED = {"answers": False}, {"can_keep_disk": False}, {"stalled_s": HOUR}
IDLE, SPENT, FAILED = {"is_idle": True}, {"is_spent": True}, {"save_has_failed": True}


def minutes_until_it_is_ended(facts):
    counts = Counts()
    for minutes in range(3 * DAY // MINUTE):
        if ENDS & set(decide(facts, counts)):
            return minutes
        counts = counts.after(MINUTE, facts)
    return None


@pytest.mark.parametrize(
    ("changes", "minutes"),
    [
        pytest.param({}, None, id="an endless cell, with the laptop on"),
        pytest.param(SPENT | SILENT, 10, id="silent at a limit"),
        pytest.param(SPENT | SILENT | NO_DISK | {"is_guarded": False}, 10, id="unguarded and silent at a limit"),
        pytest.param(SPENT | SILENT | {"is_online": False}, None, id="it is the laptop that is offline"),
        pytest.param(SPENT, 10, id="a slow save at a limit is cut short where the disk is kept"),
        pytest.param(SPENT | NO_DISK, 60, id="and has an hour where it is not"),
        pytest.param(SPENT | NO_DISK | STALLED, 10, id="unless it is stuck"),
        pytest.param(SPENT | NO_DISK | FAILED, 10, id="or fails"),
        pytest.param(IDLE | SILENT, 10, id="idle and silent"),
        pytest.param(IDLE | FAILED, 10, id="idle, and the save fails"),
        pytest.param(IDLE | FAILED | {"stop_loses_work": True}, 24 * 60, id="a stop would lose a variable"),
        pytest.param(IDLE | STALLED, 60, id="idle, and the save shows no progress"),
        pytest.param(IDLE, 24 * 60, id="idle, and the save never ends"),
        pytest.param(IDLE | SILENT | NO_DISK | {"work_is_home": True}, 10, id="nothing to lose"),
        pytest.param(IDLE | FAILED | NO_DISK, 24 * 60, id="work that only a running box holds is held for --away"),
        pytest.param(IDLE | FAILED | NO_DISK | {"away_s": None}, None, id="--away off"),
        pytest.param(SILENT | {"is_guarded": False}, 24 * 60, id="silent in the middle of a cell"),
        pytest.param(SILENT, 24 * 60 + 15, id="its guard goes first"),
        pytest.param(SILENT | {"upgrade_waits": True}, None, id="an endless cell that holds up an upgrade"),
        pytest.param(SPENT | SILENT | {"upgrade_waits": True}, 10, id="which a limit ends all the same"),
        pytest.param(IDLE | SPENT | SILENT | {"is_billed": False}, None, id="a host costs nothing"),
    ],
)
def test_when_a_box_is_ended_without_a_save(changes, minutes):
    assert minutes_until_it_is_ended(replace(WORKING, **changes)) == minutes


@pytest.mark.parametrize(
    ("counts", "is_spent", "guard_s", "gives_up"),
    [
        pytest.param(Counts(spent_s=HOUR), True, 0, False, id="not at the first failure, even at a limit"),
        pytest.param(Counts(10 * MINUTE, 0, 10 * MINUTE), True, 0, True, id="at a limit"),
        pytest.param(Counts(HOUR - 1, 0, 5 * HOUR), True, HOUR, False, id="a guard that is out of reach goes first"),
        pytest.param(Counts(silent_s=DAY), False, HOUR, False, id="also after --away"),
        pytest.param(Counts(silent_s=DAY + HOUR), False, HOUR, True, id="and then it is over"),
    ],
)
def test_when_a_box_whose_copy_fails_is_destroyed(counts, is_spent, guard_s, gives_up):
    assert gives_up_on_copy(counts, is_spent=is_spent, away_s=DAY, guard_s=guard_s) == gives_up


@pytest.mark.parametrize("due", [IDLE, SPENT])
def test_a_box_that_answers_is_saved_first(due):
    assert decide(replace(WORKING, **due), Counts()) == [Action.SLEEP]
    assert decide(WORKING, Counts()) == []


def test_an_answer_starts_the_count_anew():
    assert Counts(500, 500, 500).after(1, WORKING) == Counts()


def test_a_silence_is_news_before_anything_is_ended():
    assert Action.TELL_OF_SILENCE in decide(replace(WORKING, **SILENT), Counts(silent_s=2 * MINUTE))


@pytest.mark.parametrize(
    ("start", "action"),
    [
        (StartFacts(is_spent=True, is_billed=False, stalled_s=0, patience_s=None), Action.CALL_OFF_AT_LIMIT),
        (StartFacts(is_spent=False, is_billed=True, stalled_s=1200, patience_s=1200), Action.CALL_OFF_STALLED),
        (StartFacts(is_spent=False, is_billed=True, stalled_s=1199, patience_s=1200), None),
        (StartFacts(is_spent=False, is_billed=False, stalled_s=DAY, patience_s=1200), None),
    ],
)
def test_a_start_is_called_off_at_a_limit_or_when_it_stands_still_and_is_billed(start, action):
    assert decide_start(start) is action
