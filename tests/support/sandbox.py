"""A machine made of Linux namespaces: its own processes, and a disk that holds none of this machine's files.

It borrows the system's programs and this Python, read-only. It shares only the network and the folder of signals.
"""

import contextlib
import functools
import json
import os
import shutil
import signal
import stat
import subprocess
import sys
import tempfile
from pathlib import Path

import psutil

from .kernel import OLD_PYTHON, ROOT
from .waiting import signals_folder

UNPACKED = ROOT / ".tools" / "usr"
PATH = "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin"
USER_ID = 1000
_INIT = Path(__file__).with_name("sandbox_init.py")
#: Enough for root to own the sandbox. With these it cannot mount, make devices, or touch the network or the clock.
_CAPABILITIES = ("chown", "dac_override", "fowner", "fsetid", "kill", "setgid", "setuid", "sys_chroot", "audit_write")
_CONFINE = ["/usr/bin/setpriv", "--inh-caps=-all", f"--bounding-set=-all,+{',+'.join(_CAPABILITIES)}"]
_BORROWED = (
    *("/opt", "/etc/alternatives", "/etc/ld.so.cache", "/etc/os-release", "/etc/profile", "/etc/mime.types"),
    *("/etc/ssl/certs", "/etc/ssl/openssl.cnf", "/etc/resolv.conf", "/etc/services", "/etc/pip.conf", "/etc/fonts"),
)


class Sandbox:
    """With the login `root` it is a container. With another it is a VM, where that user has sudo."""

    def __init__(self, folder, login="root", *, read_only=()):
        self.folder, self.login = Path(folder).resolve(), login
        self.home = "/root" if login == "root" else f"/home/{login}"
        self.user_id = 0 if login == "root" else USER_ID
        #: What is put here before a start lies over the system's `/usr`.
        self.programs = self.folder / "usr"
        #: Folders of this machine that it can write to from the next start on, by their place in it.
        self.volumes = {}
        #: The size of its home from the next start on. Such a home is in memory, and does not outlast a stop.
        self.home_megabytes = None
        self._disk, self._read_only = self.folder / "disk", [*_BORROWED, *_pythons(), *map(str, read_only)]
        self._init = self._pid = None
        self._home_in_memory = False
        (self.programs / "bin").mkdir(parents=True)
        if login == "root":
            self.hide("bin/sudo")
        self._format()

    def hide(self, program):
        """Takes a path under `/usr` away, from the next start on."""
        (self.programs / program).parent.mkdir(exist_ok=True)
        os.mknod(self.programs / program, stat.S_IFCHR, 0)  # overlayfs's mark for that

    @property
    def running(self):
        return self._pid is not None

    def start(self):
        ids = f"uid={self.user_id},gid={self.user_id}"
        writable = {str(signals_folder()): signals_folder(), **self.volumes}
        plan = {
            "disk": str(self._disk),
            "layers": [str(layer) for layer in (self.programs, Path("/usr"), UNPACKED) if layer.exists()],
            "small_disks": {self.home: f"size={self.home_megabytes}m,mode=755,{ids}"} if self.home_megabytes else {},
            "folders": [(path, path, False) for path in self._read_only if os.path.exists(path)]
            + [(str(source), place, True) for place, source in writable.items()],
            "hostname": "box",
            "confine": _CONFINE,
        }
        namespaces = ["unshare", "--mount", "--pid", "--uts", "--ipc", "--fork", "--kill-child"]
        self._init = subprocess.Popen(
            [*namespaces, sys.executable, "-I", "-S", _INIT, json.dumps(plan)],
            **dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE),
            cwd="/",
            env={"PATH": PATH},
            start_new_session=True,
            text=True,
        )
        if not (pid := self._init.stdout.readline()):
            raise OSError(self._init.communicate()[1].strip())
        self._pid, self._home_in_memory = int(pid), bool(self.home_megabytes)

    def stop(self):
        """Kills all its processes at one instant, and returns when they are gone. The disk stays."""
        if self.running:
            pid, self._pid = self._pid, None
            if self._init.poll() is None:
                os.kill(pid, signal.SIGKILL)
            while True:
                with contextlib.suppress(subprocess.TimeoutExpired):
                    self._init.communicate(timeout=1)
                    return
                _resume_nsenter()

    def wipe(self):
        """Leaves it stopped, with the disk of a new machine."""
        self.stop()
        shutil.rmtree(self._disk)
        self._format()

    def path(self, path):
        """Where this machine sees a path of the sandbox. A relative one starts at the login's home, as `~` does."""
        path = Path(self.home, str(path).removeprefix("~").removeprefix("/") if str(path)[:1] == "~" else path)
        in_memory = self.running and self._home_in_memory and path.is_relative_to(self.home)
        return (Path(f"/proc/{self._pid}/root") if in_memory else self._disk) / path.relative_to("/")

    def write(self, path, text, mode=0o644):
        self.path(path).parent.mkdir(parents=True, exist_ok=True)
        self.path(path).write_text(text)
        self.path(path).chmod(mode)

    def give_to_login(self, *paths):
        """What a test makes through `path` belongs to root until then."""
        for path in paths:
            os.chown(path, self.user_id, self.user_id)

    def command(self, *words, as_root=False):
        """The command line that runs `words` in it, in the user's home. The caller gives it its variables."""
        assert self.running, "the sandbox is stopped"
        user, home = (0, "/root") if as_root else (self.user_id, self.home)
        enter = [shutil.which("nsenter"), f"--target={self._pid}", "--mount", "--pid", "--uts", "--ipc"]
        become = [f"--reuid={user}", f"--regid={user}", "--clear-groups"]
        return [*enter, *_CONFINE, *become, "/usr/bin/env", f"--chdir={home}", *map(str, words)]

    def environ(self, *, as_root=False):
        user, home = ("root", "/root") if as_root else (self.login, self.home)
        return {"PATH": PATH, "HOME": home, "USER": user, "LOGNAME": user, "LANG": "C.UTF-8"}

    def run(self, script, *, check=True):
        """The standard output of a shell script that the login runs."""
        command = self.command("/bin/sh", "-c", script)
        done = subprocess.run(command, env=self.environ(), stdin=subprocess.DEVNULL, capture_output=True, text=True)
        assert done.returncode == 0 or not check, f"status {done.returncode}: {done.stdout}{done.stderr}"
        return done.stdout

    def processes(self):
        """All but its first, by the ids that they have on this machine."""
        ours, found = self.running and _namespace(self._pid), []
        for pid in psutil.pids() if ours else ():
            with contextlib.suppress(psutil.Error):
                found += [psutil.Process(pid)] if pid != self._pid and _namespace(pid) == ours else []
        return found

    def _format(self):
        modes = {"/": 0o755, "/root": 0o755, self.home: 0o755, "/run": 0o755, "/tmp": 0o1777, "/var/tmp": 0o1777}
        for folder, mode in modes.items():
            self.path(folder).mkdir(parents=True, exist_ok=True)
            self.path(folder).chmod(mode)
        self.give_to_login(self.path(self.home))
        for name in ("bin", "sbin", "lib", "lib64"):
            self.path(f"/{name}").symlink_to(f"usr/{name}")
        users = {"root": (0, "/root"), "sshd": (999, "/run/sshd"), self.login: (self.user_id, self.home)}
        self.write("/etc/passwd", "".join(f"{n}:*:{id}:{id}::{home}:/bin/bash\n" for n, (id, home) in users.items()))
        self.write("/etc/group", "".join(f"{name}:x:{id}:\n" for name, (id, _) in users.items()))
        self.write("/etc/hosts", f"{Path('/etc/hosts').read_text()}\n127.0.0.1 box\n")
        if self.user_id:
            self.write("/etc/sudoers", f'Defaults secure_path="{PATH}"\nALL ALL=(ALL:ALL) NOPASSWD: ALL\n', 0o440)
            self.write("/etc/pam.d/sudo", "".join(f"{x} required pam_permit.so\n" for x in ("account", "session")))


def _pythons():
    """The environments that a test may name with `--env`, as an image has them. The checkout around them stays out."""
    old = [OLD_PYTHON.parents[1], OLD_PYTHON.resolve().parents[1]] * OLD_PYTHON.exists()
    return sorted({str(path) for path in (sys.prefix, sys.base_prefix, *old)} - {"/usr", "/usr/local"})


def _resume_nsenter():
    """It stops when a test suspends its child, and the sandbox cannot end until it has reaped that child."""
    for child in psutil.Process().children():
        with contextlib.suppress(psutil.Error):
            if child.name() == "nsenter":
                child.resume()


def _namespace(pid):
    with contextlib.suppress(OSError):
        return os.readlink(f"/proc/{pid}/ns/pid")


@functools.cache
def why_no_sandbox():
    """None if this machine can make one."""
    if sys.platform != "linux" or os.getuid() != 0:
        return "a box needs its own namespaces, which need root on Linux"
    if missing := [name for name in ("unshare", "nsenter", "setpriv", "sudo") if not shutil.which(name)]:
        return f"a box needs {' and '.join(missing)}, which `scripts/setup dev` installs"
    with tempfile.TemporaryDirectory() as folder:
        try:
            sandbox = Sandbox(folder)
            sandbox.start()
        except OSError as error:
            return f"a box needs its own namespaces, which this machine refuses: {error}"
        sandbox.stop()
    return None
