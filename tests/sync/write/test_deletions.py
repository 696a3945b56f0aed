"""The trash, and the pause before a great many deletions."""

import os
import shutil
import time

import pytest

from jupyter_gpuext.sync import reasons
from jupyter_gpuext.sync.write import trash
from tests.support.pair import files, write


def test_the_trash_keeps_what_the_box_replaced_for_a_week(pair):
    for name in ("deleted", "overwritten", "log"):
        write(pair.laptop / name, f"old {name}")
    pair.flush()
    (pair.box / "deleted").unlink()
    write(pair.box / "overwritten", "new")
    write(pair.box / "log", "old log, and more")
    pair.flush()
    trash.empty_old(pair.trash)
    assert pair.trashed() == [b"old deleted", b"old overwritten"]
    (batch,) = pair.trash.glob("*/*")
    os.utime(batch, (0, time.time() - 8 * 86400))
    trash.empty_old(pair.trash)
    assert pair.trashed() == []


def test_past_its_cap_the_trash_drops_only_what_the_box_itself_made(pair, monkeypatch):
    monkeypatch.setattr(trash, "BOX_MADE_BYTES", 15)
    write(pair.laptop / "weights", "the laptop's own, and larger than the cap")
    pair.flush()
    for epoch in range(6):
        write(pair.box / "weights", f"epoch {epoch}")
        pair.flush()
        if epoch == 3:
            pair.restart_hub()
    assert pair.trashed() == [b"epoch 3", b"epoch 4", b"the laptop's own, and larger than the cap"]


def test_a_file_stays_if_the_trash_cannot_take_it(pair):
    pair.flush()
    write(pair.trash, "a file where the trash should be")
    write(pair.box / "anchor", "new")
    pair.flush()
    assert files(pair.laptop) == {"anchor": "anchor"} and "trash cannot take" in pair.engine.left_behind["anchor"]


@pytest.fixture
def data(pair):
    for n in range(30):
        write(pair.laptop / f"data/{n}", f"image {n}")
    pair.flush()
    return files(pair.laptop)


@pytest.mark.parametrize("follow_box", [True, False])
def test_a_mass_deletion_waits_for_a_decision_while_the_rest_goes_on(pair, data, follow_box):
    shutil.rmtree(pair.box / "data")
    write(pair.box / "result", "result")
    pair.flush()
    pair.restart_hub()
    pair.flush()
    assert files(pair.laptop) == data | {"result": "result"} and not (pair.box / "data").exists()
    assert set(pair.engine.skipped.values()) == {reasons.DELETION_PAUSED} and not pair.engine.left_behind

    pair.run(pair.engine.settle_deletions(pair.engine.mass_deletion.held, follow_box=follow_box))
    pair.flush()
    assert pair.is_level() and not pair.engine.skipped
    assert (len(files(pair.laptop)), len(pair.trashed())) == ((2, 30) if follow_box else (32, 0))


def test_a_mass_deletion_that_is_seen_in_parts(pair, data, monkeypatch):
    monkeypatch.setattr("jupyter_gpuext.sync.plan.mass_deletion.MEMORY_S", 1000)
    for n in range(30):
        (pair.box / f"data/{n}").unlink()
        pair.flush()
    assert len(pair.engine.mass_deletion.held) == 11 and len(pair.trashed()) == 19


@pytest.mark.parametrize(("maker", "held"), [("box", 0), ("laptop", 30)])
def test_checkpoints_of_an_earlier_box_are_replaced_without_a_question(pair, maker, held):
    for n in range(30):
        write(getattr(pair, maker) / f"out/step-1/{n}", f"shard {n}")
    pair.flush()
    for box_id in ("second", "third"):
        shutil.rmtree(pair.box)
        pair.box_id = box_id
        pair.restart_box()
        pair.restart_hub()
        pair.flush()
    write(pair.box / "out/step-2/0", "newer")
    shutil.rmtree(pair.box / "out/step-1")
    pair.flush()
    assert len([path for path in pair.engine.mass_deletion.held if path.startswith("out/step-1/")]) == held
    assert len(pair.trashed()) == 30 - held


def test_the_laptops_own_mass_deletion_needs_no_consent(pair, data):
    shutil.rmtree(pair.laptop / "data")
    pair.before_cell()
    assert os.listdir(pair.box) == ["anchor"]


@pytest.mark.parametrize("size", [20, 600_000])
def test_a_file_that_the_box_only_added_to_still_counts_as_the_laptops(pair, monkeypatch, size):
    monkeypatch.setattr(trash, "BOX_MADE_BYTES", 15)
    mine = b"m" * size
    for side, data in ((pair.laptop, mine), (pair.box, mine + b"+"), (pair.box, mine + b"++")):
        write(side / "labels", data)
        pair.flush()
    for epoch in range(5):
        write(pair.box / "labels", f"epoch {epoch}")
        pair.flush()
    assert pair.trashed() == [b"epoch 2", b"epoch 3", mine + b"++"]
