import time
from concurrent.futures import ThreadPoolExecutor

import httpx
import pytest

from tests.support.clouds.customers import CUSTOMERS
from tests.support.waiting import until


@pytest.mark.parametrize("name", CUSTOMERS)
def test_refusals_come_as_often_as_asked(customer_of, name):
    customer = customer_of(name)
    customer.cloud.fail("list", "rate_limit", times=2)
    customer.cloud.fail("any", "error")
    for expected in ("429", "429", "Server error"):
        with pytest.raises(httpx.HTTPStatusError, match=expected):
            customer.ids()
    assert customer.ids() == []


@pytest.mark.parametrize(("how", "made"), [("lost_answer", 1), ("lost_request", 0)])
def test_a_dropped_create(customer_of, how, made):
    customer = customer_of("runpod")
    customer.cloud.fail("create", how)
    with pytest.raises(httpx.RemoteProtocolError):
        customer.create()
    assert len(customer.ids()) == made


def test_a_hanging_request_holds_up_no_other(customer_of):
    customer = customer_of("vast")
    customer.cloud.fail("list", "hang", times=None)
    with ThreadPoolExecutor() as pool:
        hanging = pool.submit(customer.ids)
        until(lambda: customer.cloud.count("list"))
        assert customer.offers() and not hanging.done()
        customer.cloud.heal()
        assert isinstance(hanging.exception(), httpx.RemoteProtocolError)
    assert customer.ids() == []


def test_delays_overlap(customer_of):
    customer = customer_of("vast")
    customer.cloud.delay_s, began = 0.3, time.monotonic()
    with ThreadPoolExecutor(10) as pool:
        assert all(pool.map(lambda _: customer.offers(), range(10)))
    assert 0.3 <= time.monotonic() - began < 3


def test_spoiled_replies_are_no_violations_and_leave_the_books_alone(customer_of):
    customer = customer_of("lambda")
    customer.create()
    customer.cloud.fail("keys", "empty")
    customer.cloud.fail("keys", "error_body")
    customer.cloud.mangle("keys", lambda reply: reply["data"][0].update(name=None))
    empty, error, mangled = (customer.call("GET", "/ssh-keys") for _ in range(3))
    assert (empty, [*error], mangled["data"][0]["name"]) == (None, ["error"], None)
    assert "lambda SSH key ours" in customer.cloud.leftovers()


def test_a_new_instance_can_be_missing_from_the_first_lists(customer_of):
    customer = customer_of("thunder")
    customer.cloud.hidden_for = 2
    id = customer.create()
    assert [customer.ids() for _ in range(3)] == [[], [], [id]]
