"""`--volume`: finding it, mounting it, and never harming it."""

import asyncio
from dataclasses import replace

import pytest

from jupyter_gpuext.hub.box.health import Unhealthy
from jupyter_gpuext.model.errors import NotFound, UsageError
from tests.support.clouds import Stock
from tests.support.clouds.volumes import DISK_BYTES
from tests.support.harness import only

FAR = {"runpod": "EU-RO-1", "lambda": "us-west-3", "aws": "us-west-2"}


def with_volume(harness, name="data", **fields):
    harness.sim.stock(Stock("H100", "2.50"))
    harness.configure(volume=name)
    return harness.sim.add_volume(name, **fields)


@only(*FAR)
def test_a_volume_pins_the_region_and_outlives_its_boxes(harness):
    volume = with_volume(harness, region=FAR[harness.name])
    harness.sim.stock(Stock("H100", "2.90", region=volume.region))
    (volume.folder / "log").write_text("before\n")
    (volume.folder / "log").chmod(0o666)
    for name in ("data", f"{harness.name.upper()}:{volume.id}"):
        harness.configure(volume=name)
        box = harness.rent_best()
        harness.check_health(box)
        assert harness.sim.live()[0].stock.region == volume.region
        assert harness.sh(box, f"echo box >>{harness.provider.volume_path(box)}/log").status == 0
        harness.release(box)
    assert {path.name: path.read_text() for path in volume.folder.iterdir()} == {"log": "before\nbox\nbox\n"}
    assert harness.sim.leftovers() == []
    assert harness.provider.volume_path(harness.box()) is None


@only("runpod", "lambda")
def test_a_box_without_its_volume_is_unhealthy(harness, monkeypatch):
    monkeypatch.setattr("jupyter_gpuext.providers.adapter.MOUNT_S", 0)
    with_volume(harness).mounts = False
    box = harness.rent_best()
    harness.sh(box, "mkdir ~/volume")
    with pytest.raises(Unhealthy, match="volume data is not mounted"):
        harness.check_health(box)


@only("lambda")
def test_a_mount_point_stays_text(harness, monkeypatch):
    monkeypatch.setattr("jupyter_gpuext.providers.adapter.MOUNT_S", 0)
    with_volume(harness, "a'';touch made").mounts = False
    box = harness.rent_best()
    assert harness.sh(box, "ls").output == ""


@only("runpod")
def test_a_name_must_mean_one_volume(harness, clouds):
    def refused(name, kind, said):
        harness.configure(volume=name)
        with pytest.raises(kind, match=said):
            harness.survey()

    harness.environ |= clouds["lambda"].key_env
    refused("data", NotFound, "no volume 'data' at lambda or runpod. Make one")
    ours, theirs = with_volume(harness), clouds["lambda"].add_volume("data")
    harness.sim.add_volume("models")
    refused("modles", NotFound, "nearest names are runpod:models, ")
    refused("runpod:", NotFound, "no volume ''")
    refused("data", UsageError, f"Several volumes .*lambda:{theirs.id} .*runpod:{ours.id}")
    refused("vast:data", UsageError, "does not work at vast")
    refused("aws:data", UsageError, "needs a key for aws")
    harness.configure(volume="data", provider="runpod")
    assert harness.survey().volume.id == ours.id
    clouds["lambda"].fail("any", "error", times=None)
    harness.configure(volume="models")
    assert "volumes at lambda could not be listed" in harness.survey().warnings[0]


@pytest.mark.slow
@only("aws")
def test_a_blank_disk_gets_one_filesystem_and_is_mounted_again_after_a_stop(harness):
    volume = with_volume(harness, blank=True)
    box = harness.rent_best()
    assert volume.has_filesystem and harness.sh(box, "echo kept >~/volume/file").status == 0
    harness.do("stop", box)
    harness.restart()
    harness.do("start", box)
    harness.check_health(box)
    assert harness.sh(box, "cat ~/volume/file").output == "kept\n"

    with pytest.raises(UsageError, match="box of another session"):
        harness.rent_best()
    assert harness.sim.count("create") == 1
    harness.do("stop", box)
    assert harness.sh(harness.rent_best(), "cat ~/volume/file").output == "kept\n"


@pytest.mark.slow
@only("aws")
@pytest.mark.parametrize("data_at", [4096, DISK_BYTES - 4, None])
def test_a_disk_that_may_hold_something_is_not_formatted(harness, data_at):
    volume = with_volume(harness, blank=True, snapshot=data_at is None)
    if data_at:
        volume.write_raw(b"mine", data_at)
    before = volume.disk.stat().st_mtime_ns
    with pytest.raises(UsageError, match="cannot prove that it is blank"):
        harness.rent_best()
    assert (volume.has_filesystem, volume.disk.stat().st_mtime_ns) == (False, before)


@pytest.mark.slow
@only("aws")
def test_a_disk_is_refused_while_in_use_and_waited_for_while_its_holder_ends(harness):
    volume = with_volume(harness)
    harness.sim.attach(volume, holder := harness.sim.add_foreign("a colleague's"))
    with pytest.raises(UsageError, match=f"in use by {holder.id}"):
        harness.survey()
    with harness.sim.lock:
        harness.sim.transition_s = 3600
        harness.sim.destroy(holder)
    box, said = harness.box_for(harness.survey().rentable[0]), []

    async def create():
        creating = asyncio.ensure_future(harness.provider.create(box, replace(harness.access, progress=said.append)))
        while not said and not creating.done():
            await asyncio.sleep(0.01)
        assert "to be free" in said[0] and harness.sim.count("create") == 0
        harness.sim.transition_s = 0.05
        await creating

    harness.wait(create())
    harness.check_health(box)
    assert volume.holder is harness.sim.live()[0]


@pytest.mark.slow
def test_a_session_wakes_on_its_volume_and_moves_for_another_image(clouds, renter):
    runpod = clouds["runpod"]
    volume = runpod.add_volume("data", "EU-RO-1")
    runpod.stock(Stock("L4", "0.40"))
    clouds["vast"].stock(Stock("L4", "0.10"))
    refused = renter.cli("attach", "L4", "--volume", "data", status=1)
    assert "is in EU-RO-1 at runpod, which has no offer for L4 now. There are some in US-KS-2." in refused.stderr
    assert runpod.instances == []

    runpod.stock(Stock("L4", "0.40", region="EU-RO-1"))
    plan = renter.cli("attach", "L4", "--volume", "data", "--image", "cuda", "--dry-run").stdout
    assert "The volume data keeps it to EU-RO-1. Its image is runpod/base:" in plan
    renter.cli("attach", "L4", "--volume", "data", "--yes")  # a pod with a volume has no disk that a stop keeps
    renter.cli("attach", "--image", "JAX", "--yes")
    assert [each.asked["image"].split("/")[0] for each in runpod.instances] == ["runpod", "nvcr.io"]
    renter.cli("sleep")
    clouds["lambda"].add_volume("data")
    renter.cli("wake")
    (instance,) = runpod.live()
    instance.box.sandbox.run("echo woke >~/volume/seen")
    assert (volume.folder / "seen").read_text() == "woke\n"
    renter.cli("down")
    assert (clouds.leftovers(), clouds["vast"].instances) == ([], [])
