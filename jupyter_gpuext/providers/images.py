"""What `--image` means at every provider: the presets, and what an image's name says about the machine it needs."""

from __future__ import annotations

import re
from collections.abc import Callable, Iterable, Mapping
from dataclasses import replace

from ..model.errors import ProviderError
from ..model.offers import Offer
from ..model.text import printable, some, suggestion

PRESETS = ("pytorch", "tensorflow", "jax", "cuda", "rocm")
#: Gives an offer with its `image` filled in, or None where that machine cannot run it.
Fit = Callable[[Offer], Offer | None]

JAX_CONTAINER = "nvcr.io/nvidia/jax:25.01-py3"
ROCM_CONTAINER = "rocm/pytorch:rocm6.4.3_ubuntu24.04_py3.12_pytorch_release_2.6.0"
TENSORFLOW_CONTAINER = "vastai/tensorflow:2.19.0-cuda-12.4.1"
_UNSTATED_CUDA = {JAX_CONTAINER: 12.8}
_CUDA = re.compile(r"cuda[-_:]?(1[0-9])[.-]([0-9])|cu(?:da)?(1[0-9])([0-9])[0-9]?(?![0-9])")
#: A bare word is not taken for one, since a mistyped preset would then be rented and never start.
_DOCKER = re.compile(r"(?=.*[/:])([\w.-]+(:[0-9]+)?/)?[a-z0-9][a-z0-9._/-]*(:@?\w[\w.-]*)?(@sha256:\w{64})?", re.ASCII)
#: NVIDIA publishes these for both kinds of processor under one name.
_BOTH_PROCESSORS = re.compile(r"(nvcr\.io/|docker\.io/)?nvidia/(cuda|jax|pytorch|tensorflow):")


class NoImage(ProviderError):
    """The provider has no such image, whatever is in stock."""


def normal(text: str) -> str:
    """Put a preset in lower case. Any other name keeps its case."""
    return text.lower() if text.lower() in PRESETS else text


def vendor_of(name: str) -> str | None:
    """Whose GPUs the image is for, if its name says."""
    name = name.lower()
    if "rocm" in name:
        return "AMD"
    return "NVIDIA" if name in PRESETS or "cuda" in name or "nvidia" in name or cuda_of(name) else None


def cuda_of(name: str) -> float:
    """The CUDA version in an image's name, or 0."""
    found = _CUDA.search(name.lower())
    return float(".".join(filter(None, found.groups()))) if found else _UNSTATED_CUDA.get(name, 0)


def lacking(wanted: str, known: Iterable[str] = ()) -> NoImage:
    if wanted in PRESETS:
        return NoImage("It has no such image.")
    names = sorted(set(known))
    hint = suggestion(wanted, names) or (f" It has {some(names, 8)}." if names else "")
    return NoImage(printable(f"It has no image of that name.{hint}"))


def needing_key() -> NoImage:
    return NoImage("Its images cannot be looked up without a key.")


def container(wanted: str, presets: Mapping[str, str]) -> Fit:
    """For a provider that runs any Docker image."""
    name = presets.get(wanted, wanted)
    if not _DOCKER.fullmatch(name):
        raise NoImage("It takes a Docker reference with an owner or a tag, such as ubuntu:24.04.")
    is_arm = bool(re.search("arm64|aarch64", name))
    is_both = _BOTH_PROCESSORS.match(name)
    cuda = cuda_of(name)
    return lambda offer: replace(offer, image=name, image_cuda=cuda) if is_both or offer.is_arm == is_arm else None
