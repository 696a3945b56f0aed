"""The catalog as gpuhunt, its reference reader, sees it."""

import gpuhunt
import pytest

from tests.support.clouds import Stock


@pytest.fixture
def read(clouds, monkeypatch):
    """A catalog that is made directly has no online providers."""
    monkeypatch.setenv("GPUHUNT_CATALOG_URL", clouds.urls["GPUEXT_CATALOG_URL"] + "/v3")
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    monkeypatch.delenv("GPUHUNT_CATALOG_DIR", raising=False)
    catalog = gpuhunt.Catalog(auto_reload=False)

    def read(**filters):
        catalog.load()
        return sorted(catalog.query(**filters), key=lambda item: (item.price, item.location))

    return read


def test_stock_appears_as_gpuhunt_would_write_it(clouds, read):
    clouds["runpod"].stock(Stock("MI300X", "1.00", secure=False))
    clouds["lambda"].stock(Stock("A100-40GB", "2.00"))
    clouds["lambda"].stock(Stock("A10", "3.00", region="us-west-1"))
    clouds["aws"].stock(Stock("A100-80GB", "4.00", count=8, spot=True))
    assert [(i.provider, i.instance_name, i.location, i.gpu_name, i.gpu_memory, i.spot) for i in read()] == [
        ("runpod", "AMD Instinct MI300X OAM", "US", "MI300X", 192, False),
        ("lambdalabs", "gpu_1x_a100_sxm4", "us-east-1", "A100", 40, False),
        ("lambdalabs", "gpu_1x_a100_sxm4", "us-west-1", "A100", 40, False),
        ("lambdalabs", "gpu_1x_a10", "us-east-1", "A10", 24, False),
        ("lambdalabs", "gpu_1x_a10", "us-west-1", "A10", 24, False),
        ("aws", "p4de.24xlarge", "us-east-1", "A100", 80, True),
    ]


def test_only_a_changed_file_gets_a_new_version(clouds, read):
    stock = clouds.catalog.add("oci", Stock("A10", "1.00", spot=True))
    assert [(item.price, item.flags) for item in read()] == [(1.0, ["oci-spot"])]
    clouds.catalog.requests.clear()
    stock.price = "1.50"
    assert [item.price for item in read()] == [1.5]
    downloads = [request.path for request in clouds.catalog.requests if request.path.endswith(".zip")]
    assert downloads == [f"/v3/oci/{clouds.catalog.date:%Y%m%d}-2/catalog.zip"]


def test_raw_rows_and_files(clouds, read):
    clouds.catalog.add_raw(
        "gcp", [{"instance_name": "no price"}, "a2,zone,3.67,12,85.0,1,A100,40.0,False,,nvidia,,x86,{}"]
    )
    clouds.catalog.add("azure", Stock("H100", "6.98"))
    clouds.catalog.add_raw("azure", b"PK, but no archive")
    assert [item.instance_name for item in read()] == ["a2"]
