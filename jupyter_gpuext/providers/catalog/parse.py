"""Read one cloud's archive of the price catalog."""

from __future__ import annotations

import csv
import functools
import io
import sys
import zipfile
import zlib
from collections import defaultdict
from decimal import Decimal

from ...model.errors import Damaged
from ...model.gpus import Gpu, identify
from ...model.offers import Offer, PriceList
from ..rows import is_credible

MAX_CSV_BYTES = 300 << 20
#: A flag hides a row from older readers. These mark ordinary machines; any other may not be one.
_HARMLESS_FLAGS = {"lambda-arm", "oci-spot", "gcp-a4", "gcp-g4"}


def read_archive(archive: bytes, cloud: str, file_name: str, as_of: float) -> list[PriceList]:
    try:
        with zipfile.ZipFile(io.BytesIO(archive)) as opened:
            if opened.getinfo(f"{file_name}.csv").file_size > MAX_CSV_BYTES:
                raise zipfile.BadZipFile
            with opened.open(f"{file_name}.csv") as data:
                text = io.TextIOWrapper(data, "utf-8-sig", "replace", newline="")
                return _shelve(csv.DictReader(text, restval=""), cloud, as_of)
    except (zipfile.BadZipFile, zlib.error, csv.Error, KeyError, EOFError, RuntimeError, ValueError, OSError):
        raise Damaged("The price catalog is not in a form that we can read. Try again later.") from None


def _shelve(rows: csv.DictReader[str], cloud: str, as_of: float) -> list[PriceList]:
    if not {"instance_name", "price", "gpu_name", "gpu_count"} <= set(rows.fieldnames or ()):
        raise csv.Error
    price_lists: dict[tuple[Gpu, int, bool], PriceList] = defaultdict(list)
    # Rows repeat their values from region to region, and sharing them halves the memory.
    price = functools.cache(lambda text: round(Decimal(text), 4))
    number = functools.cache(_number)
    for row in rows:
        if not row["gpu_name"] or not _HARMLESS_FLAGS.issuperset(row.get("flags", "").split()):
            continue
        try:
            region = sys.intern(row.get("location", "")[:60])
            offer = Offer(
                cloud,
                price(row["price"]),
                sys.intern(row["instance_name"][:100]),
                identify(row["gpu_name"], number(row.get("gpu_memory", "")), row.get("gpu_vendor")),
                int(row["gpu_count"]),
                region,
                spot=row.get("spot", "").lower() == "true",
                secure=cloud != "runpod" or "-" in region,  # its community hosts have only a country
                cpus=number(row.get("cpu", "")),
                ram_gb=number(row.get("memory", "")),
                as_of=as_of,
            )
            if is_credible(offer):
                price_lists[offer.gpu, offer.gpu_count, offer.spot].append(offer)
        except (ValueError, ArithmeticError):
            continue
    return [sorted(price_list, key=lambda offer: offer.price_per_hour) for price_list in price_lists.values()]


def _number(text: str) -> float | None:
    return value if text and 0 < (value := float(text)) < 1e9 else None
