"""The first process of a sandbox. It runs in new namespaces, makes the mounts, and then only stays alive."""

import ctypes
import json
import os
import signal
import sys

READ_ONLY, REMOUNT, BIND, DETACH = 1, 32, 4096, 2
DEVICES = ("null", "zero", "full", "random", "urandom", "tty")
LINKS = {"ptmx": "pts/ptmx", "fd": "/proc/self/fd", "stdin": "fd/0", "stdout": "fd/1", "stderr": "fd/2"}
#: Root may write to these with no capability, and they act on the real machine.
KERNEL_SETTINGS = ("sys", "sysrq-trigger", "irq", "bus", "fs")
libc = ctypes.CDLL(None, use_errno=True)


def call(name, *arguments):
    if getattr(libc, name)(*(os.fsencode(one) if isinstance(one, str) else one for one in arguments)):
        sys.exit(f"{name}{arguments}: {os.strerror(ctypes.get_errno())}")


def mount(kind, place, options="", flags=0):
    os.makedirs(place, exist_ok=True)
    call("mount", kind, place, kind, flags, options)


def bind(source, place, *, writable):
    os.makedirs(place if os.path.isdir(source) else os.path.dirname(place), exist_ok=True)
    if not os.path.exists(place):
        os.mknod(place)
    call("mount", source, place, None, BIND, None)
    if not writable:
        call("mount", None, place, None, BIND | REMOUNT | READ_ONLY, None)


def main(disk, layers, small_disks, folders, hostname, confine):
    outer_pid = os.readlink("/proc/self")
    bind(disk, disk, writable=True)
    os.chdir(disk)
    mount("overlay", "usr", f"lowerdir={':'.join(layers)}", READ_ONLY)
    mount("sysfs", "sys", flags=READ_ONLY)
    mount("proc", "proc")
    for path in filter(os.path.exists, (f"proc/{name}" for name in KERNEL_SETTINGS)):
        bind(path, path, writable=False)
    mount("tmpfs", "dev", "mode=755")
    mount("tmpfs", "dev/shm")
    mount("devpts", "dev/pts", "newinstance,ptmxmode=666")
    for name in DEVICES:
        bind(f"/dev/{name}", f"dev/{name}", writable=False)
    for name, target in LINKS.items():
        os.symlink(target, f"dev/{name}")
    for place, options in small_disks.items():
        mount("tmpfs", f".{place}", options)
    for source, place, writable in folders:
        bind(source, f".{place}", writable=writable)
    call("sethostname", hostname, len(hostname))
    call("pivot_root", ".", ".")
    call("umount2", ".", DETACH)
    os.chdir("/")

    signal.signal(signal.SIGCHLD, signal.SIG_IGN)  # which reaps orphans, also after the exec
    print(outer_pid, flush=True)
    # Its input closes however the tests end, and the kernel then kills all else in the namespace.
    os.execv(confine[0], [*confine, "cat"])


if __name__ == "__main__":
    main(**json.loads(sys.argv[1]))
