"""A script on the box, in a process of its own, so that it starts and ends as under `python script.py`."""

from __future__ import annotations

import codecs
import contextlib
import os
import subprocess
import sys
import threading
import traceback
import types
from pathlib import Path
from typing import IO, TextIO

from ..environment import on_import
from ..model.errors import GpuextError
from ..resumable import host
from .kernel.loop_hosts import ScriptHost
from .kernel.termination import survive_sigterm_on_notice
from .layout import Layout


def run(argv: list[str]) -> None:
    """Called in a cell, which shows the script's output."""
    host.explicit()  # the script answers an order itself
    pipe = subprocess.PIPE
    with subprocess.Popen(
        [sys.executable, "-u", "-m", __name__, *argv], stdin=subprocess.DEVNULL, stdout=pipe, stderr=pipe
    ) as script:
        pumps = [
            threading.Thread(target=_pump, args=pair, daemon=True)
            for pair in ((script.stdout, sys.stdout), (script.stderr, sys.stderr))
        ]
        for pump in pumps:
            pump.start()
        while script.returncode is None:
            with contextlib.suppress(KeyboardInterrupt):  # it reaches the script too, which decides
                script.wait()
        for pump in pumps:
            pump.join(2)  # a process that it left behind may hold the pipe open
    if script.returncode:
        raise GpuextError(f"{argv[0]} exited with status {script.returncode}.")


def _pump(source: IO[bytes], sink: TextIO) -> None:
    decoder = codecs.getincrementaldecoder("utf-8")("replace")
    with contextlib.suppress(OSError, ValueError):
        while data := os.read(source.fileno(), 1 << 16):
            sink.write(decoder.decode(data))


def _become_script() -> None:
    on_import.install()
    layout = Layout()
    survive_sigterm_on_notice(layout.notice)
    sys.argv = sys.argv[1:]
    script = types.ModuleType("__main__")
    sys.modules["__main__"] = script
    path = os.path.abspath(sys.argv[0])
    script.__file__ = path
    ScriptHost(vars(script), layout).install()
    try:
        exec(compile(Path(path).read_bytes(), path, "exec"), vars(script))
    except host.Halted as halted:
        sys.exit(str(halted))
    except Exception as error:
        traceback.print_exception(type(error), error, error.__traceback__ and error.__traceback__.tb_next)
        sys.exit(1)


if __name__ == "__main__":
    _become_script()
