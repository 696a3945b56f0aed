"""Which AMI a box at AWS starts from."""

from __future__ import annotations

import re
from dataclasses import replace
from typing import Any

from ....model.errors import NoCapacity
from ....model.offers import Offer
from ...accounts import Account
from ...images import PRESETS, Fit, NoImage, lacking, needing_key
from .client import call, in_every_region, where

#: Amazon's names, by preset and by whether the processor is ARM.
NAMES = {
    ("cuda", False): "Deep Learning Base OSS Nvidia Driver GPU AMI (Ubuntu 24.04) *",
    ("cuda", True): "Deep Learning ARM64 Base OSS Nvidia Driver GPU AMI (Ubuntu 24.04) *",
    ("pytorch", False): "Deep Learning OSS Nvidia Driver AMI GPU PyTorch * (Ubuntu 24.04) *",
    ("pytorch", True): "Deep Learning ARM64 AMI OSS Nvidia Driver GPU PyTorch * (Ubuntu 24.04) *",
    ("tensorflow", False): "Deep Learning OSS Nvidia Driver AMI GPU TensorFlow * (Ubuntu 22.04) *",
}
_NOT_UBUNTU = re.compile("amazon linux|amzn|al20[0-9]{2}|windows|rhel|suse|debian", re.IGNORECASE)


async def fit(account: Account, wanted: str) -> Fit:
    if (wanted, False) in NAMES:
        return lambda offer: replace(offer, image=name) if (name := NAMES.get((wanted, offer.is_arm))) else None
    if not re.fullmatch("ami-[0-9a-f]{8,17}", wanted):
        raise lacking(wanted) if wanted in PRESETS else NoImage("It takes the id of an AMI.")
    if not account.key:
        raise needing_key()

    async def look(regional: Account) -> list[tuple[str, Any]]:
        return [(regional.region, image) for image in await _described(regional, wanted)]

    if not (found := await in_every_region(account, look)):
        raise NoImage("It has no such AMI in a region of this account.")
    region, image = found[0]
    if _NOT_UBUNTU.search(f"{image.get('Name')} {image.get('Platform')}"):
        raise NoImage("That AMI is not Ubuntu, and we log in as ubuntu.")
    place = (region, image.get("Architecture") == "arm64")
    return lambda offer: replace(offer, image=wanted) if (offer.region, offer.is_arm) == place else None


async def newest(account: Account, offer: Offer) -> Any:
    if not (images := await _described(account, offer.image or NAMES["cuda", offer.is_arm])):
        raise NoCapacity(f"AWS has no {'such image' if offer.image else 'image with a driver'} in {account.region}.")
    return max(images, key=lambda one: one.get("CreationDate", ""))


async def _described(account: Account, name: str) -> list[Any]:
    """Anybody can publish an image under one of Amazon's names."""
    if name.startswith("ami-"):
        reply = await call(account, "describe_images", Filters=where("image-id", name))
    else:
        reply = await call(account, "describe_images", Owners=["amazon"], Filters=where("name", name))
    return list(reply["Images"])
