"""PyTorch's builds for Linux, and which of them run on a GPU under a driver.

From its RELEASE.md, `.ci/manywheel/build_cuda.sh` and `torch/cuda/__init__.py`.
"""

from __future__ import annotations

import re
from typing import NamedTuple


class Build(NamedTuple):
    """One of PyTorch's CUDA builds, and the GPUs that it supports."""

    cuda: float
    #: The compute capabilities that it has kernels for.
    oldest: float
    newest: float
    #: The one that `pip install torch` brings.
    is_on_pypi: bool = False

    @property
    def backend(self) -> str:
        """As uv and PyTorch's index name it."""
        return f"cu{round(10 * self.cuda)}"


_HOPPER = 9.0
_BLACKWELL = 12.9
_LEGACY = Build(12.6, 5.0, _HOPPER)
_CUDA_11 = Build(11.8, 3.7, _HOPPER)
#: From each release on. A newer one than these is taken to be like the last.
_RELEASES = {
    (2, 0): [Build(11.7, 3.7, 8.9, True), _CUDA_11],
    (2, 1): [_CUDA_11, Build(12.1, 5.0, _HOPPER, True)],
    (2, 4): [_CUDA_11, Build(12.1, 5.0, _HOPPER, True), Build(12.4, 5.0, _HOPPER)],
    (2, 5): [_CUDA_11, Build(12.1, 5.0, _HOPPER), Build(12.4, 5.0, _HOPPER, True)],
    (2, 6): [_CUDA_11, Build(12.4, 5.0, _HOPPER, True), _LEGACY],
    (2, 7): [_CUDA_11, Build(12.6, 5.0, _HOPPER, True), Build(12.8, 7.5, _BLACKWELL)],
    (2, 8): [_LEGACY, Build(12.8, 7.0, _BLACKWELL, True), Build(12.9, 7.0, _BLACKWELL)],
    (2, 9): [_LEGACY, Build(12.8, 7.0, _BLACKWELL, True), Build(13.0, 7.5, _BLACKWELL)],
    (2, 11): [_LEGACY, Build(12.8, 7.5, _BLACKWELL), Build(13.0, 7.5, _BLACKWELL, True)],
    (2, 12): [_LEGACY, Build(13.0, 7.5, _BLACKWELL, True), Build(13.2, 7.5, _BLACKWELL)],
}
#: For ARM, the builds begin with these: CUDA, compute capability, and the release whose file on PyPI is not for CPUs.
_ARM_CUDA = 12.4
_ARM_CAPABILITY = 8.0
_ARM_ON_PYPI = (2, 11)


def fitting(version: str, capability: float | None, cuda: float | None, *, is_arm: bool = False) -> list[Build] | None:
    """Best first. `cuda` is where the driver stops. What is not known rules nothing out. None for too old a release.

    An empty `version` stands for the newest.
    """
    numbers = re.match(r"(\d{1,4})\.(\d{1,4})", version)
    release = (int(numbers[1]), int(numbers[2])) if numbers else max(_RELEASES)
    if not (since := max((one for one in _RELEASES if one <= release), default=None)):
        return None
    builds = _RELEASES[since]
    if is_arm:
        builds = [
            one._replace(oldest=_ARM_CAPABILITY, is_on_pypi=one.is_on_pypi and release >= _ARM_ON_PYPI)
            for one in builds
            if one.cuda >= _ARM_CUDA
        ]
    # A driver also runs the later builds of its own major version, if not all that they can do.
    runs = [
        one
        for one in builds
        if (not capability or one.oldest <= capability <= one.newest) and (not cuda or int(one.cuda) <= cuda)
    ]
    whole = sorted((one for one in runs if not cuda or one.cuda <= cuda), key=lambda one: (one.is_on_pypi, one.cuda))
    return [*reversed(whole), *(one for one in runs if one not in whole)]
