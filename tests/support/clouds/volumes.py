"""Storage that outlives a box: a folder, and for a block device a sparse file that stands for its raw bytes."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

DISK_BYTES = 2**30
#: What the stand-ins for mkfs and blkid write and look for, at the start of a disk.
FILESYSTEM_MARK = b"ext4"


@dataclass(eq=False)
class Volume:
    id: str
    name: str
    region: str
    folder: Path
    #: If False, the cloud accepts it at the launch and then fails to mount it.
    mounts: bool = True
    #: The instance that has it, where only one can.
    holder: Any = None
    attachment: Any = None  # moto's record of that
    #: Its bill, if the product made it.
    bill: Any = None

    def __post_init__(self):
        self.folder.mkdir(parents=True, exist_ok=True)

    @property
    def disk(self):
        return self.folder.with_suffix(".disk")

    def write_raw(self, data, at=0):
        with open(self.disk, "r+b" if self.disk.exists() else "wb") as disk:
            disk.truncate(DISK_BYTES)
            disk.seek(at)
            disk.write(data)

    @property
    def has_filesystem(self):
        with open(self.disk, "rb") as disk:
            return disk.read(len(FILESYSTEM_MARK)) == FILESYSTEM_MARK
