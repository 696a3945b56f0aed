"""`offers`, through the real command and hub."""

import json
import os
import time

import pytest

from tests.support.clouds import Stock

A100 = "A100-40GB"


def rows(offers, *keys):
    return [tuple(offer[key] for key in keys) for offer in offers]


@pytest.mark.slow
def test_totals_and_the_saving_with_no_key_at_all(clouds, stranger):
    clouds["aws"].stock(Stock(A100, "4.10"))
    clouds.catalog.add("nebius", Stock(A100, "3.67"))
    clouds["lambda"].stock(Stock(A100, "1.10"))
    clouds["vast"].stock(Stock(A100, "0.90"))
    clouds["vast"].stock(Stock("A10", "0.10"))
    offers = stranger.json("offers", "A100", "--hours", "500")
    assert rows(offers, "provider", "price_per_hour", "total", "live", "needs") == [
        ("vast", 0.9, 450, True, "gpuext login vast"),
        ("lambda", 1.1, 550, False, "gpuext login lambda"),
        ("nebius", 3.67, 1835, False, "gpuext login nebius"),
        ("aws", 4.1, 2050, False, "gpuext login aws"),
    ]
    assert rows(offers[:1], "gpu", "gpu_count", "gpu_memory_gb", "spot", "saving_percent") == [
        ("A100", 1, 40, False, 78)
    ]
    text = stranger.cli("offers", "a100", "--hours", "500").stdout
    assert all(part in text for part in ("450.00", "78%", "live", "catalog, ", " old", "needs: gpuext login")), text
    assert stranger.json("offers", "A100", "--hours", "500", "--provider", "vast")[0]["saving_percent"] == 78

    refusal = stranger.cli("attach", "A100", status=1).stderr
    assert "on vast (" in refusal and "0.90 USD an hour: gpuext login vast" in refusal and "https://" in refusal
    assert not any(cloud.instances for cloud in clouds) and stranger.json("status", "--all") == []


def test_runpods_community_hosts_are_rented_only_when_asked_for(clouds, renter):
    clouds["runpod"].stock(Stock("H100", "1.00", secure=False))
    assert "Add --community" in renter.refused("attach", "H100", "--dry-run")
    (offer,) = renter.json("offers", "H100", "--community")
    assert "on runpod" in renter.cli("attach", "--offer", offer["id"], "--dry-run").stdout


@pytest.mark.slow
def test_filters_and_what_emptied_the_list(clouds, renter):
    vast = clouds["vast"]
    vast.stock(Stock(A100, "0.50", reliability=0.8))
    vast.stock(Stock(A100, "0.60", secure=False, region="Poland, PL", ram_gb=32, disk_price="0.144"))
    vast.stock(Stock(A100, "0.70", cuda="11.8"))
    vast.stock(Stock(A100, "0.20", verified=False))
    vast.stock(Stock(A100, "0.30", spot=True))
    vast.stock(Stock("H100", "16.00", count=8))
    vast.stock(Stock("X9000 Ultra", "5.00"))
    clouds["runpod"].stock(Stock("A100-80GB", "1.49"))
    clouds["thunder"].stock(Stock("L40", "0.79"))

    def prices(*words):
        return [round(offer["price_per_hour"], 2) for offer in renter.json("offers", *words)]

    assert prices("A100") == [0.61, 1.5]
    assert prices("A100", "--spot", "--min-reliability", "0.5", "--min-cuda", "11") == [0.33, 0.5, 0.61, 0.7, 1.5]
    assert prices("A100", "--disk", "500", "--region", "eu") == [0.7]
    assert prices("A100", "--secure") == prices("80GB") == [1.5]
    assert prices("A100-40GB,L40", "--min-ram", "48") == [0.79]
    assert rows(renter.json("offers")[-2:], "gpu", "needs") == [("X9000 Ultra", None), ("H100", "a higher --max-price")]
    assert prices("x9000ultra") == [5]

    for words, said in {
        "A100 --max-price 0.1": "passes --max-price 0.10. Without it, the cheapest is A100 PCIe 40GB on vast",
        "A100 --provider lambda": "passes --provider lambda. Without it, the cheapest is",
        "H100": "passes the GPU count of 1. Without it, the cheapest is 8x H100",
        "A100-48GB": "A100 comes with 40 or 80 GB",
        "B200": "Nobody offers B200",
    }.items():
        assert said in renter.refused("offers", *words.split())
    assert "passes --max-price 10.00" in renter.refused("attach", "H100:8")
    assert "The nearest names are A100" in renter.refused("attach", "A1000", status=2)
    assert "Did you mean runpod?" in renter.refused("offers", "--provider", "runpd", status=2)
    assert "--hours" in renter.refused("offers", "--hours", "0", status=2)
    assert not any(cloud.instances for cloud in clouds)


def test_one_providers_trouble_hides_no_other(clouds, renter):
    for name, price in {"vast": "0.90", "runpod": "1.00", "lambda": "1.10", "shadeform": "1.20"}.items():
        clouds[name].stock(Stock(A100, price, region="\x1b[31mus" if name == "lambda" else None))
    clouds["thunder"].fail("offers", "hang", times=None)
    done = renter.cli("offers", "A100", "--json", VAST_API_KEY="wrong", RUNPOD_API_KEY="wrong")
    assert rows(json.loads(done.stdout), "provider", "live", "needs") == [
        ("vast", True, "gpuext login vast"),
        ("runpod", False, "gpuext login runpod"),
        ("lambda", True, None),
        ("shadeform", True, None),
    ]
    assert "for thunder. It did not answer within 5 seconds" in done.stderr and "RunPod refused the key" in done.stderr
    clouds["thunder"].heal()
    assert "\x1b" not in renter.cli("offers", "A100").stdout


@pytest.mark.slow
def test_without_a_network(clouds, stranger):
    down = dict.fromkeys((name for name in clouds.urls if name.endswith("URL")), "http://127.0.0.1:1")
    assert "No list of prices can be reached, and none is cached" in stranger.refused("offers", "A100", **down)
    clouds["vast"].stock(Stock(A100, "0.90"))
    clouds["lambda"].stock(Stock(A100, "1.10"))
    stranger.cli("offers", "A100")
    asked = len(clouds.catalog.requests)
    stranger.cli("offers", "A100")
    assert len(clouds.catalog.requests) == asked

    stranger.cli("hub", "stop")
    clouds.close()
    cached = stranger.home.state / "prices" / "lambda"
    head, _, archive = cached.read_bytes().partition(b"\n")
    cached.write_bytes(json.dumps(json.loads(head) | {"checked": time.time() - 3 * 86400}).encode() + b"\n" + archive)
    done = stranger.cli("offers", "A100")
    assert "catalog, 3d old" in done.stdout and "vast:" in done.stdout and "live" not in done.stdout
    assert "Cannot reach Vast.ai" in done.stderr


def test_a_bad_catalog_row_or_file_costs_only_itself(clouds, stranger):
    header = "new,instance_name,location,price,gpu_count,gpu_name,gpu_memory,spot,flags\n"
    lines = ["1,good,here,2.5,1,A100,40,False,", "1,odd,here,1,1,A100,40,False,reserved-only", "1,short"]
    lines += [f"1,bad,here,{price},1,A100,40,False," for price in ("", "nan", "inf", "-1", "0", "1e999", "x")]
    clouds.catalog.add_raw("gcp", (header + "\n".join(lines)).encode())
    clouds.catalog.add_raw("oci", b"PK but no archive")
    done = stranger.cli("offers", "--json")
    assert rows(json.loads(done.stdout), "id", "price_per_hour") == [("gcp:good:here", 2.5)]
    assert "for oci. The price catalog is not in a form" in done.stderr


PLUGIN = """
from decimal import Decimal
from jupyter_gpuext.model.capabilities import Capabilities
from jupyter_gpuext.model.gpus import identify
from jupyter_gpuext.model.offers import Offer
from jupyter_gpuext.providers.base import Provider

class Acme:
    title, capabilities = "Acme", Capabilities("vm", open_prices=True)
    key = Provider.key

    def __init__(self, state): pass

    async def offers(self, target, access):
        return [Offer("acme", Decimal("0.01"), "one", identify("A100"), 1)]
"""


def test_another_package_can_add_a_provider(stranger, tmp_path):
    (info := tmp_path / "site" / "acme-1.dist-info").mkdir(parents=True)
    (info / "METADATA").write_text("Name: acme\nVersion: 1\n")
    (info / "entry_points.txt").write_text("[jupyter_gpuext.providers]\nacme = acme:Acme\nbroken = acme:Missing\n")
    (info.parent / "acme.py").write_text(PLUGIN)
    done = stranger.cli("offers", "A100", PYTHONPATH=os.fspath(info.parent))
    assert "acme:one" in done.stdout and "The provider broken does not load" in done.stderr
