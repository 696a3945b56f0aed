import contextlib
import subprocess
from pathlib import Path

import psutil

from jupyter_gpuext.system import end_processes
from tests.support.kernel import ROOT
from tests.support.waiting import until

TOOLS = ROOT / ".tools"


class Daemons:
    """Servers that keep their files, logs included, in one folder."""

    def __init__(self, root):
        self.root, self._processes = Path(root), {}

    def spawn(self, name, *argv, env=None):
        with open(self.root / f"{name}.log", "ab") as log:
            options = {"stdin": subprocess.DEVNULL, "stdout": log, "stderr": log, "cwd": self.root, "env": env}
            self._processes[name] = subprocess.Popen([*map(str, argv)], start_new_session=True, **options)

    def until(self, condition):
        def holds():
            for name, process in self._processes.items():
                assert process.poll() is None, (self.root / f"{name}.log").read_text()[-3000:]
            return condition()

        return until(holds)

    def close(self):
        for process in reversed(self._processes.values()):
            with contextlib.suppress(psutil.Error):
                leader = psutil.Process(process.pid)
                end_processes([leader, *leader.children(recursive=True)], grace_s=1)
            process.wait()
