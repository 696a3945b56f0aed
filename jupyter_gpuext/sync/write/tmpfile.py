"""Linux's quick way to make a new file appear whole: write it with `O_TMPFILE`, then link it."""

from __future__ import annotations

import errno
import os

from ...protocol.entries import Entry
from ...protocol.frames import Buffer
from ...system import SAFE_READ
from ..disk.stamps import set_time, stamp_if_untouched
from .staging import write_all

_FLAGS = getattr(os, "O_TMPFILE", 0)
_UNSUPPORTED = (errno.EOPNOTSUPP, errno.EISDIR, errno.EINVAL, errno.EPERM, errno.EXDEV, errno.ENOSYS)


class TmpFileWriter:
    """Creates one batch's new files, a third faster than staging does. A kill leaves nothing behind."""

    def __init__(self) -> None:
        self.is_supported = bool(_FLAGS) and os.path.isdir("/proc/self/fd")
        self._own_fds = os.open("/proc/self/fd", os.O_RDONLY) if self.is_supported else -1
        self._folder = ""
        self._folder_fd = -1

    def close(self) -> None:
        self.leave_folder()
        if self._own_fds >= 0:
            os.close(self._own_fds)

    def create(self, target: str, data: Buffer, new: Entry) -> int | None:
        """Returns the file's stamp if that can be trusted. Raises `FileExistsError` rather than replace anything.

        If `is_supported` is false afterwards, nothing was done.
        """
        folder, _, name = target.rpartition("/")
        if folder != self._folder:
            self.leave_folder()
            self._folder_fd = os.open(folder, SAFE_READ)
            self._folder = folder
        try:
            fd = os.open(".", _FLAGS | os.O_WRONLY, 0o777 if new.executable else 0o666, dir_fd=self._folder_fd)
            try:
                write_all(fd, data)
                set_time(fd, new.mtime_ns)
                os.link(str(fd), name, src_dir_fd=self._own_fds, dst_dir_fd=self._folder_fd)
                info = os.fstat(fd)
            finally:
                os.close(fd)
        except OSError as error:
            if error.errno not in _UNSUPPORTED:
                raise
            self.is_supported = False
            return None
        return stamp_if_untouched(info, new)

    def leave_folder(self) -> None:
        if self._folder:
            os.close(self._folder_fd)
            self._folder = ""
