"""`--secret`, `data` entries, and the box's figures."""

import contextlib
import os
import re
from decimal import Decimal
from types import SimpleNamespace

import boto3
import pytest
from moto.server import ThreadedMotoServer

from jupyter_gpuext.hub.box import usage
from jupyter_gpuext.model.api import GpuUsage, Usage
from tests.support.clouds import Stock
from tests.support.waiting import until

SECRET = "hf_planted" + "0123456789abcdef"


def files_holding(folder):
    for parent, _, names in os.walk(folder):
        for path in (os.path.join(parent, name) for name in names):
            with contextlib.suppress(OSError):
                if os.path.isfile(path) and not os.path.islink(path):
                    with open(path, "rb") as file:
                        yield from [path] * (SECRET.encode() in file.read())


def test_a_secret_reaches_the_cells_and_nothing_else(clouds, renter, tmp_path):
    vast = clouds["vast"]
    vast.stock(Stock("L4", "0.40"))
    kernel = renter.kernel(HF_TOKEN=SECRET)
    assert "WANDB_API_KEY, which is not set" in kernel.fail("%gpu attach L4 --secret HF_TOKEN,WANDB_API_KEY").error
    assert SECRET not in renter.refused("attach", "L4", "--secret", SECRET, status=2) and not vast.instances
    kernel.run("import os\nbefore = {'token': os.environ['HF_TOKEN']}\nplain = 1")
    assert "before (it holds a secret)" in kernel.run("%gpu attach L4 --secret HF_TOKEN").stderr

    kernel.run("!pip install -q --no-index --retries 0 -f http://127.0.0.1:1/$HF_TOKEN/ absent")

    def check():
        cell = kernel.run("token = os.environ['HF_TOKEN']\nprint(token, token[::-1])\n!echo $HF_TOKEN | rev")
        assert cell.stdout.split() == ["*" * len(SECRET), SECRET[::-1], SECRET[::-1]]
        assert SECRET not in str(kernel.fail("raise ValueError(token)").reply)
        assert re.search(r"token \(from cell \d+: it holds a secret\)", kernel.run("%gpu checkpoint").stderr)
        assert list(files_holding(tmp_path)) == []
        assert SECRET not in vast.live()[0].box.command_lines()

    check()
    kernel.run("%gpu sleep")
    renter.cli("hub", "stop")
    assert "HF_TOKEN, which is not set" in renter.refused("wake") and len(vast.instances) == 1
    check()
    assert kernel.value("plain") == 1
    assert not any(SECRET in str(request) for cloud in clouds for request in cloud.requests)
    kernel.run("%gpu attach --secret off")
    assert kernel.value("'HF_TOKEN' in os.environ") is False


@pytest.mark.slow
def test_data_goes_straight_to_each_box_and_never_home(laptop, web):
    root, url = web
    (laptop.folder / "gpuext.toml").write_text(f'[data]\n"data/big.bin" = "{url}/big.bin?signature=hunter2"')
    kernel = laptop.kernel()
    refusal = kernel.fail("%gpu attach local").error
    assert "Could not fetch data/big.bin: HTTP Error 404" in refusal and "hunter2" not in refusal
    (root / "big.bin").write_text("first")
    kernel.run("%gpu attach local")
    assert kernel.value("open('data/big.bin').read()") == "first"
    (root / "big.bin").write_text("second")
    kernel.run("%gpu sleep")
    assert kernel.value("open('data/big.bin').read()") == "second"
    kernel.run("%gpu down")
    assert not (laptop.folder / "data/big.bin").exists()


@pytest.mark.slow
def test_a_volume_keeps_data_and_caches_from_box_to_box(clouds, renter, web):
    (root, url), runpod = web, clouds["runpod"]
    volume = runpod.add_volume("store", runpod.stock(Stock("L4", "0.43")).region)
    (root / "big.bin").write_text("fetched once")
    assert len(renter.json("offers", "L4", "--volume", "store")) == 1
    kernel = renter.attached(f"L4 --yes --volume store --data big.bin={url}/big.bin")
    kernel.run("import os\nos.makedirs(os.environ['HF_HOME'])\n%gpu sleep")
    (root / "big.bin").unlink()
    assert kernel.value("open('big.bin').read()") == "fetched once" and len(runpod.instances) == 2
    kernel.run("%gpu down")
    assert (volume.folder / "cache/huggingface").is_dir() and not os.path.lexists(renter.folder / "big.bin")


@pytest.mark.slow
@pytest.mark.index
def test_data_from_a_bucket(laptop, monkeypatch):
    monkeypatch.setenv("AWS_EC2_METADATA_DISABLED", "true")
    server = ThreadedMotoServer("127.0.0.1", 0, verbose=False)
    server.start()
    try:
        url = f"http://127.0.0.1:{server.get_host_and_port()[1]}"
        keys = {"AWS_ACCESS_KEY_ID": "testing", "AWS_SECRET_ACCESS_KEY": "testing", "AWS_ENDPOINT_URL": url}
        s3 = boto3.client("s3", "us-east-1", endpoint_url=url, aws_access_key_id="a", aws_secret_access_key="b")
        s3.create_bucket(Bucket="bucket")
        for key in ("raw/a.txt", "raw/deep/b.txt", "raw-other/c.txt"):
            s3.put_object(Bucket="bucket", Key=key, Body=key.encode())
        entries = "--data raw=s3://bucket/raw --data one.txt=s3://bucket/raw-other/c.txt"
        kernel = laptop.attached(f"local {entries} --secret {','.join(keys)}", **keys)
    finally:
        server.stop()
    found = kernel.value("{str(p): p.read_text() for p in __import__('pathlib').Path().rglob('*.txt')}")
    assert found == {"raw/a.txt": "raw/a.txt", "raw/deep/b.txt": "raw/deep/b.txt", "one.txt": "raw-other/c.txt"}


@pytest.mark.slow
def test_a_gpu_in_use_keeps_a_rented_box_awake(clouds, renter):
    clouds["runpod"].stock(Stock("L4", "0.43"))
    renter.cli("attach", "L4")
    (instance,) = clouds["runpod"].live()
    instance.box.report(utilization=60, memory_used=2048)
    renter.cli("set", "--idle", "2s")
    counted_down = before = 0
    while counted_down < 3 * 2:  # the countdown starts anew each time that the GPU is seen to work
        now = until(lambda: (left := renter.session().sleeps_in_seconds) != before and [left])[0]  # noqa: B023
        assert now is not None, "it went to sleep"
        counted_down, before = counted_down + max(before - now, 0), now
    instance.box.report(utilization=0, memory_used=2048)
    renter.reaches("asleep")


@pytest.mark.slow
def test_status_shows_what_the_box_uses(clouds, renter):
    clouds["runpod"].stock(Stock("L4", "0.43"))
    renter.cli("attach", "L4")
    clouds["runpod"].live()[0].box.report(utilization=87, memory_used=2048)
    usage = until(lambda: (usage := renter.session().usage) and usage.gpus[0].percent == 87 and usage)
    assert usage.gpus[0].memory_used == 2**31 and 0 < usage.memory_used < usage.memory_total and usage.disk_total
    assert "GPU 87% with 2.1 GB of 24.2 GB, CPU " in renter.cli("status").stdout


@pytest.mark.parametrize(("price", "percent", "hints"), [("2", 3, 1), ("2", 60, 0), ("0.2", 3, 0)])
def test_a_costly_gpu_that_sits_unused_gets_one_hint(price, percent, hints):
    warnings, events = [], []
    report = SimpleNamespace(warn=warnings.append, events=SimpleNamespace(publish=events.append))
    gauge = usage.UsageMeter(SimpleNamespace(report=report, record=SimpleNamespace(id="s")), Decimal(price))
    for sample in range(200):
        assert not warnings or sample >= usage.WINDOW_S // usage.EVERY_S
        gauge.record(Usage([GpuUsage(percent, 0, 1)], 0, 0, 1, 0, 1))
    assert len(warnings) == hints == bool(gauge.hint) and {event.type for event in events} == {"usage"}
