"""How long `offers` takes: across providers, and over a large catalog."""

import contextlib
import os
import random
from unittest import mock

from jupyter_gpuext.model.api import OffersRequest
from tests.support.clouds import Clouds, Stock
from tests.support.clouds.catalog import catalog_row

from .measure import medians, new_laptop, timed, within

DELAY_S = 0.3
ROWS = 100_000


@contextlib.contextmanager
def market():
    with new_laptop() as laptop, Clouds(laptop.root / "clouds") as clouds:
        laptop.cli("doctor")  # starts the hub in the laptop's environment

        def ask(gpu, keys=None, **options):
            environ = {**clouds.urls, **(keys or {}), "GPUEXT_OFFLINE": "1", "HOME": str(laptop.user_home)}
            return laptop.client.offers(OffersRequest(environ, gpu, options))

        yield clouds, ask


def providers():
    with market() as (clouds, ask):
        for cloud in clouds:
            cloud.stock(Stock("H100", "2.50"))
        for _ in range(2):  # AWS's simulator is slow to start
            ask("H100", clouds.keys)
        for cloud in clouds:
            cloud.delay_s = DELAY_S

        def together():
            assert len({offer.provider for offer in ask("H100", clouds.keys).offers if not offer.needs}) == 7

        def in_turn():
            for cloud in clouds:
                ask("H100", clouds.keys, provider=cloud.name)

        ours, peer = medians(5, lambda: timed(together), lambda: timed(in_turn))
        yield within("`offers` from 7 providers at 300 ms each (peer: asking them in turn)", ours, peer, 0.6)

        def with_one_hanging():
            (warning,) = ask("H100", clouds.keys).warnings
            assert "lambda" in warning

        clouds["lambda"].fail("offers", "hang", times=None)
        yield within("The same, with one that hangs (peer: with none)", timed(with_one_hanging), ours, 5.1)


def catalog():
    seeded = random.Random(1)
    gpus = ["A100-40GB", "A100-80GB", "H100", "L4", "T4", "A10"]
    with market() as (clouds, ask):
        stocks = (
            Stock(
                seeded.choice(gpus),
                f"{seeded.uniform(0.2, 9):.3f}",
                count=seeded.choice([1, 1, 2, 4, 8]),
                spot=seeded.random() < 0.5,
                region=f"us-zone-{seeded.randrange(100)}",
            )
            for _ in range(ROWS)
        )
        clouds.catalog.add_raw("gcp", [catalog_row(stock, f"type-{n % 2000}") for n, stock in enumerate(stocks)])
        for _ in range(3):  # the first may return before the catalog has arrived
            with contextlib.suppress(Exception):
                ask("A100", provider="gcp")
        with mock.patch.dict(os.environ, GPUHUNT_CATALOG_URL=f"{clouds.catalog.url}/v3"):
            from gpuhunt import Catalog

            peer = Catalog(auto_reload=False)
            peer.load()
        for what, gpu, options, query in (
            ("A100", "A100", {}, {"gpu_name": "A100", "max_gpu_count": 1, "spot": False}),
            ("every GPU, spot too", None, {"spot": "true"}, {"min_gpu_count": 1}),
            ("one region of 100", None, {"region": "us-zone-7"}, {"min_gpu_count": 1, "spot": False}),
            ("every GPU, by value", None, {"spot": "true", "sort": "value"}, {"min_gpu_count": 1}),
        ):
            ours, theirs = medians(
                7,
                lambda gpu=gpu, options=options: timed(lambda: ask(gpu, provider="gcp", **options)),
                lambda query=query: timed(lambda: peer.query(provider=["gcp"], **query)),
            )
            yield within(f"`offers` over {ROWS:,} cached catalog rows: {what} (peer: gpuhunt)", ours, theirs, 0.1)
