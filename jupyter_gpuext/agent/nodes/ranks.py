"""One node's part of a `%%gpu torchrun` cell: it runs torchrun, and reports each rank's lines.

An order comes in as a line of JSON, followed by the pickled variables. The end of the input ends the ranks.
"""

from __future__ import annotations

import contextlib
import json
import os
import re
import selectors
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

import psutil

from ...system import end_processes
from ..host import cgroup
from ..layout import Layout
from . import calls

#: A progress bar redraws its line many times a second, and each line that is passed on stays in the notebook.
REDRAW_EVERY_S = 5
LONGEST_LINE_BYTES = 1 << 16
#: It stands where the `%%gpu torchrun` line did, so that a traceback's line numbers are the cell's.
_FIRST_LINE = "__import__('jupyter_gpuext.agent.nodes.rank_variables', fromlist=['take']).take(globals())\n"
_START = Path(__file__).with_name("torchrun_start.py")
_RANK = 'exec "$0" -u "$1/cell.py" >"$1/$LOCAL_RANK.stdout" 2>"$1/$LOCAL_RANK.stderr"'


class Lines:
    """Splits one stream of one rank into lines."""

    def __init__(self, path: Path, rank: int, stream: str) -> None:
        os.mkfifo(path)
        self.fd = os.open(path, os.O_RDWR | os.O_NONBLOCK)
        self._about = {"rank": rank, "stream": stream}
        self._partial = b""
        self._redrawn_at = time.monotonic()

    def pass_on(self, *, is_last: bool = False) -> None:
        with contextlib.suppress(BlockingIOError):
            self._partial += os.read(self.fd, 1 << 20)
        *whole, self._partial = self._partial.split(b"\n")
        if b"\r" in self._partial.rstrip(b"\r"):
            self._partial = b"\r" + _as_shown(self._partial)
            if time.monotonic() - self._redrawn_at > REDRAW_EVERY_S and not is_last:
                whole.append(self._partial)
                self._redrawn_at = time.monotonic()
        if self._partial and (is_last or len(self._partial) > LONGEST_LINE_BYTES):
            whole = [*whole, self._partial]
            self._partial = b""
        if whole:
            _report({**self._about, "lines": [_as_shown(line).decode(errors="replace") for line in whole]})


def _as_shown(line: bytes) -> bytes:
    return line.rstrip(b"\r").rpartition(b"\r")[2]


def _report(message: dict[str, Any]) -> None:
    sys.stdout.buffer.write(calls.line(message))
    sys.stdout.buffer.flush()


def _environ(order: dict[str, Any], layout: Layout) -> dict[str, str]:
    """Both libraries would pick a network by the host's name, which may not be the group's."""
    nets = psutil.net_if_addrs().items()
    net = next((name for name, found in nets if order["address"] in (one.address for one in found)), None)
    environ = {**dict.fromkeys(("GLOO_SOCKET_IFNAME", "NCCL_SOCKET_IFNAME") if net else (), net or ""), **os.environ}
    environ |= order["environ"]
    if environ.get("OMP_NUM_THREADS") in (None, cgroup.thread_limits().get("OMP_NUM_THREADS")):
        environ["OMP_NUM_THREADS"] = str(max(cgroup.cpus() // order["sharing_cpus"], 1))
    environ["PYTHONPATH"] = os.pathsep.join(filter(None, [str(layout.folder), environ.get("PYTHONPATH")]))
    return environ


def _verdict(status: int, said: str) -> dict[str, Any]:
    """torchrun's report ends with the rank that failed first."""
    first = re.search(r"Root Cause.*?rank\s*: (\d+).*?exitcode\s*: (-?\d+)", said, re.DOTALL)
    if first:
        return {"status": int(first[2]), "rank": int(first[1])}
    return {"status": status, "said": said[-2000:]}


def run(order: dict[str, Any], scratch: Path, layout: Layout) -> None:
    count = order["per_node"]
    first = order["node"] * order["per_node"]
    streams = [
        Lines(scratch / f"{local}.{name}", first + local, name)
        for local in range(count)
        for name in ("stdout", "stderr")
    ]
    argv = [
        *(sys.executable, str(_START), str(order["node"]), order["master"], str(order["port"])),
        *(f"--nnodes={order['nodes']}", f"--nproc-per-node={count}", "--max-restarts=0", f"--log-dir={scratch}"),
        *("--no-python", "sh", "-c", _RANK, sys.executable, str(scratch)),
    ]
    place = layout.folder / order["cwd"]
    with open(scratch / "torchrun.log", "w+", errors="replace") as log, selectors.DefaultSelector() as selector:
        torchrun = subprocess.Popen(
            argv,
            stdin=subprocess.DEVNULL,
            stdout=log,
            stderr=log,
            cwd=place if place.is_dir() else layout.folder,
            env=_environ(order, layout),
        )
        try:
            selector.register(0, selectors.EVENT_READ)
            for stream in streams:
                selector.register(stream.fd, selectors.EVENT_READ, stream)
            while torchrun.poll() is None and all(ready := [key.data for key, _ in selector.select(0.1)]):
                for stream in ready:
                    stream.pass_on()
        finally:
            end_processes(psutil.Process().children(recursive=True))
        for stream in streams:
            stream.pass_on(is_last=True)
        log.seek(0)
        _report(_verdict(torchrun.wait(), log.read()))


def main() -> None:
    layout = Layout()
    order = json.loads(sys.stdin.buffer.readline())
    with (
        tempfile.TemporaryDirectory(prefix="torchrun-", dir=layout.state) as scratch,
        contextlib.suppress(ConnectionError),
    ):
        Path(scratch, "cell.py").write_text(_FIRST_LINE + order["code"], encoding="utf-8")
        Path(scratch, "variables").write_bytes(sys.stdin.buffer.read(order["variables_bytes"]))
        run(order, Path(scratch), layout)


if __name__ == "__main__":
    main()
