"""The test bed itself. If it leaked, the tests that stand on it would pass for the wrong reason."""

import contextlib
import os
import subprocess
import sys
import time
from pathlib import Path

import psutil

from jupyter_gpuext.system import is_alive
from tests.support.kernel import ROOT
from tests.support.waiting import gate, mark, until


def test_a_box_shares_nothing_with_the_laptop_and_is_empty_after_a_wipe(laptop, each_host, signals):
    host = each_host
    (laptop.folder / "data.txt").write_text("synced")
    kernel = laptop.attached(host.target)
    kernel.run("import os, psutil, jupyter_gpuext")
    assert kernel.value("open('data.txt').read()") == "synced"
    # The project's laptop path is a link to the box's copy, so the folders above it exist there too.
    assert kernel.value(f"os.path.realpath({str(laptop.folder)!r})") == kernel.value("os.getcwd()")
    unsynced = [laptop.folder / ".env", laptop.user_home / "private.txt", laptop.root / "private.txt"]
    for path in unsynced:
        path.write_text("A=1")
    private = [*unsynced, laptop.home.state, ROOT / "jupyter_gpuext", host.key]
    assert kernel.value(f"list(filter(os.path.exists, {list(map(str, private))}))") == []
    assert not Path(kernel.value("os.getcwd()")).exists()
    assert kernel.run("!command -v pytest").stdout.strip() == str(Path(sys.executable).with_name("pytest"))
    commands = kernel.value("[' '.join(p.cmdline()) for p in psutil.process_iter()]")
    assert any("agent.kernel.main" in line for line in commands)
    assert not [line for line in commands if "jupyter_gpuext.hub" in line or "ipykernel_launcher" in line]
    assert kernel.value("os.getuid(), os.path.expanduser('~')") in [(0, "/root"), (1000, "/home/ubuntu")]

    cell = kernel.start(mark(signals / "reached") + gate(signals / "go"))
    until((signals / "reached").exists)
    (signals / "go").touch()
    assert kernel.finish(cell).status == "ok"

    kernel.run("kept = 1\n!echo a > ~/left; echo b > /tmp/left")
    kernel.run("%gpu checkpoint")
    assert (host.path("~/left").read_text(), host.path("/tmp/left").read_text()) == ("a\n", "b\n")
    before = host.processes()
    host.wipe()
    assert len(before) > 3 and not any(process.is_running() for process in before)
    assert not host.path("~/left").exists() and not host.path("/tmp/left").exists() and not host.folders()
    laptop.reaches("asleep")
    assert kernel.value("kept, open('data.txt').read()") == (1, "synced")


def test_root_owns_the_box_and_cannot_change_this_machine(each_host):
    host, name = each_host, f"written-by-{os.getpid()}"
    sudo = "" if host.user == "root" else "sudo -n"
    assert host.run(f"whoami; {sudo} whoami; command -v sudo || true").split() == (
        ["root", "root"] if host.user == "root" else ["ubuntu", "root", "/usr/bin/sudo"]
    )
    assert host.run(f"touch /etc/{name} && echo written", check=False) == ("" if sudo else "written\n")
    host.run(f"{sudo} touch /etc/{name}")
    assert host.path(f"/etc/{name}").exists() and not Path("/etc", name).exists()
    places = f"/usr/bin {sys.prefix} {sys.base_prefix} /etc/ssl/certs /proc/sys/kernel/hostname"
    assert host.run(f"for place in {places}; do {sudo} test ! -w $place || echo $place; done") == ""
    assert host.run(f"{sudo} mount -t tmpfs none /tmp || {sudo} mknod /tmp/null c 1 3 || echo refused") == "refused\n"


def test_a_small_disk_fills_up(each_host):
    each_host.small_disk(2)
    assert "No space left" in each_host.run("head -c 3000000 /dev/zero 2>&1 >big", check=False)
    assert 0 < each_host.path("big").stat().st_size <= 2 << 20
    each_host.wipe()
    assert each_host.run("head -c 1000000 /dev/zero >other && ls") == "other\n"


def test_the_link_counts_its_bytes_and_can_be_slowed(host):
    host.link.bytes_per_s, began = 1_000_000, time.monotonic()
    ssh = ["ssh", "-F", host.config_file(port=host.link.port), "box", "head -c 500000 /dev/urandom"]
    assert len(subprocess.run(ssh, capture_output=True, check=True).stdout) == 500_000
    assert 500_000 < host.link.bytes_passed < 550_000
    assert time.monotonic() - began > 0.5, "a lower bound, which no load can break"


def test_a_wipe_ends_processes_that_are_suspended(host):
    host.run("setsid sleep 600 >&- 2>&- &")
    for process in (frozen := host.processes()):
        with contextlib.suppress(psutil.NoSuchProcess):
            process.suspend()
    host.wipe()
    assert len(frozen) >= 2 and not any(process.is_running() for process in frozen)


KILLED = """
import sys, psutil
from tests.support.host import Host
host = Host(sys.argv[1])
host.run("setsid sleep 600 >&- 2>&- &")
print(*{process.pid for process in host.processes() + psutil.Process().children(recursive=True)}, flush=True)
input()
"""


def test_nothing_is_left_when_the_tests_are_killed(namespaces, tmp_path):
    options = {"cwd": ROOT, "env": os.environ | {"TMPDIR": str(tmp_path)}, "stdin": subprocess.PIPE}
    with subprocess.Popen([sys.executable, "-c", KILLED, tmp_path], stdout=subprocess.PIPE, **options) as tests:
        pids = list(map(int, tests.stdout.readline().split()))
        assert len(pids) >= 4 and str(tmp_path) not in Path("/proc/mounts").read_text()
        tests.kill()
    until(lambda: not any(map(is_alive, pids)))


def test_without_namespaces_a_test_that_needs_a_box_skips_with_the_reason(namespaces, tmp_path):
    pytest = [sys.executable, "-m", "pytest", "-rs", "-p", "no:cacheprovider", f"--basetemp={tmp_path}"]
    test = f"{__file__}::{test_a_small_disk_fills_up.__name__}"
    said = subprocess.check_output(["setpriv", "--bounding-set=-sys_admin", *pytest, test], cwd=ROOT, text=True)
    assert "2 skipped" in said and "this machine refuses: unshare" in said
