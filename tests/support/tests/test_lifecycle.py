"""What all the JSON clouds have in common. The fixture holds every exchange against the vendor's document."""

import httpx
import pytest

from tests.support.clouds.customers import CUSTOMERS, answers, ssh
from tests.support.waiting import until

every_cloud = pytest.mark.parametrize("name", CUSTOMERS)


@every_cloud
def test_a_box_is_rented_reached_and_given_back(customer_of, name):
    customer = customer_of(name)
    cloud = customer.cloud
    id = customer.create()
    address = customer.reach(id)
    (instance,) = cloud.live()
    assert (instance.label, instance.state, customer.ids()) == ("ours", "running", [id])
    shown = ssh(address, "pwd; nvidia-smi --query-gpu=name,memory.total --format=csv,noheader,nounits").stdout
    assert shown.splitlines() == [instance.box.sandbox.home, "NVIDIA H100 80GB HBM3, 81559"]

    customer.destroy(id)
    until(lambda: not customer.ids())
    customer.tidy()
    assert (instance.state, cloud.leftovers()) == ("gone", [])
    assert not instance.home.exists() and not answers(address)
    assert (cloud.count("create"), cloud.count("destroy")) == (1, 1)


@pytest.mark.parametrize(("name", "keeps_disk"), [("vast", True), ("runpod", False), ("paperspace", True)])
def test_a_stopped_box_keeps_its_host_key_with_its_disk_and_runs_its_script_again(
    customer_of, signals, name, keeps_disk
):
    customer, boots = customer_of(name), signals / "boots"
    id = customer.create(f"printf x >>{boots}")
    address = customer.reach(id)
    before = ssh(address, "touch kept")
    until(boots.exists)
    customer.power(id, on=False)
    until(lambda: customer.cloud.instances[0].phase == "stopped")
    assert not answers(address) and not customer.address(id)

    customer.power(id, on=True)
    after = ssh(customer.reach(id), "test -e kept")
    assert (after.exit_status == 0, after.host_key == before.host_key) == (keeps_disk, keeps_disk)
    until(lambda: boots.read_text() == "xx")


@every_cloud
def test_a_wrong_key_is_refused(customer_of, name):
    customer = customer_of(name)
    customer.cloud.key = "another"
    with pytest.raises(httpx.HTTPStatusError, match="401"):
        customer.ids()
    assert not customer.cloud.requests[-1].account_key


@pytest.mark.parametrize(
    ("name", "status"),
    [("vast", 410), ("runpod", 400), ("lambda", 400), ("paperspace", 400), ("thunder", 400), ("shadeform", 409)],
)
def test_stock_that_is_gone_is_listed_but_refused(customer_of, name, status):
    customer = customer_of(name, gone=True)
    assert customer.offers()
    with pytest.raises(httpx.HTTPStatusError, match=f"'{status} "):
        customer.create()
    assert customer.cloud.count("create") == 1 and customer.cloud.instances == []


@pytest.mark.parametrize(
    ("name", "fields"),
    [
        ("vast", {"onstart": "#" * 4049}),
        ("vast", {"runtype": "direct"}),
        ("vast", {"env": "-e A=1"}),
        ("runpod", {"terminateAfter": "2030-01-01"}),
        ("runpod", {"cloud": "secure"}),
        ("lambda", {"ssh_key_names": ["ours", "ours"]}),
        ("lambda", {"ssh_key_names": ["unknown"]}),
        ("lambda", {"tags": [{"key": "Upper", "value": ""}]}),
        ("paperspace", {"tags": []}),
        ("paperspace", {"diskSize": 120}),
        ("thunder", {"cpu_cores": 3}),
        ("thunder", {"gpu_type": "H100"}),
        ("shadeform", {"auto_delete": {"spend_threshold": 3.14}}),
        ("shadeform", {"rental_type": "spot"}),
    ],
)
def test_a_create_that_the_vendor_would_refuse_is_refused(customer_of, name, fields):
    customer = customer_of(name)
    with pytest.raises(httpx.HTTPStatusError, match="Client error"):
        customer.create(**fields)
    assert customer.cloud.count("create") == 1 and customer.cloud.instances == []


@pytest.mark.parametrize(
    ("name", "pages"), [(name, 3 if name in ("vast", "runpod", "paperspace") else 1) for name in CUSTOMERS]
)
def test_lists_page_where_the_vendor_does(customer_of, name, pages):
    customer = customer_of(name)
    customer.cloud.page_size = 2
    for number in range(5):
        customer.cloud.add_foreign(f"theirs-{number}")
    assert len(set(customer.ids())) == 5
    assert (customer.cloud.count("list"), customer.cloud.leftovers()) == (pages, [])
