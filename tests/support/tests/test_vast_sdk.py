"""Vast's own SDK against the simulator."""

import json
import subprocess
from pathlib import Path

import pytest

from tests.support.clouds import Stock
from tests.support.clouds.customers import PUBLIC_KEY

PYTHON = Path(__file__).parents[3] / ".venv-sdk" / "bin" / "python"
PROGRAM = """
import json, os, sys, time
from vastai import VastAI

vast = VastAI()
assert vast.client.server_url == os.environ["VAST_URL"]

def reaches(status):
    while (vast.show_instance(id) or {"actual_status": "none"})["actual_status"] != status:
        time.sleep(0.02)

seen = {"user": vast.show_user()["id"]}
offers = vast.search_offers("gpu_name=RTX_4090 num_gpus=1 gpu_ram>=20", order="dph_total", storage=72)
seen["prices"] = [round(offer["dph_total"], 4) for offer in offers]
(bid,) = vast.search_offers("gpu_name=RTX_4090", type="bid")
id = vast.create_instance(
    bid["id"], "ubuntu", 20, env={"A": "1"}, label="ours", bid_price=bid["min_bid"], ssh=True, direct=True
)["new_contract"]
vast.attach_ssh(id, sys.argv[1])
reaches("running")
seen["listed"] = [[row["label"], row["is_bid"], row["extra_env"]] for row in vast.show_instances()]
vast.stop_instance(id)
reaches("exited")
vast.start_instance(id)
reaches("running")
vast.destroy_instance(id)
reaches("none")
print(json.dumps(seen))
"""


@pytest.mark.skipif(not PYTHON.exists(), reason="`scripts/setup dev` installs Vast's SDK")
def test_the_sdk_takes_a_bid_through_its_life(clouds, tmp_path):
    vast = clouds["vast"]
    for stock in (
        Stock("RTX4090", "0.50"),
        Stock("RTX4090", "0.30", disk_price="0.10"),
        Stock("RTX4090", "0.10", verified=False),
        Stock("RTX4090", "0.20", spot=True),
        Stock("H100", "2.00"),
    ):
        vast.stock(stock)
    vast.page_size = 1
    vast.add_foreign("theirs")
    vast.fail("offers", "rate_limit")

    # Only the SDK's command line looks for updates, and the library sends no telemetry.
    environ = {"VAST_URL": vast.url, "HOME": str(tmp_path), **vast.key_env}
    done = subprocess.run([PYTHON, "-c", PROGRAM, PUBLIC_KEY], env=environ, capture_output=True, text=True, timeout=60)

    assert done.returncode == 0, done.stderr
    listed = [["theirs", False, {}], ["ours", True, {"A": "1"}]]
    assert json.loads(done.stdout) == {"user": 7, "prices": [0.31, 0.5], "listed": listed}
    assert clouds.leftovers() == []
