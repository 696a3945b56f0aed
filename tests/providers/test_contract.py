"""What every adapter must do. Each test runs against each simulated cloud."""

import asyncio
import contextlib
import json
import time
from dataclasses import replace
from decimal import Decimal

import psutil
import pytest

from jupyter_gpuext.model.errors import (
    AccessDenied,
    BadKey,
    BoxGone,
    BoxStopped,
    NoCapacity,
    NoCredit,
    ProviderError,
    Transient,
    UnknownOutcome,
    Unreachable,
)
from jupyter_gpuext.providers import cloud, first_stage, http, self_release
from jupyter_gpuext.providers.endpoints import Offline
from jupyter_gpuext.providers.keys import Key
from tests.clouds import Stock
from tests.support.waiting import until

from .bench import NAMES, only
from .damage import places

#: A command-line tool has its own key and address, retries by itself, and tells no kinds of failure apart.
BY_HTTP = NAMES
SPOT = ["vast", "shadeform", "aws"]
STOPPABLE = ["vast", "runpod", "paperspace", "aws"]


def test_offers_have_our_names_and_the_whole_machines_price(bench):
    bench.sim.stock(Stock("A100-80GB", "3.18"))
    bench.sim.stock(Stock("A100-80GB", "25.44", count=8))
    bench.sim.stock(Stock("A6000", "1.89"))
    extras = Decimal({"runpod": "0.0069", "paperspace": "0.0139", "aws": "0.0161"}.get(bench.name, 0))
    for target, count, price in (("A100", 1, "3.18"), ("A100:8", 8, "25.44")):
        (offer,) = (offer for offer in bench.offers(target) if offer.gpu_count == count)
        assert (offer.provider, offer.gpu.name, offer.gpu.memory_gb, offer.spot) == (bench.name, "A100", 80, False)
        assert offer.price_per_hour == Decimal(price) + extras
        assert (offer.as_of is None) == (bench.name not in ("paperspace", "aws", "command"))


def test_a_box_is_made_reached_listed_and_destroyed(bench):
    foreign = bench.sim.add_foreign("a colleague's")
    box = bench.rent()
    (instance,) = bench.sim.live()
    assert bench.sh(box, 'echo "$HOME"').output.strip() == str(instance.home)
    assert bench.labels() == [box.label]
    bench.restart()
    bench.release(box)
    assert (bench.sim.leftovers(), bench.labels(), foreign.state) == ([], [], "running")
    bench.release(box)
    assert (list((bench.root / "providers").rglob("*.json")), foreign.state) == ([], "running")


def test_a_box_gets_no_account_key(bench):
    bench.rent()
    secret = bench.sim.key.rpartition(":")[2]
    assert secret not in json.dumps(bench.sim.live()[0].asked, default=str) + str(bench.sim.live()[0].boot_script)
    if bench.can.self_release == "account key":
        assert not bench.sim.live()[0].box.processes("sh -s")
    assert secret not in repr(bench.access) + repr(bench.provider.rentals.all())


def test_lists_are_read_to_their_last_page(bench):
    bench.sim.page_size = 1
    for number in range(3):
        bench.sim.add_foreign(f"other {number}")
    boxes = [bench.rent(), bench.rent()]
    assert bench.labels() == sorted(box.label for box in boxes)
    bench.release(boxes[1])
    assert bench.labels() == [boxes[0].label]
    assert bench.sh(boxes[0], "true").status == 0


@only(*BY_HTTP)
def test_a_rate_limit_is_waited_out(bench):
    box = bench.box()
    bench.sim.fail("create", "rate_limit")
    bench.do("create", box)
    first, second = (request.time for request in bench.sim.requests if request.op == "create")
    assert second - first >= 0.99
    assert len(bench.sim.instances) == 1


@only(*BY_HTTP)
def test_a_rate_limit_just_after_the_create_costs_no_second_box(bench):
    def limit_the_next_call(reply):
        bench.sim.fail("any", "rate_limit")

    box = bench.box()
    bench.sim.mangle("create", limit_the_next_call)
    bench.do("create", box)
    _, limited, again = bench.sim.requests[[one.op for one in bench.sim.requests].index("create") :][:3]
    assert again.time - limited.time >= 0.99
    assert bench.sh(box, "echo in").output == "in\n" and len(bench.sim.instances) == 1
    bench.release(box)
    assert bench.sim.leftovers() == []


@only(*BY_HTTP)
@pytest.mark.parametrize("then", ["listed late", "rate_limit"])
def test_a_create_whose_answer_is_lost_is_found_and_not_sent_again(bench, then):
    box = bench.box()
    bench.sim.fail("create", "lost_answer")
    if then == "listed late":
        bench.sim.hidden_for = 2
    else:
        bench.sim.fail("list", then)
    bench.do("create", box)
    assert (bench.sim.count("create"), len(bench.sim.instances), bench.labels()) == (1, 1, [box.label])


@only(*BY_HTTP)
@pytest.mark.parametrize("fault", ["lost_request", "error"])
def test_a_create_that_may_have_been_lost_is_watched_for(bench, fault, monkeypatch):
    monkeypatch.setattr(cloud, "LOOK_UP_S", 0.1)
    box = bench.box()
    bench.sim.fail("create", fault)
    for method in ("create", "create", "destroy"):
        with pytest.raises(cloud.NeverListed):
            bench.do(method, box)
    assert bench.sim.count("create") == 1
    monkeypatch.setattr(cloud, "WATCH_S", 0)
    monkeypatch.setattr(cloud, "UNLISTED_S", 0)
    bench.release(box)
    assert bench.sim.leftovers() == []


@only(*BY_HTTP)
def test_a_box_that_turns_up_after_we_gave_up_is_destroyed(bench, monkeypatch):
    monkeypatch.setattr(cloud, "LOOK_UP_S", 0.1)
    box = bench.box()
    bench.sim.fail("create", "lost_answer")
    bench.sim.hidden_for = 1000
    with pytest.raises(cloud.NeverListed):
        bench.do("create", box)
    bench.sim.instances[0].hidden_for = 0
    bench.restart()
    bench.release(box)
    assert bench.sim.leftovers() == []


@pytest.mark.parametrize("gone", [False, True])
def test_a_create_that_is_cancelled_in_flight_can_be_released(bench, gone):
    box = bench.box(gone=gone)

    async def cancel_when_sent():
        creating = asyncio.ensure_future(bench.provider.create(box, bench.access))
        while not bench.provider.may_exist(box):
            await asyncio.sleep(0)
        creating.cancel()
        await asyncio.wait([creating])
        assert creating.cancelled()

    bench.wait(cancel_when_sent())
    assert len(bench.sim.instances) == 1 - gone
    bench.release(box)
    assert bench.sim.leftovers() == []


@pytest.mark.parametrize("fault", ["empty", "error_body", "error"])
def test_a_list_that_fails_never_means_gone(bench, fault):
    box = bench.rent()
    with bench.sim.lock:
        bench.sim.stop(bench.sim.live()[0])
    bench.sim.fail("list", fault, times=None)
    bench.sim.fail("destroy", "error", times=None)
    if bench.can.rents:  # only those are searched for strays
        with pytest.raises(ProviderError):
            bench.do("boxes")
    with pytest.raises(Unreachable):
        bench.sh(box, "true")
    with pytest.raises(ProviderError):
        bench.do("destroy", box)
    bench.sim.heal()
    bench.release(box)
    assert bench.sim.leftovers() == []


def test_a_delete_whose_answer_is_lost_is_confirmed(bench):
    box = bench.rent()
    bench.sim.fail("destroy", "lost_answer")
    bench.release(box)
    assert bench.sim.leftovers() == []


@only(*BY_HTTP)
def test_errors_name_the_next_move(bench):
    box = bench.box(gone=True)
    with pytest.raises(NoCapacity):
        bench.do("create", box)
    bench.sim.stocks[0].gone = False
    bench.sim.fail("create", "no_credit")
    with pytest.raises(NoCredit):
        bench.do("create", box)
    assert not bench.provider.may_exist(box)
    bench.release(box)
    assert bench.sim.leftovers() == []

    bench.do("check_key")
    bench.access = replace(bench.access, only_keys=(Key("AKIAWRONG:hunter2hunter2", "a test"),))
    with pytest.raises(BadKey, match=f"gpuext login {bench.name}") as refusal:
        bench.do("check_key")
    assert "hunter2" not in str(refusal.value)


@only("vast", "paperspace", "shadeform")
def test_a_create_that_fails_after_it_was_accepted(bench):
    bench.configure(spot="true")
    box = bench.box(gone="late", spot=bench.name == "vast")
    with pytest.raises(NoCapacity):
        bench.do("create", box)
    assert bench.sim.live()
    bench.release(box)
    assert bench.sim.leftovers() == []


def test_a_box_that_refuses_our_key_is_tried_to_a_deadline(bench, monkeypatch):
    monkeypatch.setattr(cloud, "LOGIN_S", 0.3)
    box = bench.box(boot="refuses_key")
    with pytest.raises(Unreachable, match="refuses the key"):
        bench.do("create", box)
    bench.release(box)
    assert bench.sim.leftovers() == []


@only(*STOPPABLE)
def test_stop_and_start(bench):
    box = bench.rent()
    bench.sh(box, "touch kept")
    bench.do("stop", box)
    assert bench.sim.live()[0].state == "stopped"
    with pytest.raises(BoxStopped):
        bench.sh(box, "true")
    bench.do("stop", box)
    bench.do("start", box)
    assert (bench.sh(box, "test -e kept").status == 0) == bench.can.can_keep_disk(spot=False)
    bench.do("stop", box)
    bench.release(box)
    assert bench.sim.leftovers() == []


def test_capabilities_match_the_tests_that_they_get(bench):
    assert (bench.can.spot, bench.can.can_stop) == (bench.name in SPOT, bench.name in STOPPABLE)


@only(*SPOT)
def test_spot_is_rented_as_spot_and_its_loss_is_noticed(bench):
    bench.configure(spot="true")
    box = bench.rent(spot=True)
    (instance,) = bench.sim.live()
    assert instance.spot
    bench.sim.preempt(instance)
    until(lambda: instance.phase in ("stopped", "gone"))
    with pytest.raises(BoxGone) as loss:
        bench.sh(box, "true")
    assert isinstance(loss.value, BoxStopped) == bench.can.can_keep_disk(spot=True)
    bench.release(box)
    assert bench.sim.leftovers() == []


def test_a_changed_host_key_is_refused(bench):
    boxes = bench.rent(), bench.rent()
    first, second = (bench.provider.rentals.find(box.id) for box in boxes)
    bench.provider.rentals.save(replace(first, host_key=second.host_key))
    with pytest.raises(AccessDenied, match="host key"):
        bench.sh(boxes[0], "true")


def test_a_box_is_released_with_the_key_and_endpoint_that_rented_it(bench):
    box = bench.rent()
    bench.environ |= dict.fromkeys(bench.sim.key_env, "AKIAOTHER")
    bench.environ[f"GPUEXT_{bench.name.upper()}_URL"] = "http://127.0.0.1:1"
    bench.release(box)
    assert bench.sim.leftovers() == []


@only("vast")
def test_another_accounts_list_does_not_confirm_a_release(bench, monkeypatch):
    box = bench.rent()
    rental = bench.provider.rentals.find(box.id)
    bench.provider.rentals.save(replace(rental, key=None, key_fingerprint="lost", instance="999999", label="gone"))
    with pytest.raises(BadKey, match="another key"):
        bench.do("destroy", box)


@only("vast", "runpod", "lambda", "paperspace", "shadeform", "aws", "command")
def test_a_box_is_found_by_its_label_when_our_files_are_lost(bench):
    box = bench.rent()
    bench.provider.rentals.remove(bench.provider.rentals.find(box.id))
    bench.release(box)
    assert bench.sim.leftovers() == []


@only("vast")
def test_a_release_that_was_accepted_for_a_wrong_id_is_sent_again_for_the_right_one(bench, monkeypatch):
    box, terminate = bench.rent(), bench.provider.terminate
    bench.provider.rentals.save(replace(bench.provider.rentals.find(box.id), instance="999999"))

    async def accepts_any_id(account, instance):
        with contextlib.suppress(http.Missing):
            await terminate(account, instance)

    monkeypatch.setattr(bench.provider, "terminate", accepts_any_id)
    bench.do("destroy", box)
    assert bench.sim.live() == []


@only("vast", "runpod", "lambda", "paperspace", "shadeform")
def test_a_box_that_was_renamed_in_the_console_is_still_ours(bench):
    box = bench.rent()
    bench.sim.live()[0].label = "my experiment"
    bench.sim.live()[0].asked["name"] = "my experiment"
    bench.release(box)
    assert bench.sim.live() == []


@only("thunder")
def test_a_machine_that_cannot_be_told_from_the_users_own_is_left_and_named(bench, monkeypatch):
    monkeypatch.setattr(cloud, "LOOK_UP_S", 0.1)
    bench.sim.echo_keys = None
    bench.sim.add_foreign("older")
    box = bench.box()
    bench.sim.fail("create", "lost_answer")
    for method in ("create", "destroy"):
        with pytest.raises(UnknownOutcome, match="may be ours") as doubt:
            bench.do(method, box)
        assert not isinstance(doubt.value, cloud.NeverListed)
    assert bench.sim.count("destroy") == 0


@only(*BY_HTTP)
def test_offline_allows_only_loopback(bench, monkeypatch):
    monkeypatch.setattr("socket.getaddrinfo", lambda *_, **__: pytest.fail("it went out"))
    del bench.environ[f"GPUEXT_{bench.name.upper()}_URL"]
    with pytest.raises(Offline):
        bench.do("check_key")


@only(*BY_HTTP)
def test_an_api_that_is_down_is_transient(bench):
    bench.sim.close()
    with pytest.raises(Transient, match="Check your network"):
        bench.do("check_key")


@only("vast", "runpod", "lambda", "thunder", "shadeform")
def test_a_null_missing_or_odd_field_costs_at_most_its_row(bench, monkeypatch):
    for gpu in ("A6000", "H100"):
        bench.sim.stock(Stock(gpu, "2.00"))
    replies, real = {}, http.Api.once

    async def record(api, method, path, body=None, query=None):
        key = path, json.dumps(query)
        if key not in replies:
            replies[key] = await real(api, method, path, body, query)
        return replies[key]

    monkeypatch.setattr(http.Api, "once", record)
    assert len(bench.offers("any")) == 2
    for key, reply in dict(replies).items():
        for *parents, last in (path for path in places(reply) if len(path) > 1):
            for odd in ("missing", None, "x", -1, [], {"new": 1}, float("nan")):
                node = replies[key] = json.loads(json.dumps(reply))
                for step in parents:
                    node = node[step]
                node.pop(last) if odd == "missing" else node.__setitem__(last, odd)
                offers = bench.offers("any")
                assert offers and all(offer.is_sound and offer.id and str(offer) for offer in offers), (last, odd)
        replies[key] = reply


def guarded(bench):
    """With the opt-in, for the providers that need it."""
    bench.is_guarded = True
    key = replace(bench.do("key"), is_shared=True)
    bench.access = replace(bench.access, only_keys=(key,))


def test_a_box_that_no_hub_claims_ends_itself(bench):
    guarded(bench)
    bench.sim.fast_clock = True
    foreign = bench.sim.add_foreign("a colleague's")
    with contextlib.suppress(NoCapacity):  # on this clock it may end before we are in
        bench.rent()
    until(lambda: not bench.sim.live())
    assert foreign.state == "running"
    if bench.can.self_release != "account key":
        assert not any(request.account_key for request in bench.sim.requests if request.op == "destroy")


class Guard:
    """The first stage on a box, with its clock in our hands."""

    def __init__(self, instance):
        self._process = until(lambda: instance.box.processes("sleep 10"))[0].parent()

    @property
    def has_ended(self):
        with contextlib.suppress(psutil.NoSuchProcess):
            return self._process.status() == psutil.STATUS_ZOMBIE
        return True

    def tick(self):
        def end_nap():
            with contextlib.suppress(psutil.Error):
                for child in self._process.children():
                    if child.name() == "sleep" and " ".join(child.cmdline()).endswith("sleep 10"):
                        child.kill()
                        return True
            return self.has_ended

        until(end_nap)


def test_a_box_that_is_claimed_stays(bench):
    guarded(bench)
    box = bench.rent()
    guard = Guard(bench.sim.live()[0])
    bench.sh(box, first_stage.claim(box.label))
    guard.tick()
    until(lambda: guard.has_ended)
    assert bench.sh(box, "true").status == 0


@only("lambda")
def test_a_lease_that_is_renewed_holds_the_guard_off(bench, monkeypatch):
    monkeypatch.setattr(cloud, "patience_s", lambda _: 50)
    guarded(bench)
    box = bench.rent()
    guard = Guard(bench.sim.live()[0])
    for serial in range(4):
        bench.sh(box, first_stage.renew(box.label, serial))
        for _ in range(4):
            guard.tick()
    assert bench.sim.key not in bench.sim.live()[0].box.command_lines()
    assert bench.sim.count("destroy") == 0
    for _ in range(2):
        guard.tick()
    until(lambda: not bench.sim.live())


@only("shadeform")
def test_the_guard_does_without_curl(bench, monkeypatch):
    monkeypatch.setattr(self_release, "_HELPERS", self_release._HELPERS.replace("curl", "no-such-program"))
    test_a_box_that_no_hub_claims_ends_itself(bench)


@only("vast")
def test_the_first_stage_fits_and_outlasts_a_failing_api(bench):
    bench.sim.fast_clock = True
    bench.sim.fail("destroy", "error", times=2)
    started = time.monotonic()
    with contextlib.suppress(NoCapacity):
        bench.rent()
    assert len(bench.sim.instances[0].boot_script) < 2048
    until(lambda: not bench.sim.live())
    assert bench.sim.count("destroy") == 3
    assert time.monotonic() - started > first_stage.MARGIN_S / 1000
