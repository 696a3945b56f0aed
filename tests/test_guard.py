"""The hub and the notebooks are killed for good, and each provider's own books say when the bill ended."""

import time

import pytest

from tests.support.harness import NAMES
from tests.support.waiting import until

from .support.rentals import OWN_WAY, new_rentals

IDLE_S, PROMISE_S = 10, 60


@pytest.fixture(scope="module")
def abandoned(namespaces, tmp_path_factory):
    with new_rentals(tmp_path_factory.mktemp("guard")) as rentals:
        rentals.attach({name: name for name in NAMES})
        rentals.command_lines = "\n".join(one.box.command_lines() for one in rentals.instances.values())
        for name in NAMES:
            rentals.wait_until_safe(name)
        for kernel in rentals.kernels.values():  # first, as it may take longer than the idle time
            kernel.kill_tree()
        rentals.idle_since = time.monotonic()
        for name in NAMES:
            rentals.set(name, idle=f"{IDLE_S}s")
        rentals.laptop.kill_hub()
        assert {one.state for one in rentals.instances.values()} == {"running"}
        yield rentals


@pytest.mark.parametrize("name", NAMES)
def test_an_idle_box_ends_its_own_bill(abandoned, name):
    instance, cloud = abandoned.instances[name], abandoned.clouds[name]
    until(lambda: instance.state != "running", IDLE_S + PROMISE_S)
    ended_at = next(began for phase, began in instance.history if phase in ("stopping", "deleting"))
    print(f"{name} billed for {ended_at - abandoned.idle_since:.0f} s of idleness")
    assert IDLE_S <= ended_at - abandoned.idle_since <= IDLE_S + PROMISE_S
    assert instance.state == ("stopped" if name == "aws" else "gone"), "powering off is all that an AWS box can do"
    assert not abandoned.laptop.hubs()
    assert cloud.key not in abandoned.command_lines and instance.key not in abandoned.command_lines
    if name in OWN_WAY:
        assert not any(request.account_key for request in cloud.requests if request.op in ("stop", "destroy"))


def test_a_later_hub_closes_the_books_at_the_time_that_the_guards_did(abandoned):
    laptop, instances = abandoned.laptop, abandoned.instances
    until(lambda: all(one.state != "running" for one in instances.values()), IDLE_S + PROMISE_S)
    until(lambda: {one["state"] for one in laptop.json("status")} == {"asleep"})
    laptop.cli("down", "--all")
    assert not any(cloud.live() for cloud in abandoned.clouds)
    estimates = {row["provider"]: row for row in laptop.json("cost")["by_provider"]}
    for name in instances:
        assert estimates[name]["saved_by_sleep"] > 0, f"{name} is counted as billed until it was found"
        assert estimates[name]["billing_step_seconds"] == abandoned.clouds[name].billing_step_s
    assert estimates["paperspace"]["compute"] == pytest.approx(
        abandoned.clouds["paperspace"].billed(instances["paperspace"])[0], rel=0.01
    )
