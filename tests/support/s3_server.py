"""MinIO on loopback. Unlike moto, it checks each signature and its time."""

import contextlib
import subprocess
import urllib.request

import boto3
import pytest

from .kernel import ROOT
from .sshd import free_port
from .waiting import until

PROGRAM = ROOT / ".tools" / "s3" / "bin" / "minio"
KEY, SECRET = "the-id", "the-buckets-own-secret-key"
OFFLINE = {"MINIO_UPDATE": "off", "MINIO_BROWSER": "off", "MINIO_CALLHOME_ENABLE": "off"}


@contextlib.contextmanager
def s3_server(folder):
    """Yields the variables that lead to it, and a client."""
    if not PROGRAM.exists():
        pytest.skip("`scripts/setup dev` installs MinIO, if it finds micromamba")
    url = f"http://127.0.0.1:{free_port()}"
    command = [PROGRAM, "server", folder / "data", "--quiet", "--address", url.removeprefix("http://")]
    env = {**OFFLINE, "HOME": str(folder), "MINIO_ROOT_USER": KEY, "MINIO_ROOT_PASSWORD": SECRET}

    def is_ready():
        with contextlib.suppress(OSError):
            return urllib.request.urlopen(f"{url}/minio/health/cluster", timeout=5).status == 200

    with subprocess.Popen(command, env=env, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL) as process:
        try:
            until(is_ready, what="MinIO")
            keys = {"aws_access_key_id": KEY, "aws_secret_access_key": SECRET}
            client = boto3.resource("s3", endpoint_url=url, region_name="us-east-1", **keys)
            yield {"AWS_ENDPOINT_URL": url, "AWS_ACCESS_KEY_ID": KEY, "AWS_SECRET_ACCESS_KEY": SECRET}, client
        finally:
            process.kill()
