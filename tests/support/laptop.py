"""A user's machine in a temporary folder: a home directory, a project, and the real command."""

import contextlib
import json
import os
import pkgutil
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import psutil

from jupyter_gpuext.agent.output.journal import Journal
from jupyter_gpuext.client import HubClient, running_hub
from jupyter_gpuext.home import Home
from jupyter_gpuext.model.api import SetRequest
from jupyter_gpuext.system import box_processes, end_processes, is_alive

from .kernel import Kernel
from .waiting import until

BIN = Path(sys.executable).parent
#: What reaches a package index from this machine.
NETWORK = {
    name: value for name, value in os.environ.items() if name.startswith(("SSL_", "UV_", "PIP_")) and " " not in value
}


def end_processes_under(folder):
    """Whatever a test started, and nothing else, works in that test's own folder."""
    found = []
    for process in psutil.process_iter():
        with contextlib.suppress(psutil.Error):
            if Path(process.cwd()).is_relative_to(folder) and process.pid != os.getpid():
                found.append(process)
    end_processes(found)


class Laptop:
    def __init__(self, root):
        self.root = root = Path(root).resolve()
        self.folder, self.user_home = root / "project", root / "home"
        self.folder.mkdir()
        self.user_home.mkdir()
        self.home = Home(root / "state", root / "state" / "config.toml")
        self.client = HubClient(self.home)
        self.env = {
            **NETWORK,
            "PATH": f"{BIN}:/usr/bin:/bin",
            "HOME": str(self.user_home),
            "LANG": "C.UTF-8",
            "GPUEXT_HOME": str(self.home.state),
            "GPUEXT_OFFLINE": "1",
            "PYTHON_KEYRING_BACKEND": "keyring.backends.fail.Keyring",
            "AWS_EC2_METADATA_DISABLED": "true",
            **{name: value for name, value in os.environ.items() if name.startswith("OPENBLAS")},
        }
        self._kernels = []

    def kernel(self, notebook="notebook.ipynb", python=sys.executable, folder=None, **env):
        path = (folder or self.folder) / notebook
        if not path.exists():
            path.write_text("{}")
        self._kernels.append(Kernel(path.parent, {**self.env, "JPY_SESSION_NAME": str(path), **env}, python))
        return self._kernels[-1]

    def attached(self, arguments="local", **options):
        kernel = self.kernel(**options)
        kernel.run(f"%gpu attach {arguments}")
        return kernel

    def start_hub(self, constants):
        """Start the hub with other values for some of the package's constants, each given by its dotted name."""
        lines = ["import pkgutil, sys", "if 'jupyter_gpuext.hub' in sys.orig_argv:"]
        for name, value in constants.items():
            pkgutil.resolve_name(name)  # fails here if it was renamed
            module, _, constant = name.rpartition(".")
            lines.append(f"    pkgutil.resolve_name({module!r}).{constant} = {value!r}")
        (folder := self.root / "site").mkdir(exist_ok=True)
        (folder / "sitecustomize.py").write_text("\n".join(lines))
        self.cli("hub", "start", PYTHONPATH=str(folder))

    def spawn(self, *words, cwd=None, program="gpuext", **env):
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
        return subprocess.Popen([BIN / program, *map(str, words)], cwd=cwd or self.folder, env=self.env | env, **pipes)

    def cli(self, *words, status=0, typed="", **options):
        process = self.spawn(*words, **options)
        stdout, stderr = process.communicate(typed, timeout=200)
        assert status in (None, process.returncode), stdout + stderr
        return subprocess.CompletedProcess(words, process.returncode, stdout, stderr)

    def refused(self, *words, status=1, **options):
        """The message, which must be all that a failure shows."""
        done = self.cli(*words, status=status, **options)
        lines = [line for line in done.stderr.splitlines() if not line.endswith("…")]
        assert len(lines) == 1 and done.stdout == "", done.stdout + done.stderr
        return lines[0]

    def refused_after_warnings(self, *words):
        """As `refused`, where a warning of the background work may be waiting to be shown."""
        done = self.cli(*words, status=1)
        *warnings, message = [line for line in done.stderr.splitlines() if not line.endswith("…")]
        log = self.cli("logs").stdout
        assert done.stdout == "" and [line for line in warnings if line not in log] == [], done.stdout + done.stderr
        return message

    def json(self, *words, **options):
        return json.loads(self.cli(*words, "--json", **options).stdout)

    def session(self):
        until(lambda: running_hub(self.home), what="a hub")  # never one with the test runner's own environment
        (info,) = self.client.sessions()
        return info

    def reaches(self, state):
        until(lambda: self.session().state == state, what=state)

    def box_folder(self):
        return Path(self.session().remote_folder)

    def boxes(self):
        return sorted(self.home.state.glob("providers/local/gpuext-*"))

    def state_files_holding(self, secret):
        holding = []
        for path in self.home.state.rglob("*"):
            with contextlib.suppress(OSError):
                holding += [path] * (path.is_file() and not path.is_symlink() and secret in path.read_bytes())
        return holding

    def box_kernel(self):
        kernels = (p for p in box_processes(self.session().box_id) if "agent.kernel.main" in " ".join(p.cmdline()))
        return next(kernels, None)

    def kill_box_kernel(self):
        """Returns once its successor is there, so that the next cell cannot go to the dying one."""
        old = self.box_kernel()
        old.kill()
        until(lambda: not old.is_running() and self.box_kernel())

    def set(self, name=None, **options):
        """As `gpuext set`, without the time that a command takes to start."""
        return self.client.act(name or self.session().id, "set", SetRequest(options=options), lambda event: None)

    def all_output_is_confirmed(self):
        """A kernel that is killed between showing output and confirming it gets that output once more."""
        journal = self.box_folder().parents[1] / "state" / "journal"
        with tempfile.TemporaryDirectory() as scratch:
            copy = Journal(shutil.copytree(journal, Path(scratch, "journal"), ignore=shutil.ignore_patterns(".*")))
            return copy.acked == copy.last_seq

    @property
    def hub(self):
        return psutil.Process(running_hub(self.home).pid)

    def hubs(self):
        processes = psutil.process_iter(["cmdline"])
        return [p for p in processes if (p.info["cmdline"] or [])[2:4] == ["jupyter_gpuext.hub", str(self.home.state)]]

    def kill_hub(self):
        hub = self.hub
        hub.kill()
        until(lambda: not is_alive(hub.pid))

    def close(self):
        for kernel in self._kernels:
            kernel.close()
        end_processes_under(self.root)
        logs, text = [self.home.hub_log], ""
        for folder, inner, files in os.walk(self.root):  # a simulated cloud may be removing a box meanwhile
            inner[:] = [name for name in inner if name not in ("env", "code", "work")]
            logs += [Path(folder, "agent.log")] * ("agent.log" in files)
        for log in logs:
            with contextlib.suppress(FileNotFoundError):
                text += log.read_text()
        return text
