"""Variables that share objects with one that cannot be loaded."""

import sys
import types
from dataclasses import replace

import numpy as np
import pytest

from jupyter_gpuext.checkpoint.storage.chunk_reader import NOT_REMADE
from jupyter_gpuext.model.errors import Damaged

from .round_trip import cell, checkpoint, revive

SHARING = """
import collections, numpy as np
class Lost:
    def __reduce__(self): return open, ('/no/such/file',)
class Unfillable:
    def __setstate__(self, state): raise OSError('/no/such/file')
class Box:
    def __init__(self, *items): self.items = list(items)
def closure(*items): return lambda: items
model = Box(np.arange(9000.0)); optimizer = Box(model, model.items[0][1:]); last = Box(optimizer, np.arange(8000))
"""
LOST = {
    "in a list": "bad = [model, Lost(), optimizer]",
    "in a dict, before what it shares": "bad = {'a': (Lost(), np.ones(7000)), 'b': last}",
    "in an attribute": "bad = Box(Box(Lost()), last)",
    "in a set": "bad = collections.OrderedDict(a={frozenset([Lost()])}, b=last)",
    "in a closure": "bad = closure(last, Lost())",
    "in a class": "class bad:\n    parts = last, Lost()",
    "by its own state": "bad = Unfillable(); bad.last = last",
}


@pytest.mark.parametrize("code", LOST.values(), ids=LOST)
def test_the_others_still_share(store, code):
    revived, failed = revive(checkpoint(cell(SHARING + code), store), store)
    assert list(failed) == ["bad"] and "/no/such/file" in failed["bad"]
    model, optimizer, last = revived["model"], revived["optimizer"], revived["last"]
    assert last.items[0] is optimizer and optimizer.items[0] is model and isinstance(model, revived["Box"])
    assert optimizer.items[1].base is model.items[0] and last.items[1][-1] == 7999


def test_what_reaches_a_lost_object_through_a_cycle_is_lost_too(store):
    code = "a = Box(model); b = Box(a); a.items += [b, Lost()]"
    assert revive(checkpoint(cell(SHARING + code), store), store)[1].keys() == {"a", "b"}


def test_a_missing_package(store, monkeypatch):
    package = types.ModuleType("gone")
    exec("class Engine: pass", vars(package))
    with monkeypatch.context() as patch:
        patch.setitem(sys.modules, "gone", package)
        manifest = checkpoint(cell(SHARING + "import gone\nengine = gone.Engine(); engine.model = model"), store)
    revived, failed = revive(manifest, store)
    assert failed.keys() == {"gone", "engine"} and "No module named 'gone'" in failed["engine"]
    assert revived["optimizer"].items[0] is revived["model"]


def test_a_chunk_that_set_up_did_not_make_again_costs_only_its_holders(store):
    namespace = cell(SHARING + "frozen = Box(np.ones(5000), model)")
    manifest = checkpoint(namespace, store)
    (remade,) = checkpoint({"same": np.ones(5000)}, store).parts[0].buffers[0].chunks
    store.keep_only([], manifest.chunks.keys() - {remade})
    revived, failed = revive(replace(manifest, remade=[remade]), store)
    assert failed == {"frozen": NOT_REMADE} and revived["optimizer"].items[0] is revived["model"]
    with pytest.raises(Damaged):
        revive(manifest, store)
