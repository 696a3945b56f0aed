"""Check that a rented box is what was sold, before anything of the user's goes onto it."""

from __future__ import annotations

import asyncio
import contextlib
import re

from ...link.shell import facts, sh
from ...link.tasks import polls, within
from ...link.transport import Transport, run
from ...model.errors import Unhealthy
from ...model.gpus import MEMORY_TOLERANCE, MODELS, Gpu, identify
from ...model.offers import Offer
from ...model.text import counted, last_lines
from ...providers.mounts import IS_USABLE, VOLUME_PATH
from ...settings import Settings

TIMEOUT_S = 90
#: A driver can take a moment longer to load than sshd.
DRIVER_S = 20
#: A filesystem is smaller than its disk, and the image is on it too.
DISK_SHARE = 0.8
MIN_FREE_GB = 5
#: Another model is kept if it has this much of the speed of the one that was sold.
LIKE_SHARE = 0.9
#: The one that uv will use. A box that names it in a file, or has no curl, is not asked.
_ASK_INDEX = (
    'u=${UV_DEFAULT_INDEX:-$UV_INDEX_URL}; [ -z "$u" ] && { [ -n "$UV_CONFIG_FILE" ] || [ -e /etc/uv/uv.toml ] || '
    '[ -e "$HOME/.config/uv/uv.toml" ]; } && exit; u=${u:-https://pypi.org/simple}; '
    's=$(echo "url = ${u%/}/pip/" | curl -sIL -K - -m 10 --retry 1 -o /dev/null -w %{http_code}); '
    "echo gpuext:index=$s $?"
)
#: curl's exit statuses.
_NO_CONNECTION = ("6", "7", "28", "35", "52", "56")
_TOOLS = {
    "NVIDIA": "nvidia-smi --query-gpu=name,memory.total,driver_version --format=csv,noheader,nounits",
    "AMD": "PATH=$PATH:/opt/rocm/bin rocm-smi --showproductname",
    "Tenstorrent": "ls /dev/tenstorrent",
}
_SCRIPT = (
    "{tool} 2>&1 | sed s/^/gpuext:gpu=/; nvidia-smi 2>/dev/null | grep CUDA | sed s/^/gpuext:cuda=/; "
    'df -Pk "$HOME" | tail -n 1 | sed s/^/gpuext:disk=/'
)


class _NoDriver(Unhealthy):
    pass


async def check(transport: Transport, offer: Offer, settings: Settings) -> None:
    async def once() -> None:
        script = _SCRIPT.format(tool=_TOOLS.get(offer.gpu.vendor or "NVIDIA", "true"))
        if offer.volume:
            script += f"; {IS_USABLE} && echo gpuext:volume=usable"
        try:
            output = (await within(run(transport, sh(script)), TIMEOUT_S)).output
        except asyncio.TimeoutError:
            raise Unhealthy(f"Its GPU did not answer within {TIMEOUT_S} seconds.") from None
        judge(output, offer, settings)

    async for _ in polls(min(DRIVER_S, settings.boot_timeout)):
        with contextlib.suppress(_NoDriver):
            return await once()
    return await once()


async def check_index(transport: Transport) -> None:
    with contextlib.suppress(asyncio.TimeoutError):  # then the installer will tell
        output = (await within(run(transport, sh(_ASK_INDEX)), TIMEOUT_S)).output
        for status, curls in (line.partition(" ")[::2] for line in facts(output, "index")):
            if curls.strip() in _NO_CONNECTION or re.fullmatch("403|5..", status):
                raise Unhealthy("It cannot reach its package index.")


def judge(output: str, offer: Offer, settings: Settings) -> None:
    lines = facts(output, "gpu")
    vendor = offer.gpu.vendor or "NVIDIA"
    if vendor == "NVIDIA":
        count = _nvidia_gpus(lines, offer)
        cuda = re.search(r"CUDA[ A-Z]* Version *: *([0-9]+\.[0-9]+)", " ".join(facts(output, "cuda")))
        if cuda and float(cuda[1]) < settings.min_cuda:
            raise Unhealthy(f"Its driver stops at CUDA {cuda[1]}, and --min-cuda is {settings.min_cuda:g}.")
        if cuda and float(cuda[1]) < offer.image_cuda:
            raise Unhealthy(f"Its driver stops at CUDA {cuda[1]}, and the image needs {offer.image_cuda:.1f}.")
    else:
        count = len(set(re.findall(r"^(?:GPU\[)?([0-9]+)(?:\]|$)", "\n".join(lines), re.MULTILINE)))
    if not count:
        raise _NoDriver(f"Its GPU driver does not work ({last_lines(' '.join(lines))[:200] or 'no answer'}).")
    if count < offer.gpu_count:
        raise Unhealthy(f"It has {counted(count, 'GPU')}, and {offer.gpu_count} were sold.")
    if disk := re.search(r" ([0-9]{1,15}) +[0-9]+ +([0-9]{1,15}) +[0-9]+%", " ".join(facts(output, "disk"))):
        size_gb, free_gb = (int(blocks) * 1024 / 1e9 for blocks in disk.groups())
        if size_gb < DISK_SHARE * settings.disk or free_gb < MIN_FREE_GB:
            raise Unhealthy(f"Its disk has {free_gb:.0f} of {size_gb:.0f} GB free, and --disk is {settings.disk:g}.")
    if offer.volume and not facts(output, "volume"):
        raise Unhealthy(f"The volume {offer.volume} is not mounted at {VOLUME_PATH}, or cannot be written to.")


def _is_as_good(gpu: Gpu, sold: Gpu) -> bool:
    figures = [(gpu.tflops, sold.tflops), (gpu.bandwidth, sold.bandwidth)]
    is_as_new = (gpu.compute_capability or 0) >= (sold.compute_capability or 0)
    return is_as_new and all((got or 0) >= LIKE_SHARE * (wanted or 0) for got, wanted in figures)


def _nvidia_gpus(lines: list[str], offer: Offer) -> int:
    rows = [row for line in lines if (row := re.fullmatch(r"(.{1,80}), *([0-9]{1,7}|\[.*\]), *[0-9.]+\s*", line))]
    for row in rows:
        gpu = identify(row[1], int(row[2]) / 1024 if row[2].isdigit() else None)
        sold = offer.gpu
        is_other = gpu.name in MODELS and sold.name in MODELS and gpu.name != sold.name and not _is_as_good(gpu, sold)
        is_smaller = row[2].isdigit() and (gpu.memory_gb or 0) < (1 - MEMORY_TOLERANCE) * (sold.memory_gb or 0)
        if is_other or is_smaller:
            raise Unhealthy(f"Its GPU is {last_lines(str(gpu))}, and {sold} was sold.")
    return len(rows)
