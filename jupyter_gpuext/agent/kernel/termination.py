"""Keeps a kernel or a script alive for the last save, when a machine that shuts down sends SIGTERM to all."""

from __future__ import annotations

import os
import signal
import time
from pathlib import Path

#: How long the agent has to say that it got the signal too.
AGENT_S = 1.0


def survive_sigterm_on_notice(notice: Path) -> None:
    """A SIGTERM for this process alone ends it, as usual."""

    def as_usual() -> None:
        if signal.getsignal(signal.SIGTERM) is on_signal:
            signal.signal(signal.SIGTERM, signal.SIG_DFL)

    def on_signal(*_: object) -> None:
        deadline = time.monotonic() + AGENT_S
        while not notice.exists():
            if time.monotonic() > deadline:
                signal.signal(signal.SIGTERM, signal.SIG_DFL)
                os.kill(os.getpid(), signal.SIGTERM)
            time.sleep(0.01)

    signal.signal(signal.SIGTERM, on_signal)
    os.register_at_fork(after_in_child=as_usual)  # pools end their workers with it
