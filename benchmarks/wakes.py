"""How much of a project's unchanged data crosses the laptop's link at a wake. `WAKE_MB` sets its size."""

import contextlib
import os
import tempfile
from pathlib import Path

import boto3

from tests.hub.checkpoints.test_store import server
from tests.support.clouds import Stock
from tests.support.rentals import new_rentals

from .measure import Result, duration, timed

MEGABYTES, SMALL_FILES, SMALL_BYTES = int(os.environ.get("WAKE_MB", "2000")), 2000, 20_000
LIMIT, PATIENCE_S = 0.01, 1800


def measure(what, provider, flags="", prepare=lambda rentals: None):
    with tempfile.TemporaryDirectory(prefix="bench") as root, new_rentals(Path(root).resolve()) as rentals:
        laptop, cloud = rentals.laptop, rentals.clouds[provider]
        laptop.env |= cloud.key_env
        cloud.stock(Stock("H100", "2.50", disk_price="0.10"))
        prepare(rentals)
        for number in range(SMALL_FILES):
            (laptop.folder / f"{number}.jpg").write_bytes(os.urandom(SMALL_BYTES))
        with open(laptop.folder / "set.bin", "wb") as file:
            for _ in range(MEGABYTES - SMALL_FILES * SMALL_BYTES // 10**6):
                file.write(os.urandom(10**6))
        kernel = laptop.kernel()

        def run(code):
            cell = kernel.finish(kernel.start(code), PATIENCE_S)
            assert cell.status == "ok", cell.error

        def passed():
            return sum(instance.box.link.bytes_passed for instance in cloud.live())

        run(f"%gpu attach H100 --provider {provider} --yes {flags}\nx = 1")
        sleep_s = timed(lambda: run("%gpu sleep"))
        before = passed()
        wake_s = timed(
            lambda: run(f"import os; assert os.path.getsize('set.bin') and len(os.listdir()) > {SMALL_FILES}")
        )
        share = (sent := passed() - before) / (MEGABYTES * 10**6)
        outcome = f"{share:.2%}; the sleep took {duration(sleep_s)}, the wake {duration(wake_s)}"
        subject = f"A wake with {MEGABYTES:,} MB of data, {what}: bytes on the link"
        return Result(subject, f"{sent / 1e6:.1f} MB", "", outcome, f"under {LIMIT:.0%}", share / LIMIT)


def kept_disk():
    yield measure("from a kept disk", "vast")


def volume():
    yield measure(
        "from a volume", "runpod", "--volume data", lambda rentals: rentals.clouds["runpod"].add_volume("data")
    )


def store():
    with contextlib.contextmanager(server.__wrapped__)() as url:

        def prepare(rentals):
            rentals.laptop.env |= {
                "AWS_ENDPOINT_URL_S3": url,
                "AWS_ACCESS_KEY_ID": "id",
                "AWS_SECRET_ACCESS_KEY": "key",
            }
            keys = {"aws_access_key_id": "id", "aws_secret_access_key": "key"}
            boto3.client("s3", endpoint_url=url, region_name="us-east-1", **keys).create_bucket(Bucket="work")

        yield measure("from a bucket", "vast", "--store s3://work --keep-disk off", prepare)
