"""Whole commands, with Python's start. The peer of `exec` is the least that `ssh` and a new Python can take."""

import contextlib
import subprocess
import sys

from tests.support.laptop import BIN
from tests.support.proxy import Proxy
from tests.support.sshd import Sshd

from .measure import new_laptop, timed, within

ROUNDS = 40
EXEC_S, STATUS_S = 0.25, 0.2


def fastest(laptop, *commands):
    """They take turns. Other work on the machine only ever adds to a process's start, so the least is kept."""

    def run(command):
        options = {"stdin": subprocess.DEVNULL, "capture_output": True, "check": True}
        return timed(lambda: subprocess.run(command, cwd=laptop.folder, env=laptop.env, **options))

    return map(min, zip(*([run(command) for command in commands] for _ in range(ROUNDS)), strict=True))


def commands():
    for round_trip_s in (0, 0.05):
        with new_laptop() as laptop, contextlib.ExitStack() as stack:
            sshd = stack.enter_context(contextlib.closing(Sshd(laptop.root / "host")))
            proxy = stack.enter_context(contextlib.closing(Proxy(sshd.port, round_trip_s))) if round_trip_s else None
            config = sshd.config_file(port=proxy and proxy.port)
            laptop.cli("attach", "ssh://box", "--ssh-config", config, "--env", sys.executable)
            ssh = ["ssh", "-F", config, "-o", f"ControlPath={laptop.root}/peer"]
            subprocess.run([*ssh, "-MNf", "box"], check=True, cwd=laptop.root)
            stack.callback(subprocess.run, [*ssh, "-O", "exit", "box"], capture_output=True)
            ours, peer = fastest(
                laptop, [BIN / "gpuext", "exec", "-c", "1 + 1"], [*ssh, "box", f"{sys.executable} -c 'print(1 + 1)'"]
            )
            what = f"`gpuext exec` of one line, {round_trip_s * 1000:.0f} ms round trip"
            yield within(f"{what} (peer: `python -c` over an open `ssh`)", ours, peer, EXEC_S + round_trip_s)
            if round_trip_s:
                ours, peer = fastest(laptop, [BIN / "gpuext", "status"], [BIN / "jupyter-kernelspec", "list"])
                yield within("`gpuext status` of that session (peer: `jupyter kernelspec list`)", ours, peer, STATUS_S)
