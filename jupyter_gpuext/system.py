"""Every call that differs between Linux, macOS and Windows."""

from __future__ import annotations

import contextlib
import ctypes
import errno
import functools
import io
import json
import os
import re
import secrets
import shlex
import shutil
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import psutil

POSIX = os.name == "posix"
LINUX = sys.platform == "linux"
BOX_VARIABLE = "GPUEXT_BOX"
#: Keeps a read from following a link or waiting on a FIFO swapped in for a file.
SAFE_READ = os.O_RDONLY | sum(getattr(os, flag, 0) for flag in ("O_NOFOLLOW", "O_NONBLOCK", "O_BINARY"))
RAW_WRITE = os.O_WRONLY | os.O_CREAT | getattr(os, "O_BINARY", 0)

_PAUSES_S = (0.01, 0.05, 0.2, 0.5, 1)
_AT_CWD, _NO_REPLACE = -100, 1
_LARGE_PAGE, _ADVISE_LARGE = 2 << 20, 14
_SHARED_FILESYSTEMS = re.compile(
    r"nfs|cifs|smb|afp|afs|9p|drvfs|v(irtio|box)|prl_|fuse(?!blk)|fakeowner|lustre|gpfs|ceph"
)
_WINDOWS_FORBIDDEN = re.compile(
    r'[<>:"\\|?*\x00-\x1f]|[. ]$|~[0-9]|^(con|prn|aux|nul|com[0-9]|lpt[0-9])(\.|$)', re.IGNORECASE
)
_INTERMEDIATE = """
import os, subprocess, sys
def start(**apart):
    print(subprocess.Popen(sys.argv[1:], stdin=subprocess.DEVNULL, stdout=sys.stderr, **apart).pid)
if os.name == "posix":
    start(start_new_session=True)
else:
    flags = subprocess.CREATE_NO_WINDOW | subprocess.CREATE_NEW_PROCESS_GROUP
    try:
        start(creationflags=flags | subprocess.CREATE_BREAKAWAY_FROM_JOB)
    except PermissionError:  # the job that we are in lets nothing out
        start(creationflags=flags)
"""


def private_dir(path: Path) -> Path:
    """Create `path`, and any missing parent, for this user alone."""
    if not path.is_dir():
        if not path.parent.exists():
            private_dir(path.parent)
        path.mkdir(mode=0o700, exist_ok=True)
    return path


def private_opener(path: str, flags: int) -> int:
    return os.open(path, flags, 0o600)


def write_atomically(path: Path, data: bytes | memoryview, *, durable: bool = False) -> None:
    """Replace `path` with a private file: a reader sees the old content or the new, never a part."""
    staged = path.with_name(f".{path.name}.{secrets.token_hex(4)}")
    try:
        with open(staged, "wb", opener=private_opener) as file:
            file.write(data)
            if durable:
                file.flush()
                _sync_through_cache(file.fileno())
        _replace_patiently(staged, path)
    except BaseException:
        staged.unlink(missing_ok=True)
        raise


def _sync_through_cache(fd: int) -> None:
    if sys.platform == "darwin":  # where `fsync` leaves the data in the drive's cache
        import fcntl

        with contextlib.suppress(OSError):  # not every filesystem has it
            fcntl.fcntl(fd, fcntl.F_FULLFSYNC)
            return
    os.fsync(fd)


def _replace_patiently(source: Path, target: Path) -> None:
    """Windows refuses while another process, such as a virus scanner, has either file open."""
    for pause_s in () if POSIX else _PAUSES_S:
        with contextlib.suppress(PermissionError):
            return os.replace(source, target)
        time.sleep(pause_s)
    return os.replace(source, target)


def write_marker(path: Path, value: object) -> None:
    """Keep a small JSON value across a crash of the process, cheaply enough to do it for every cell.

    It is written over the old one: to truncate or to rename would make ext4 wait for the disk.
    """
    with contextlib.suppress(OSError):
        fd = private_opener(str(path), os.O_WRONLY | os.O_CREAT)
        try:
            os.write(fd, json.dumps(value).encode() + b"\n")
        finally:
            os.close(fd)


def read_marker(path: Path) -> Any:
    """None if there is none."""
    with contextlib.suppress(OSError, ValueError):
        return json.loads(path.read_bytes().partition(b"\n")[0])
    return None


def sync_disks() -> None:
    if sys.platform != "win32":
        os.sync()


def sync_file(path: str) -> None:
    # Windows flushes only a file that is open for writing. Elsewhere that would look like an edit.
    fd = os.open(path, SAFE_READ if POSIX else os.O_RDWR)
    try:
        os.fsync(fd)
    finally:
        os.close(fd)


@functools.cache
def c_function(name: str) -> Any:
    """A call of Linux's C library that `os` lacks, or None."""
    return getattr(ctypes.CDLL(None, use_errno=True), name, None) if LINUX else None


def prefer_large_pages(memory: memoryview) -> None:
    """For memory that is about to be filled, which otherwise costs a fault for every 4 KiB."""
    if advise := c_function("madvise"):
        start = ctypes.addressof(ctypes.c_char.from_buffer(memory))
        skipped = -start % _LARGE_PAGE
        if len(memory) > skipped:
            advise(ctypes.c_void_p(start + skipped), ctypes.c_size_t(len(memory) - skipped), _ADVISE_LARGE)


def c_error() -> OSError:
    return OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))


def give_back_free_memory() -> None:
    """glibc keeps what was freed between blocks that are still in use, so a long-lived process would only grow."""
    if trim := c_function("malloc_trim"):
        trim(0)


def rename_unless_taken(source: str, target: str) -> None:
    """Raises `FileExistsError`. Linux and Windows check and rename in one step."""
    if rename := c_function("renameat2"):
        if rename(_AT_CWD, os.fsencode(source), _AT_CWD, os.fsencode(target), _NO_REPLACE) == 0:
            return
        if (error := c_error()).errno not in (errno.EINVAL, errno.ENOSYS, errno.EPERM, errno.EOPNOTSUPP):
            raise error
    if os.path.lexists(target):
        raise FileExistsError(errno.EEXIST, os.strerror(errno.EEXIST))
    os.rename(source, target)


def is_on_shared_disk(path: str) -> bool:
    """Whether another machine, or the host of this virtual one, can write there without our being told."""
    with contextlib.suppress(OSError, psutil.Error):
        mounts = [mount for mount in psutil.disk_partitions(all=True) if Path(path).is_relative_to(mount.mountpoint)]
        if mounts:
            return bool(_SHARED_FILESYSTEMS.match(max(reversed(mounts), key=lambda m: len(m.mountpoint)).fstype))
    return False


def socket_dir() -> Path:
    """A new private folder whose path leaves room in the 100 bytes that a socket's name may have."""
    short = len(tempfile.gettempdir()) < 60 or not POSIX
    return Path(tempfile.mkdtemp(prefix="gpuext-", dir=None if short else "/tmp"))


def windows_forbids(name: str) -> bool:
    return bool(_WINDOWS_FORBIDDEN.search(name))


def name_is_forbidden(name: str) -> bool:
    if LINUX:
        return False
    is_not_unicode = not name.isascii() and any("\ud800" <= letter <= "\udfff" for letter in name)
    return is_not_unicode or (not POSIX and windows_forbids(name))


def quote_command(argv: Sequence[str]) -> str:
    return shlex.join(argv) if POSIX else subprocess.list2cmdline(argv)


def shell_argv(script: str, path: str | None) -> list[str]:
    """Runs a line that the user wrote. Where there is bash, a failure anywhere in a pipeline counts."""
    if not POSIX:
        return [shutil.which("powershell", path=path) or "powershell", "-NoProfile", "-Command", script]
    bash = shutil.which("bash", path=path)
    return [bash, "-o", "pipefail", "-c", script] if bash else ["/bin/sh", "-c", script]


def change_environ(change: Mapping[str, str | None]) -> None:
    for name, value in change.items():
        if value is None:
            os.environ.pop(name, None)
        else:
            os.environ[name] = value


def module_command(module: str) -> list[str]:
    """As `python -m`, which would import from the folder that it starts in, where a box may write."""
    if sys.version_info >= (3, 11):
        return [sys.executable, "-P", "-m", module]
    leave_folder = "import sys; sys.path[:] = filter(None, sys.path); import runpy"
    return [sys.executable, "-c", f"{leave_folder}; runpy.run_module({module!r}, run_name='__main__')"]


def write_launcher(stem: Path, argv: Sequence[str]) -> Path:
    """Write a program that runs `argv` with its own arguments added."""
    if POSIX:
        path, text = stem, f'#!/bin/sh\nexec {shlex.join(argv)} "$@"\n'
    else:
        path, text = stem.with_suffix(".cmd"), f"@{subprocess.list2cmdline(argv)} %*\n"
    path.write_text(text)
    path.chmod(0o700)
    return path


def spawn_detached(argv: Sequence[str], *, cwd: Path, log: Path, environ: Mapping[str, str]) -> int:
    """Start a process outside our process tree, which editors kill whole. Returns its id."""
    with open(log, "ab", opener=private_opener) as output:
        intermediate = subprocess.run(
            [sys.executable, "-I", "-S", "-c", _INTERMEDIATE, *argv],
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=output,
            cwd=cwd,
            env=environ,
            start_new_session=POSIX,  # a notebook's interrupt goes to its kernel's whole process group
        )
    if intermediate.returncode:
        raise ChildProcessError(f"{argv[0]} could not be started. See {log}.")
    return int(intermediate.stdout)


def skip_slow_imports() -> None:
    """For processes of our own: jsonschema's grammar of a format that we never check, and httpx's command line."""
    for optional in ("rfc3987_syntax", "httpx._main"):
        sys.modules[optional] = None  # type: ignore[assignment]


def interrupt_when_told_to_end() -> None:
    """SIGTERM, and a terminal that closes, raise KeyboardInterrupt, so that clean-ups run."""

    def on_hang_up(*_: object) -> None:
        for fd in (0, 1, 2):
            os.dup2(os.open(os.devnull, os.O_RDWR), fd)
        raise KeyboardInterrupt

    signal.signal(signal.SIGTERM, signal.default_int_handler)
    if sys.platform != "win32" and signal.getsignal(signal.SIGHUP) is not signal.SIG_IGN:
        signal.signal(signal.SIGHUP, on_hang_up)


def is_alive(pid: int) -> bool:
    try:
        return psutil.Process(pid).status() != psutil.STATUS_ZOMBIE
    except psutil.Error:
        return False


def ancestor_pids() -> list[int]:
    """Nearest first."""
    try:
        return [parent.pid for parent in psutil.Process().parents()]
    except psutil.Error:
        return []


def write_any_text() -> None:
    """A pipe on Windows, or an old locale, has an encoding that lacks most characters."""
    if isinstance(sys.stdout, io.TextIOWrapper) and sys.stdout.errors == "strict":
        sys.stdout.reconfigure(errors="backslashreplace")


def box_processes(box_id: str) -> list[psutil.Process]:
    """The other processes started on a box, known by the variable that they inherit, whoever their parent is."""
    found: dict[int, psutil.Process] = {}
    for process in psutil.process_iter():
        with contextlib.suppress(psutil.Error, OSError):
            if process.environ().get(BOX_VARIABLE) == box_id:
                found[process.pid] = process
    for process in list(found.values()):
        with contextlib.suppress(psutil.Error):
            found.update({child.pid: child for child in process.children(recursive=True)})
    found.pop(os.getpid(), None)
    return list(found.values())


def shell_words(words: list[str]) -> str:
    """A command as it is typed in a Jupyter terminal, which on Windows is PowerShell."""
    return shlex.join(words) if POSIX else "& " + " ".join("'" + word.replace("'", "''") + "'" for word in words)


def end_processes(processes: list[psutil.Process], grace_s: float = 3) -> None:
    for end in (psutil.Process.terminate, psutil.Process.kill):
        for process in processes:
            with contextlib.suppress(psutil.Error):
                end(process)
        # Where init does not reap, the dead stay as zombies, which `wait_procs` alone would sit out.
        for _ in range(int(grace_s / 0.02)):
            processes = [p for p in psutil.wait_procs(processes, timeout=0.02)[1] if is_alive(p.pid)]
            if not processes:
                return
