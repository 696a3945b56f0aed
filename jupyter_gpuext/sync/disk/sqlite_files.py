"""A SQLite database and its side files count as one file: the one that a clean close would leave."""

from __future__ import annotations

import contextlib
import json
import os
import stat
import subprocess
import sys
import time

from ...protocol.frames import Buffer
from ...system import SAFE_READ
from ..reasons import CHANGED, HELD_OPEN, UNCLOSED, Skip
from . import sqlite_helper

SIDE_SUFFIXES = ("-wal", "-shm", "-journal")
HEADER_BYTES = 100
_MAGIC = b"SQLite format 3\0"
#: The journal mode, and the counters that SQLite sets anew in a copy.
_NOT_CONTENT = (slice(18, 20), slice(24, 28), slice(40, 44), slice(92, 100))
#: How a log, its index in either byte order, and a journal begin.
_SIDE_MAGIC = (b"\x37\x7f\x06\x82", b"\x37\x7f\x06\x83", b"\x18\xe2\x2d\x00", b"\x00\x2d\xe2\x18", b"\xd9\xd5\x05\xf9")


def is_database(head: Buffer, size: int) -> bool:
    if head[:16] != _MAGIC or head[21:24] != b"@  " or len(head) < HEADER_BYTES:
        return False
    page = head[16] << 8 | head[17] << 16
    return page >= 512 and page.bit_count() == 1 and size % page == 0


def comparable(start: Buffer) -> bytearray:
    """The start of a database, without what differs between two copies that hold the same."""
    data = bytearray(start)
    for field in _NOT_CONTENT:
        data[field] = bytes(field.stop - field.start)
    return data


def main_of(path: str) -> str | None:
    """The database to which this would belong, going by its name."""
    return path.rpartition("-")[0] if path.endswith(SIDE_SUFFIXES) else None


def is_side_content(head: Buffer) -> bool:
    return bytes(head[:4]) in _SIDE_MAGIC


def is_database_file(file: str) -> bool:
    return is_database(*_start_of(file))


def is_side_file(file: str) -> bool:
    """A file that only has such a name, or lies beside something else, is an ordinary one."""
    head, size = _start_of(file)
    main_head, main_size = _start_of(main_of(file) or "")
    if size < 0 or (main_size > 0 and not is_database(main_head, main_size)):
        return False
    return is_side_content(head) or (main_size >= 0 and not any(head[:4]))


def side_files(file: str) -> list[str]:
    """Those that SQLite would take for its own, if `file` is or becomes a database."""
    starts = {file + suffix: _start_of(file + suffix) for suffix in SIDE_SUFFIXES}
    return [side for side, (head, size) in starts.items() if size >= 0 and (is_side_content(head) or not any(head[:4]))]


def pending_logs(file: str) -> list[os.stat_result]:
    """Of the side files without which the main one may be incomplete. A reader makes none of those."""
    found = []
    for suffix in ("-wal", "-journal"):
        with contextlib.suppress(OSError):
            info = os.lstat(file + suffix)
            if info.st_size and stat.S_ISREG(info.st_mode):
                found.append(info)
    return found


def write_snapshot(file: str, copy: str) -> None:
    """Write what the database has committed to `copy`, as one file."""
    _run_helper(UNCLOSED, "snapshot", file, copy)


def state_of(file: str) -> str:
    """Changes with each later commit."""
    return json.dumps(sqlite_helper.state_of(file, "-wal"))


def write_into(file: str, new: str, expected_state: str) -> None:
    """Give a database that is open the content of `new`, in one transaction, unless it has changed meanwhile."""
    _run_helper(HELD_OPEN, "write", file, new, expected_state)


def wait_for_clock(file: str, tick_s: float) -> None:
    """After this, any write changes the time of the file that it goes to."""
    latest = max(info.st_mtime for info in (os.lstat(file), *pending_logs(file)))
    time.sleep(max(0, tick_s - abs(time.time() - latest)))


def _run_helper(if_in_use: str, *words: str) -> None:
    """A process loses its locks on a file whenever it closes that file, which our other threads do."""
    if any(os.path.islink(words[1] + suffix) for suffix in SIDE_SUFFIXES):
        raise Skip("one of the database's side files is a link")
    command = [sys.executable, "-I", "-S", sqlite_helper.__file__, *words]
    done = subprocess.run(command, stdin=subprocess.DEVNULL, capture_output=True, text=True, errors="replace")
    if done.returncode:
        raise Skip(if_in_use if done.returncode == sqlite_helper.IN_USE else done.stdout.strip() or CHANGED)


def _start_of(file: str) -> tuple[bytes, int]:
    """The size is -1 unless it is a regular file that can be read."""
    with contextlib.suppress(OSError), open(os.open(file, SAFE_READ), "rb", buffering=0) as opened:
        info = os.fstat(opened.fileno())
        if stat.S_ISREG(info.st_mode):
            return opened.read(HEADER_BYTES), info.st_size
    return b"", -1
