"""Carry our folder from one virtual machine to the next, as one archive on a network filesystem, or from an old disk.

The box itself always works on its own disk, where file events, locks and sockets behave.
"""

from __future__ import annotations

from ...link.tasks import Progress, polls
from ...link.transport import Transport
from ...model.errors import BoxGone, Transient
from ...model.guard import COPY_S, UNDER_WAY
from ...model.text import last_lines
from ...model.units import format_duration
from .. import mounts
from ..adapter import MOUNT_S
from . import background_copy
from .background_copy import HOME

_UNPACKED = f"{HOME}/.gpuext-unpacked"
IS_UNPACKED = f"[ -e {_UNPACKED} ]"
_NO_COPY = 66
#: In a home folder. The environment's Python may be one that uv fetched. Only this format keeps exact times.
_PACK = "sudo -n tar --format=posix --sparse -cf {to} .gpuext $(ls -d .local/share/uv 2>/dev/null)"
_UNPACK = f"mkdir -p {HOME}/.local/share && sudo -n tar -C {HOME} -xpf"
#: A network filesystem that hangs must not keep the guard from ending the bill.
_BRIEFLY = "timeout 30"
_SEAL = f"sync && touch {_UNPACKED}"


def script(place: str, relaunch: int) -> str:
    """See `background_copy`. Status 1 from tar means that a file changed meanwhile, as the guard's own count does."""
    part = f"{place}/part-$id"
    pack = f"cd {HOME} && {_PACK.format(to='$1')}; [ $? -le 1 ] && sudo -n sync $1 && echo READY || echo FAILED"
    return background_copy.script(
        relaunch,
        begin=f"{_BRIEFLY} sh -c 'mountpoint -q {place} && sudo -n rm -f {place}/part-*' && "
        f"{{ setsid sh -c '{pack}' sh {part} </dev/null >$w/$id 2>/dev/null & }}",
        state="cat $w/$id",
        finish=f"{{ [ ! -e {part} ] || sudo -n mv {part} {_archive(place)}; }} && [ -e {_archive(place)} ] && sync",
    )


def remove(place: str) -> str:
    return f"{_BRIEFLY} sh -c 'sudo -n rm -f {_archive(place)} {place}/part-*'"


async def make(transport: Transport, copying: str, progress: Progress) -> None:
    """`copying` is from `script`."""
    async for waited in polls(COPY_S):
        progress(f"Copying the box's work to storage: {format_duration(waited)}")
        done = await mounts.attempt(transport, copying)
        if done.status != UNDER_WAY:
            break
    if done.status:
        raise background_copy.NotKept(f"Its work could not be copied ({last_lines(done.errors) or 'no storage'}).")


async def unpack(transport: Transport, place: str) -> None:
    async for _ in polls(MOUNT_S):
        if not (await mounts.attempt(transport, f"mountpoint -q {place}")).status:
            break
    else:
        raise Transient("The storage with its work was not mounted.")
    is_there = f"ls {place} >/dev/null && {{ [ -e {_archive(place)} ] || exit {_NO_COPY}; }}"
    await _fill(transport, f"{is_there} && {_UNPACK} {_archive(place)}")


async def take_from_disk(transport: Transport, disk: str) -> None:
    """`disk` was the last machine's own, and has several partitions."""
    old = "/mnt/gpuext-old"
    status = "/tmp/.gpuext-packed"
    copy = f"(cd {old}{HOME} && {_PACK.format(to='-')}; echo $? >{status}) | {{ {_UNPACK} -; }}"
    await _fill(
        transport,
        f"ok=false; for p in $(lsblk -nrpo NAME {disk}); do sudo -n umount {old} 2>/dev/null; sudo -n mkdir -p {old}; "
        f'if sudo -n mount "$p" {old} 2>/dev/null && [ -d {old}{HOME}/.gpuext ]; then '
        f'{copy} && [ "$(cat {status})" = 0 ] && ok=true; break; fi; done; sudo -n umount {old}; $ok',
    )


async def _fill(transport: Transport, copying: str) -> None:
    done = await mounts.attempt(transport, f"{IS_UNPACKED} || {{ {copying} && {_SEAL}; }}")
    if done.status == _NO_COPY:
        raise BoxGone("It ended with all its work at home, and left no copy.")
    if done.status:
        raise Transient(f"Its work could not be put back ({last_lines(done.errors) or 'it was not found'}).")


def _archive(place: str) -> str:
    return f"{place}/work.tar"
