import os

import asyncssh
import pytest

from jupyter_gpuext.system import is_alive
from tests.support.clouds.customers import ssh
from tests.support.waiting import until


def test_a_box_relays_streams_and_status_and_shows_no_boot_variables(customer_of):
    customer = customer_of("vast")
    address = customer.reach(customer.create())
    result = ssh(address, 'cat; echo "[$CONTAINER_API_KEY]" >&2; exit 3', input="x" * 3_000_000)
    assert (len(result.stdout), result.stderr, result.exit_status) == (3_000_000, "[]\n", 3)


def test_a_box_admits_only_its_login_with_an_authorised_key(customer_of):
    customer = customer_of("lambda")
    address = customer.reach(customer.create())
    with pytest.raises(asyncssh.PermissionDenied):
        ssh(address, "true", key=asyncssh.generate_private_key("ssh-ed25519"))
    with pytest.raises(asyncssh.PermissionDenied):
        ssh(("root", *address[1:]), "true")
    customer.cloud.stocks[0].boot = "refuses_key"
    with pytest.raises(asyncssh.PermissionDenied):
        ssh(address, "true")


def test_a_box_that_never_boots_stays_booting_while_a_later_one_runs(customer_of):
    customer = customer_of("vast", boot="never")
    customer.create()
    later = customer_of("thunder")
    later.reach(later.create())
    assert customer.cloud.instances[0].state == "booting"


def test_destroying_a_box_ends_processes_that_left_their_session(customer_of):
    customer = customer_of("thunder")
    id = customer.create()
    detach = "setsid {} sleep 600 >/dev/null 2>&1 </dev/null &"
    ssh(customer.reach(id), detach.format("env -i") + " cd /;" + detach.format(""))
    box = customer.cloud.instances[0].box
    until(lambda: [process.name() for process in box.processes("sleep 600")] == ["sleep", "sleep"])
    pids = [process.pid for process in box.processes("sleep 600")]
    customer.destroy(id)
    until(lambda: not any(map(is_alive, pids)), 5)
    assert not box.folder.exists()


def test_children_of_a_shadeform_script_end_with_it(customer_of):
    customer = customer_of("shadeform")
    address = customer.reach(customer.create("setsid sleep 600 & until [ -e /tmp/end ]; do sleep 0.01; done"))
    (instance,) = customer.cloud.instances
    child = until(lambda: instance.box.processes("sleep 600"))[0]
    ssh(address, "touch /tmp/end")
    until(lambda: not is_alive(child.pid), 5)
    assert instance.state == "running"


@pytest.mark.parametrize(("name", "login"), [("vast", "root"), ("lambda", "ubuntu")])
def test_a_box_has_its_own_disk_and_processes_and_a_link_that_counts(customer_of, tmp_path, name, login):
    customer, note = customer_of(name), f"/var/tmp/{tmp_path.name}"
    address = customer.reach(customer.create(f'echo "$(whoami) $HOME" >{note}'))
    box = customer.cloud.instances[0].box
    assert until(lambda: box.path(note).exists() and box.path(note).read_text()) == "root /root\n"
    assert not os.path.exists(note)
    seen = ssh(address, f"whoami; ls -d {tmp_path} {__file__}; cat /proc/[0-9]*/comm | grep -i 'py'; cat {note}")
    assert seen.stdout == f"{login}\nroot /root\n"
    assert ssh(address, "poweroff").exit_status == 1, "a container cannot, and a VM's user needs sudo"

    before = box.link.bytes_passed
    assert len(ssh(address, "base64 -w0 /dev/urandom | head -c 1000000").stdout) == 1_000_000
    assert 700_000 < box.link.bytes_passed - before < 1_100_000


@pytest.mark.parametrize(
    ("really", "command", "status", "shown"),
    [
        ({"cuda": "12.2"}, "nvidia-smi", 0, "CUDA Version: 12.2"),
        ({"gpu": "L4", "count": 2}, "nvidia-smi --query-gpu=name --format=csv,noheader", 0, "NVIDIA L4\nNVIDIA L4\n"),
        ({"driver": "broken"}, "nvidia-smi", 9, "couldn't communicate"),
        ({"gpu": "MI300X"}, "nvidia-smi || rocm-smi --showproductname", 0, "AMD Instinct MI300X"),
        ({"disk_gb": 1}, "df -Pk .", 0, " 104857600 103809024 1048576 99% "),
        ({}, 'test "$(getent passwd ubuntu | cut -d: -f6)" = "$HOME" && echo same', 0, "same"),
        ({}, "sudo apt-get update -qq && sudo apt-get -o A=b install -y jq && apt-mark showmanual", 0, "git\njq\n"),
        ({}, "sudo apt-get install -y jq no-such-thing 2>&1 || apt-mark showmanual | grep jq", 1, "Unable to locate"),
        ({}, "apt-get install -y jq 2>&1", 100, "Permission denied"),
        ({}, "sudo dnf install -y curl 2>&1", 1, "not available"),
        ({}, "sudo mkfs.ext4 ./not-its-disk 2>&1", 4, "no such device"),
    ],
)
def test_the_tools_of_a_box(customer_of, really, command, status, shown):
    customer = customer_of("thunder", really=really)
    result = ssh(customer.reach(customer.create()), command)
    assert result.exit_status == status and shown in result.stdout


def test_a_running_box_reports_the_load_that_a_test_sets(customer_of):
    customer = customer_of("thunder", really={"gpu": "L4"})
    address = customer.reach(customer.create())
    customer.cloud.instances[0].box.report(utilization=87, memory_used=1234)
    query = "nvidia-smi --query-gpu=utilization.gpu,memory.used,memory.total,name --format=csv,noheader,nounits"
    assert ssh(address, query).stdout == "87, 1234, 23034, NVIDIA L4\n"
