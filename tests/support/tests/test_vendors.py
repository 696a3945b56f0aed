"""The habits of single clouds that a client has to survive."""

import httpx
import pytest

from tests.support.clouds.customers import PUBLIC_KEY, answers, ssh
from tests.support.waiting import until


@pytest.mark.parametrize(
    ("name", "path", "id", "key"),
    [
        ("vast", "/api/v0/instances/", "$CONTAINER_ID", "$CONTAINER_API_KEY"),
        ("runpod", "/pods/", "$RUNPOD_POD_ID", "$RUNPOD_API_KEY"),
    ],
)
def test_a_container_can_release_itself_and_no_other(customer_of, name, path, id, key):
    customer = customer_of(name)
    cloud = customer.cloud
    cloud.fast_clock = True
    other = cloud.add_foreign("theirs")
    delete = f'curl -s -X DELETE -H "Authorization: Bearer {key}" {cloud.url}{path}'
    customer.create(f"sleep 100; {delete}{other.id}; {delete}{id}")
    until(lambda: not cloud.live(), 20)
    assert other.state == "running"
    assert [request.account_key for request in cloud.requests if request.op == "destroy"] == [False, False]


def test_a_losing_bid_at_vast_leaves_a_stopped_instance(customer_of):
    customer = customer_of("vast", spot=True)
    (offer,) = customer.offers(type="bid")
    reply = customer.call("PUT", f"/api/v0/asks/{offer['id']}/", {"image": "ubuntu", "price": offer["min_bid"] - 0.1})
    assert reply["success"] is False
    assert [(each.id, each.state) for each in customer.cloud.leftovers()] == [(reply["new_contract"], "stopped")]


def test_an_outbid_instance_at_vast_keeps_its_disk_and_can_come_back(customer_of):
    customer = customer_of("vast", spot=True)
    id = customer.create(price=2.5)
    address, (instance,) = customer.reach(id), customer.cloud.instances
    ssh(address, "echo kept >file")
    customer.cloud.preempt(instance)
    assert (instance.spot, instance.state, answers(address)) == (True, "stopped", False)
    customer.cloud.resume(instance)
    assert ssh(customer.reach(id), "cat file").stdout == "kept\n"


def test_runpod_refuses_the_user_agent_of_urllib(customer_of):
    response = customer_of("runpod").http.get("/pods", headers={"User-Agent": "Python-urllib/3.11"})
    assert (response.status_code, response.text) == (403, "error code: 1010")


def test_a_pod_has_no_sshd_without_its_start_script_and_restarts_when_its_command_ends(customer_of):
    customer = customer_of("runpod")
    id = customer.create(args="sh -c 'while [ ! -e end ]; do sleep 0.01; done'")
    address, (instance,) = until(lambda: customer.address(id)), customer.cloud.instances
    with pytest.raises(ConnectionRefusedError):
        ssh(address, "true")
    (instance.home / "end").touch()
    until(lambda: instance.boots == 2)


@pytest.mark.parametrize(
    ("name", "spot", "state"),
    [("lambda", False, "running"), ("paperspace", False, "stopped"), ("shadeform", True, "gone")],
)
def test_powering_off_from_inside_does_what_the_cloud_does(customer_of, name, spot, state):
    customer = customer_of(name, spot=spot)
    address = customer.reach(customer.create(**{"rental_type": "spot"} if spot else {}))
    ssh(address, "sudo -n poweroff")
    (instance,) = customer.cloud.instances
    until(lambda: instance.phase != "running")
    assert (instance.state, answers(address)) == (state, False)


def test_paperspace_shuts_down_on_its_timer(customer_of):
    customer = customer_of("paperspace")
    customer.create(autoShutdownEnabled=True, autoShutdownTimeout=1)
    (instance,) = customer.cloud.instances
    until(lambda: instance.state == "running")
    instance.since -= 3600
    until(lambda: instance.state == "stopped")
    assert customer.cloud.count("stop") == 0


def test_creates_that_fail_late(customer_of):
    paperspace, shadeform = customer_of("paperspace", gone="late"), customer_of("shadeform", gone="late")
    paperspace.create()
    id = shadeform.create()
    until(lambda: paperspace.event()["state"] == "error")
    until(lambda: shadeform.call("GET", f"/instances/{id}/info")["status"] == "error")
    assert len(paperspace.cloud.live()) == len(shadeform.cloud.live()) == 1


def test_thunder_gives_a_freed_identifier_to_the_next_instance(customer_of):
    customer = customer_of("thunder")
    first, second = customer.create(), customer.create()
    customer.destroy(first)
    until(lambda: customer.ids() == [second])
    assert customer.create() == first == "0"


def test_shadeform_keeps_a_key_until_its_deadline_has_deleted_the_instance(customer_of):
    customer = customer_of("shadeform")
    id = customer.create(auto_delete={"date_threshold": "2999-01-01T00:00:00Z"})
    customer.reach(id)
    with pytest.raises(httpx.HTTPStatusError, match="409"):
        customer.tidy()
    customer.call("POST", f"/instances/{id}/update", {"auto_delete": {"date_threshold": "2001-01-01T00:00:00.5+02:00"}})
    until(lambda: customer.call("GET", f"/instances/{id}/info")["status"] == "deleted")
    customer.tidy()
    assert customer.cloud.leftovers() == []


def test_an_account_key_at_vast_opens_later_boxes_until_it_is_deleted(customer_of):
    customer = customer_of("vast")
    key = customer.call("POST", "/api/v0/ssh/", {"ssh_key": PUBLIC_KEY})["key"]
    body = {"image": "ubuntu", "runtype": "ssh_direct"}
    id = customer.call("PUT", f"/api/v0/asks/{customer.offers()[0]['id']}/", body)["new_contract"]
    customer.reach(id)
    customer.destroy(id)
    assert len(customer.call("GET", "/api/v0/ssh/")) == len(customer.cloud.leftovers()) == 1
    customer.call("DELETE", f"/api/v0/ssh/{key['id']}/")
    assert customer.cloud.leftovers() == []


def test_thunder_makes_up_a_key_when_given_none_and_takes_ours_later(customer_of):
    customer = customer_of("thunder")
    id = customer.create(public_key="", template=next(iter(customer.call("GET", "/v1/thunder-templates"))))
    address = until(lambda: customer.address(id))
    assert not answers(address)
    customer.call("POST", f"/v1/instances/{id}/add_key", {"public_key": PUBLIC_KEY})
    assert answers(address)


def test_optional_fields_read_back(customer_of):
    shadeform, paperspace = customer_of("shadeform"), customer_of("paperspace")
    limit, envs = {"spend_threshold": "3.14"}, [{"name": "A", "value": "1"}]
    id = shadeform.create(tags=["a"], envs=envs, auto_delete=limit, alert=limit)
    assert shadeform.call("GET", "/instances")["instances"][0]["tags"] == ["a"]
    shadeform.call("POST", f"/instances/{id}/update", {"alert": None})
    row = shadeform.call("GET", f"/instances/{id}/info")
    assert (row["tags"], row["envs"], row["auto_delete"], row.get("alert")) == (["a"], envs, limit, None)

    id = paperspace.create()
    assert paperspace.call("PUT", f"/machines/{id}", {"autoShutdownTimeout": 2})["data"]["autoShutdownTimeout"] == 2
    assert [each["name"] for each in paperspace.call("GET", "/machine-events", machineId=id)["items"]] == ["create"]
