"""A cloud that is driven by the commands in `config.toml`. The contract's tests run against it too."""

import asyncio
import sys

import pytest

from jupyter_gpuext.model.errors import BadKey, NoCapacity, ProviderError, Transient, UsageError
from jupyter_gpuext.system import is_alive
from tests.support.clouds import Stock
from tests.support.command_table import command_table
from tests.support.harness import only
from tests.support.waiting import until


def configure(laptop, clouds, **changes):
    laptop.home.config_file.write_text(f"env = {sys.executable!r}\n" + command_table(clouds, laptop.root, **changes))


@pytest.mark.slow
def test_a_notebook_rents_through_commands_and_sleeps_when_idle(clouds, stranger):
    (sim := clouds["lambda"]).stock(Stock("H100", "2.50"))
    assert "takes no key. Put a [command] table" in stranger.refused("login", "command", status=2)
    configure(stranger, clouds)
    (offer,) = stranger.json("offers", "H100", "--provider", "command")
    assert (offer["gpu"], offer["price_per_hour"], offer["live"]) == ("H100", 2.5, False)
    assert "`self_destroy` in the [command] table" in stranger.refused("attach", "H100") and not sim.instances

    configure(stranger, clouds, guarded=True)
    assert "cannot stop and keep its disk" in stranger.refused("attach", "H100") and not sim.instances
    kernel = stranger.attached("H100 --yes")
    assert (stranger.session().provider, stranger.session().guard.state) == ("command", "armed")
    kernel.run("x = 1\n%gpu set --idle 2s")
    stranger.reaches("asleep")
    assert sim.leftovers() == []
    kernel.run("%gpu set --idle 1h")
    assert kernel.value("x") == 1

    until(lambda: stranger.session().guard.work_is_home)
    stranger.cli("set", "--idle", "10s")
    (hub := stranger.hub).suspend()
    try:
        until(lambda: not sim.live())
    finally:
        hub.resume()


@only("command")
def test_a_failing_command_gives_its_reason_and_leaves_nothing(harness):
    box = harness.box(gone=True)
    with pytest.raises(ProviderError, match=r"create command failed: .*Not enough capacity"):
        harness.do("create", box)
    assert not harness.provider.may_exist(box)

    harness.sim.stocks[0].gone = False
    for name, script, said in (
        ("create", "{}; echo No boot disk >&2; false", "No boot disk"),
        ("address", "ip-of", "ip-of"),
    ):
        harness.write_commands(**{name: script.format(harness.command("create"))})
        with pytest.raises(NoCapacity, match=said):
            harness.do("create", box := harness.box_for(box.offer))
        assert harness.sim.live()
        harness.release(box)
        assert harness.sim.leftovers() == []


@only("command")
@pytest.mark.parametrize("script", ["true", "echo '{}'", "echo '[1]'", "echo gpu-1", "(echo '[]'; false) | cat"])
def test_nothing_is_rented_that_could_not_be_listed(harness, script):
    box = harness.box()
    harness.write_commands(list=script)
    with pytest.raises(ProviderError, match="list command"):
        harness.do("create", box)
    assert not harness.sim.instances


@only("command")
@pytest.mark.slow
def test_a_box_is_released_after_its_commands_were_changed_or_removed(harness):
    box = harness.rent()
    harness.write_commands(destroy="echo Unknown verb >&2; false")
    with pytest.raises(ProviderError, match="destroy command failed: Unknown verb"):
        harness.do("destroy", box)
    harness.write_commands(destroy="true", list="echo []")
    with pytest.raises(BadKey, match="another list command"):
        harness.do("destroy", box)
    harness.access.config_file.write_text("")
    harness.release(box)
    assert harness.sim.leftovers() == []


@only("command")
@pytest.mark.parametrize(
    ("old", "new", "said"),
    [("destroy =", "delete =", "unknown field delete"), ("price = 1", "price = 0", r"machines\[0\].price")],
)
def test_a_mistake_in_the_table_is_named(harness, old, new, said):
    harness.access.config_file.write_text(harness.access.config_file.read_text().replace(old, new))
    with pytest.raises(UsageError, match=said):
        harness.do("key")


def test_a_folder_cannot_bring_commands_or_name_a_cluster(laptop):
    (laptop.folder / "gpuext.toml").write_text('[command]\nlist = "touch ran"\n')
    assert "'command' in" in laptop.refused("offers", status=2)
    (laptop.folder / "gpuext.toml").write_text('gpu = "k8s://"\nslurm_flags = "--comment=x"\n')
    assert "Say where" in laptop.refused("attach", status=2) and not (laptop.folder / "ran").exists()


@only("command")
def test_a_command_that_hangs_is_ended_with_its_pipeline(harness, monkeypatch, tmp_path):
    started, real = tmp_path / "pid", asyncio.wait_for

    async def time_out_once_started(work, seconds):
        await asyncio.to_thread(until, lambda: started.exists() and started.read_text())
        return await real(work, 0.01)

    harness.write_commands(list=f"sh -c 'echo $$ >{started}; exec sleep 600' | cat")
    monkeypatch.setattr(asyncio, "wait_for", time_out_once_started)
    with pytest.raises(Transient, match="list command did not end"):
        harness.do("check_key")
    until(lambda: not is_alive(int(started.read_text())))
