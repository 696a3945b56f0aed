"""A cloud of the bridge, as a user meets it."""

import sys

import pytest

from tests.support.waiting import PATIENCE_S, until

pytestmark = [pytest.mark.slow, pytest.mark.timeout(900)]


def test_from_login_to_down(user, cloud):
    assert "gpuext login fluidstack" in user.cli("doctor").stdout and not cloud.requests
    assert "Its boxes hold it" in user.cli("login", "fluidstack", "--share-key").stdout
    (offer,) = user.json("offers", "H100", "--provider", "fluidstack")
    assert (offer["price_per_hour"], offer["live"]) == (2.5139, False)

    kernel = user.kernel()
    attached = kernel.finish(kernel.start("%gpu attach H100 --provider fluidstack --yes"), 3 * PATIENCE_S)
    assert attached.status == "ok", attached.reply
    kernel.run("import os; open('made.txt', 'w').write(os.environ['GPUEXT_BOX'])")
    session = user.session()
    assert (user.folder / "made.txt").read_text() == session.box_id
    assert (session.guard.state, session.guard.ways) == ("armed", ["destroy"])
    kernel.run("%gpu down")
    assert len(cloud.instances) == 1 and not cloud.live()


def test_with_the_laptop_away_the_guard_has_skypilot_end_the_box(user, cloud):
    user.cli("login", "fluidstack", "--share-key")
    kernel = user.kernel()
    kernel.finish(kernel.start("%gpu attach H100 --provider fluidstack --yes"), 3 * PATIENCE_S)
    until(lambda: user.session().guard.work_is_home)
    user.cli("set", "--idle", "15s")
    kernel.kill_tree()
    user.kill_hub()
    assert cloud.live()
    until(lambda: not cloud.live(), 3 * PATIENCE_S)
    assert not user.hubs()


def test_a_failed_login_says_why_and_stores_nothing(user, cloud):
    (user.user_home / ".fluidstack" / "api_key").write_text("not-a-key")
    assert "Invalid FluidStack API key format" in user.refused("login", "fluidstack")
    said = user.refused("login", "fluidstack", GPUEXT_SKYPILOT_PYTHON=sys.executable)
    assert "it has no SkyPilot" in said and "skypilot[fluidstack]==" in said
    assert "GPUEXT_OFFLINE" in user.refused("login", "gcp")
    assert not (user.home.state / "keys.json").exists()


@pytest.mark.index
def test_login_installs_skypilot_apart(user):
    del user.env["GPUEXT_SKYPILOT_PYTHON"]
    login = user.spawn("login", "fluidstack")
    assert "can be rented from now" in "".join(login.communicate("", timeout=800))
    assert list(user.home.state.glob("providers/fluidstack/skypilot-*/bin/sky"))
    assert user.json("offers", "--provider", "fluidstack")
