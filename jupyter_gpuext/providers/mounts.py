"""Make a volume appear at `~/volume` on a box. Every step is safe to repeat."""

from __future__ import annotations

import re
import shlex

from ..link.transport import Finished, Transport, run
from ..model.errors import UsageError
from ..model.offers import Volume
from ..model.text import last_lines

VOLUME_PATH = "~/volume"
_PLACE = '"$HOME/volume"'
#: Succeeds where the volume is mounted and the login can write to it.
IS_USABLE = f'mountpoint -q {_PLACE}/. && f=$(mktemp {_PLACE}/.gpuext-XXXXXX) && rm "$f"'
#: So much of each end of a disk must be zeros. Partition tables, filesystems and RAID all mark one end or the other.
BLANK_BYTES = 64 << 20


async def attempt(transport: Transport, script: str) -> Finished:
    return await run(transport, "sh -c " + shlex.quote(script))


async def link(transport: Transport, mount_point: str) -> bool:
    """For a volume that the provider mounts. Returns whether it has done so yet."""
    source = shlex.quote(mount_point)
    return not (await attempt(transport, f"mountpoint -q {source} && ln -sfn {source} {_PLACE}")).status


async def disk_with_serial(transport: Transport, serial: str) -> str | None:
    rows = (line.split() for line in (await attempt(transport, "lsblk -dnrpo NAME,SERIAL")).output.splitlines())
    return next((row[0] for row in rows if row[1:] == [serial]), None)


async def mount_disk(transport: Transport, disk: str, volume: Volume, *, may_be_blank: bool) -> None:
    """A fault here lies with the volume, so it is a `UsageError`: another box would do no better."""

    async def must(script: str, to: str) -> str:
        done = await attempt(transport, script)
        if done.status:
            reason = last_lines(done.errors or done.output) or f"exit status {done.status}"
            raise UsageError(f"Could not {to} the volume {volume} ({reason}). Check it from a machine of your own.")
        return done.output

    if (await attempt(transport, f"mountpoint -q {_PLACE}")).status:
        each = 'echo "gpuext:$p:$(sudo -n blkid -p -o value -s USAGE "$p")"'
        parts = await must(f"for p in $(lsblk -nrpo NAME {shlex.quote(disk)}); do {each}; done", "read")
        found = re.findall(r"gpuext:(\S+):filesystem", parts)
        if not found and may_be_blank and await _is_blank(transport, shlex.quote(disk)):
            await must(f"sudo -n mkfs.ext4 -q -m 0 {shlex.quote(disk)} </dev/null", "make a filesystem on")
            found = [disk]
        if len(found) != 1:
            holds = "several filesystems" if found else "no filesystem, and we cannot prove that it is blank"
            raise UsageError(f"The volume {volume} has {holds}, so it was left as it is. Give it one filesystem.")
        await must(f"sudo -n mkdir -p {_PLACE} && sudo -n mount {shlex.quote(found[0])} {_PLACE}", "mount")
    await must(f'[ -w {_PLACE} ] || sudo -n chown "$(id -u):$(id -g)" {_PLACE}', "write to")


async def _is_blank(transport: Transport, disk: str) -> bool:
    """A tool that fails proves nothing: blkid must say that it found no mark, which is its status 2."""
    zeros = f"sudo -n cmp -s -n {BLANK_BYTES}"
    script = (
        f"sudo -n blkid -p {disk}; [ $? = 2 ] && size=$(sudo -n blockdev --getsize64 {disk}) && "
        f"{zeros} {disk} /dev/zero && {zeros} -i $((size - {BLANK_BYTES})):0 {disk} /dev/zero"
    )
    return not (await attempt(transport, script)).status
