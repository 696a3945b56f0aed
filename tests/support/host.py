"""A machine for `ssh://`: OpenSSH in a sandbox, behind a link that can be slowed, counted and cut."""

import shlex
import shutil
import subprocess
import sys
from pathlib import Path

from .proxy import Proxy
from .sandbox import Sandbox
from .sshd import Sshd

#: The login of each.
SHAPES = {"container": "root", "vm": "ubuntu"}


class Host(Sshd):
    def __init__(self, root, shape="container", *, settings=(), read_only=(), **environ):
        """`settings` and `environ` go to sshd. `read_only` are folders of this machine to lend it."""
        self.sandbox = Sandbox(Path(root, "machine"), SHAPES[shape], read_only=read_only)
        self.path, self.run, self.processes = self.sandbox.path, self.sandbox.run, self.sandbox.processes
        self._wipes = 0
        super().__init__(root, *settings, **environ)
        self.link = Proxy(self.port)

    user = property(lambda self: self.sandbox.login)
    home = property(lambda self: self.path("~"))
    authorized = property(lambda self: self.path("/etc/ssh/authorized_keys"))

    @property
    def bare_target(self):
        """Arguments for `attach`, with which the box's environment is built from a package index."""
        path = self.root / "target_config"
        if not path.exists():
            path.write_text(self.config(port=self.link.port))
        return f"ssh://box --ssh-config {path}"

    @property
    def target(self):
        """Arguments for `attach`, with a Python that has the packages already."""
        return f"{self.bare_target} --env {sys.executable}"

    def wipe(self):
        """All its processes die at one instant, what is on the link is lost, and an empty machine takes its place."""
        self.sandbox.stop()
        self.link.drop_connections()
        self._process.wait()
        self._wipes += 1
        for folder in self.folders():  # for `Laptop.close`, which looks for faults in them
            kept = self.root / "logs" / str(self._wipes) / folder.name
            kept.mkdir(parents=True)
            for log in folder.glob("state/agent.log"):
                shutil.copy(log, kept)
        self.sandbox.wipe()
        self._start()

    def reboot(self):
        """All its processes die at one instant, and its disk stays."""
        self.sandbox.stop()
        self.link.drop_connections()
        self._process.wait()
        self._start()

    def files_holding(self, pattern, *more):
        """In /root, /tmp and `more`. The Python that it borrows may lie there, and is large and read-only."""
        files = f"/root /tmp {' '.join(more)} -path {shlex.quote(sys.base_prefix)} -prune -o -type f"
        return self.run(f"LC_ALL=C find {files} -exec grep -lsE {shlex.quote(pattern)} {{}} +", check=False).split()

    def small_disk(self, megabytes):
        """Call it before `attach`, as it empties the machine."""
        self.sandbox.home_megabytes = megabytes
        self.wipe()

    def close(self):
        self.sandbox.stop()
        self.link.close()
        self._process.wait()

    def _spawn(self):
        self.sandbox.write("/etc/ssh/host_key", self.host_key.read_text(), 0o600)
        self.sandbox.write("/etc/ssh/sshd_config", self._configuration("/etc/ssh"))
        self.sandbox.write("/etc/ssh/authorized_keys", Path(f"{self.key}.pub").read_text())
        self.path("/run/sshd").mkdir(exist_ok=True)
        self.sandbox.start()
        command = self.sandbox.command("/usr/sbin/sshd", "-D", "-e", as_root=True)
        with open(self.log, "ab") as log:
            return subprocess.Popen(command, stdin=subprocess.DEVNULL, stdout=log, stderr=log, cwd="/", env={})
