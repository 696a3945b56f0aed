"""The hub runs this on a box, to fill its store from the sources of the checkpoint on standard input."""

from __future__ import annotations

import contextlib
import json
import signal
import sys

from ..checkpoint.sources.remake import Remaker, explain
from ..checkpoint.storage.manifest import Manifest
from ..checkpoint.storage.store import Store
from ..environment import on_import
from .kernel.environ_changes import EnvironChanges
from .layout import Layout


def say(kind: str, text: str) -> None:
    print(json.dumps([kind, text]), flush=True)


def main(step: str) -> None:
    """The step `download` needs no package, so it runs while those are installed. `make` does what is left."""
    for ending in (signal.SIGTERM, signal.SIGHUP):  # so that no partial download stays
        signal.signal(ending, signal.default_int_handler)
    layout = Layout()
    manifest = Manifest.decode(sys.stdin.buffer.read())
    EnvironChanges(layout.folder).apply(manifest.environ)
    remaker = Remaker(Store(layout.store), layout.folder, lambda text: say("progress", text))
    if step == "download":
        remaker.download(manifest.sources)
        return
    on_import.install()
    try:
        for source, error in remaker.make(manifest.sources):
            say("failure", explain(source, error))
    except OSError as error:
        say("failure", f"Cannot write the variables on the box: {error.strerror}. Use a larger --disk")


if __name__ == "__main__":
    with contextlib.suppress(KeyboardInterrupt):
        main(sys.argv[1])
