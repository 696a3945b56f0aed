"""Write a sample of each stored format as this release makes it: `python -m tests.compatibility.record`.

Run it under `.venv-ml` once for each release. The samples of a release that is out are never written again.
"""

import contextlib
import sqlite3
import sys
import tempfile
from decimal import Decimal
from pathlib import Path
from unittest import mock

from jupyter_gpuext import __version__
from jupyter_gpuext.checkpoint.storage.store import Store
from jupyter_gpuext.hub.checkpoints.saved import describe
from jupyter_gpuext.hub.state.ledger import Ledger
from jupyter_gpuext.hub.state.records import BoxRecord, SessionRecord, Setup
from jupyter_gpuext.model.api import ClientContext
from jupyter_gpuext.model.capabilities import Capabilities
from jupyter_gpuext.model.gpus import identify
from jupyter_gpuext.model.offers import Offer
from jupyter_gpuext.model.states import BoxState
from tests.checkpoint.round_trip import cell, checkpoint
from tests.support.pair import Pair, write

SAMPLES = Path(__file__).with_name("samples")
BEGAN = 1_800_000_000
FILES = {"kept.txt": "kept", "edited.txt": "first", "data/gone.csv": "1,2", "données.txt": "é"}
VARIABLES = """
import functools, pathlib, random, weakref
import ipywidgets, numpy as np
random.seed(5)
rate = 2
def scaled(x): return x * rate
def counter():
    count = 0
    def step():
        nonlocal count
        count += 1
        return count
    return step
step = counter()
step()
square = functools.cache(lambda n: n * n)
class Point:
    def __init__(self, x): self.x = x
point = Point(3)
same, reference = [point], weakref.ref(point)
array = np.arange(9000.0)
view = array[10:20]
output = pathlib.Path("/laptop/project/out")
slider = ipywidgets.IntSlider(7)
squares = (n for n in range(3))
"""
TENSORS = """
import torch
model = torch.nn.Linear(2, 1, bias=False)
model.weight.data.fill_(1)
optimizer = torch.optim.SGD(model.parameters(), lr=0.5, momentum=0.5)
model(torch.ones(2)).backward()
optimizer.step()
halves = torch.arange(4, dtype=torch.bfloat16)
tail = halves[2:]
"""
CONFIG = """\
version = 1
idle = "30m"
max_price = 2.5
budget = 20
spot = true
provider = ["vast", "runpod"]
monthly_cap = 100
secret = "HF_TOKEN"

[data]
"data/raw" = "s3://bucket/raw"
"""


def dump(database, target):
    """As text, so that a change to a sample shows in a diff."""
    with contextlib.closing(sqlite3.connect(database)) as opened:
        (version,) = opened.execute("PRAGMA user_version").fetchone()
        target.write_text("\n".join([*opened.iterdump(), f"PRAGMA user_version = {version};\n"]), encoding="utf-8")


def record_checkpoint(code, folder):
    store = Store(folder)
    manifest = checkpoint(cell(code), store, whole=True)
    store.commit(manifest)
    return manifest


def record_ledger(path, manifest):
    """A session that ran for two hours on a box, which is stopped and holds the only copy of a file."""
    setup = Setup("A100", "/laptop/project", ClientContext("python", "3.11"), {"budget": "20"}, {"budget": "20"})
    offer = Offer("vast", Decimal("1.25"), "123", identify("A100", 80), 1, "DE")
    box = BoxRecord("b1", "s1", "gpuext-label", "/box", offer, setup, can=Capabilities("container"))
    with contextlib.closing(Ledger(path)) as ledger:
        ledger.save_session(SessionRecord("s1", "train", "/laptop/project/train.ipynb", setup, head=manifest.id))
        ledger.save_checkpoint("s1", describe(manifest, safe=True), pinned=True)
        for hours, state in ((0, BoxState.CREATING), (0, BoxState.RUNNING), (2, BoxState.STOPPED)):
            box.stranded = {"model.pt": "it had not come home"} if hours else {}
            with mock.patch.object(ledger.clock, "now", return_value=BEGAN + hours * 3600):
                ledger.save_box(box, state)


def record_sync(scratch, target):
    with contextlib.closing(Pair(scratch)) as pair:
        for name, content in FILES.items():
            write(pair.laptop / name, content)
        pair.flush()
    dump(scratch / "agreed", target)


def main():
    folder = SAMPLES / __version__
    if folder.exists():
        sys.exit(f"{folder} holds the samples of {__version__} already. Raise the version to record a new release.")
    folder.mkdir(parents=True)
    manifest = record_checkpoint(VARIABLES, folder / "checkpoint")
    record_checkpoint(TENSORS, folder / "tensors")
    (folder / "config.toml").write_text(CONFIG)
    with tempfile.TemporaryDirectory() as scratch:
        record_ledger(Path(scratch, "ledger.sqlite"), manifest)
        dump(Path(scratch, "ledger.sqlite"), folder / "ledger.sql")
        record_sync(Path(scratch, "sync"), folder / "agreed.sql")


if __name__ == "__main__":
    main()
