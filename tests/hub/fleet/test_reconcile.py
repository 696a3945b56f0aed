"""The ledger against the providers' own lists."""

import shutil

from tests.support.clouds import Stock
from tests.support.waiting import until


def lose_ledger(laptop):
    laptop.kill_hub()
    for path in laptop.home.state.glob("ledger.sqlite*"):
        path.unlink()


def test_with_a_lost_ledger_a_session_is_taken_up_with_its_work(clouds, renter, tmp_path):
    clouds["vast"].stock(Stock("H100", "2.00"))
    renter.cli("attach", "H100", "--name", "mine")
    clouds["vast"].live()[0].box.path(renter.box_folder() / "result.txt").write_text("from the box")
    box_id = renter.session().box_id
    lose_ledger(renter)
    assert [(one["name"], one["box_id"]) for one in renter.json("status", "--all")] == [("mine", box_id)]
    renter.cli("down", "--all")
    assert clouds.leftovers() == [] and (renter.folder / "result.txt").read_text() == "from the box"


def test_with_all_state_lost_our_strays_are_found_and_nobody_elses_are_touched(clouds, renter):
    vast = clouds["vast"]
    vast.stock(Stock("H100", "2.00"))
    others = [vast.add_foreign(label) for label in ("somebody's", "gpuext-ffffffff-vast-0000000a")]
    renter.cli("attach", "H100")
    (ours,), box_id = vast.live(), renter.session().box_id
    lose_ledger(renter)
    for folder in ("ledger-copies", "sessions", "providers"):
        shutil.rmtree(renter.home.state / folder)

    vast.fail("list", "error_body", times=None)
    assert "Vast.ai could not be checked" in renter.cli("status", "--all").stderr
    vast.heal()
    done = renter.cli("status", "--all")
    assert "another laptop and left alone: gpuext-ffffffff-vast-0000000a" in done.stderr
    assert "somebody" not in done.stderr and f"`down {box_id}` destroys it" in done.stdout
    assert ours.state == "running", "a stray may hold work, so it goes only on the user's word"
    renter.cli("down", "--all")
    assert (ours.state, [one.state for one in others]) == ("gone", ["running", "running"])
    assert renter.json("status") == []


def test_a_kept_disk_that_starts_by_itself_or_is_deleted_is_noticed(clouds, renter):
    vast = clouds["vast"]
    vast.stock(Stock("H100", "2.00"))
    renter.cli("attach", "H100", "--keep-disk", "1h")
    renter.cli("sleep")
    (instance,) = vast.live()
    vast.start(instance)
    until(lambda: instance.state == "running")
    renter.cli("status", "--all")
    assert instance.state == "stopped"
    vast.destroy(instance)
    until(lambda: instance.phase == "gone")
    assert renter.json("status", "--all")[0]["stopped"] == [] and renter.json("cost")["billed_now"] == []
