"""A wake does not send the project's data over the laptop's link again, where something else can have it."""

import os
from decimal import Decimal

import pytest

from jupyter_gpuext.hub.fleet.releases import is_dear_to_rebuild
from jupyter_gpuext.hub.state.records import BoxRecord
from jupyter_gpuext.model.capabilities import Capabilities
from jupyter_gpuext.model.offers import Offer
from tests.hub.checkpoints.test_store import s3, server  # noqa: F401
from tests.support.clouds import Stock
from tests.support.pair import write

GB, MB = 10**9, 10**6
DATA_BYTES = 30 * MB


@pytest.mark.parametrize(
    ("apart", "spot", "files", "variables", "speed", "is_kept"),
    [
        ("never", False, 2 * GB, 0, 100 * MB, True),
        ("never", False, 200 * MB, 0, 100 * MB, False),
        ("never", False, 200 * MB, 0, MB, True),
        ("never", False, 60 * MB, 60 * MB, MB, True),
        ("never", True, 2 * GB, 0, MB, False),
        ("spot", True, 2 * GB, 0, 100 * MB, True),
        ("always", False, 2 * GB, 0, 100 * MB, True),
        ("always", False, 0, 200 * MB, MB, False),
    ],
)
def test_the_upload_counts_towards_keeping_a_disk(apart, spot, files, variables, speed, is_kept):
    offer = Offer("vast", Decimal(1), spot=spot)
    box = BoxRecord("", "", "", "", offer, None, can=Capabilities(can_stop=True, storage_apart=apart), set_up_s=30)
    assert is_dear_to_rebuild(box, files, variables, speed) == is_kept


def started(renter, arguments):
    (renter.folder / "data").mkdir()
    (renter.folder / "data/set.bin").write_bytes(os.urandom(DATA_BYTES))
    for name in ("edited", "deleted", "same"):
        write(renter.folder / "data" / name, name)
    (renter.folder / "data/same").chmod(0o755)
    renter.start_hub({"jupyter_gpuext.hub.files.spare_copy.WORTH_BYTES": MB})
    kernel = renter.attached(f"H100 --yes {arguments}")
    kernel.run("import os\n%gpu sleep")
    return kernel


def wake(renter, kernel, cloud):
    """Returns the bytes that the new box's link has carried."""
    kernel.run("%gpu wake\n%gpu sync")
    sizes = {path.name: path.stat().st_size for path in (renter.folder / "data").iterdir()}
    assert kernel.value("{name: os.path.getsize('data/' + name) for name in os.listdir('data')}") == sizes
    assert not renter.session().conflicts and kernel.value("os.access('data/same', os.X_OK)")
    (instance,) = cloud.live()
    return instance.box.link.bytes_passed


def test_a_volume_has_the_files_for_the_next_box_and_never_an_old_version(renter, clouds):
    cloud = clouds["runpod"]
    cloud.stock(Stock("H100", "2.50"))
    volume = cloud.add_volume("data")
    kernel = started(renter, "--volume runpod:data")
    write(renter.folder / "data/edited", "another text")
    (renter.folder / "data/deleted").unlink()
    assert wake(renter, kernel, cloud) < DATA_BYTES / 10
    assert sorted(os.listdir(renter.folder / "data")) == ["edited", "same", "set.bin"]
    kernel.run("%gpu down")
    assert not (volume.folder / "gpuext-files").exists()


@pytest.mark.slow
def test_a_bucket_has_them_too_and_what_is_damaged_there_comes_from_the_laptop(renter, clouds, s3):  # noqa: F811
    cloud = clouds["vast"]
    cloud.stock(Stock("H100", "2.50"))
    bucket = s3.create_bucket(Bucket="spare")
    kernel = started(renter, "--provider vast --store s3://spare")
    assert wake(renter, kernel, cloud) < DATA_BYTES / 10
    kernel.run("%gpu sleep")
    pack = max(bucket.objects.all(), key=lambda one: one.size)
    pack.put(Body=bytes(pack.size))
    assert wake(renter, kernel, cloud) > DATA_BYTES
    kernel.run("%gpu sleep")
    assert wake(renter, kernel, cloud) < DATA_BYTES / 10
    kernel.run("%gpu down")
    assert sum(one.size for one in bucket.objects.all()) < MB


@pytest.mark.slow
def test_a_slow_link_keeps_the_disk_for_a_small_project(renter, clouds):
    cloud = clouds["vast"]
    cloud.stock(Stock("H100", "2.50", disk_price="0.01"))
    kernel = started(renter, "--provider vast")
    assert not cloud.live()
    kernel.run("%gpu wake")
    (instance,) = cloud.live()
    instance.box.link.bytes_per_s = 200_000
    (renter.folder / "more.bin").write_bytes(os.urandom(3 * MB))
    kernel.run("pass")
    instance.box.link.bytes_per_s = None
    kernel.run("%gpu sleep")
    assert instance.state == "stopped"
