import gc
import itertools
import threading
import tracemalloc
import weakref

import numpy as np
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from jupyter_gpuext.checkpoint.storage import store as store_module
from jupyter_gpuext.checkpoint.storage.errors import Abandoned
from jupyter_gpuext.checkpoint.storage.manifest import CHUNK_BYTES
from jupyter_gpuext.checkpoint.storage.store import Store

from .round_trip import checkpoint, revive


def noise(chunks):
    return np.random.default_rng().random(chunks * CHUNK_BYTES // 8)


@pytest.fixture
def hashed(monkeypatch):
    """The sizes of what was hashed in full."""
    sizes, put = [], Store.put
    monkeypatch.setattr(Store, "put", lambda self, data: (sizes.append(len(data)), put(self, data))[1])
    return sizes


def test_only_a_changed_chunk_is_hashed_in_full(store, hashed):
    namespace = {"a": noise(20)}
    checkpoint(namespace, store)
    hashed.clear()
    namespace["a"][[-1, -2]] = namespace["a"][[-2, -1]]
    assert np.array_equal(revive(checkpoint(namespace, store), store)[0]["a"], namespace["a"])
    assert hashed == [CHUNK_BYTES]


def test_chunks_that_were_swept_are_stored_again(store, tmp_path):
    namespace = {"a": noise(3)}
    first = checkpoint(namespace, store)
    Store(tmp_path / "store").keep_only([])
    second = checkpoint(namespace, store)
    assert second.new_bytes == first.new_bytes and not store.missing(second.chunks)


def test_an_abandoned_save_stops_soon_and_is_not_wasted(store, hashed):
    namespace, threads = {"a": noise(240)}, threading.active_count()
    with pytest.raises(Abandoned):
        checkpoint(namespace, store, should_abandon=lambda: len(hashed) > 20)
    assert 20 < len(hashed) < 200 and threading.active_count() == threads
    checkpoint(namespace, store)
    assert hashed.count(CHUNK_BYTES) == 240


def test_a_buffer_that_changes_during_the_save_yields_only_true_chunks(store, monkeypatch):
    array, write, values = noise(1), store_module.write_atomically, itertools.count()
    before = array.copy()

    def change_then_write(*arguments, **options):
        array[0] = next(values)
        write(*arguments, **options)

    checkpoint({"a": noise(1)}, store)  # the pickle itself is stored already
    with monkeypatch.context() as patch:
        patch.setattr(store_module, "write_atomically", change_then_write)
        manifest = checkpoint({"a": array}, store)
    assert np.array_equal(revive(manifest, store)[0]["a"], before) and array[0] == 0
    assert revive(checkpoint({"a": array}, store), store)[0]["a"][0] == 0


@pytest.mark.parametrize("make", [lambda a: a, lambda a: a[::3], bytes, bytearray], ids=["array", "strided", "b", "ba"])
def test_a_large_buffer_is_not_copied_either_way(store, make):
    value = make(noise(150))
    size = memoryview(value).nbytes
    tracemalloc.start()
    try:
        manifest = checkpoint({"value": value}, store)
        saving = tracemalloc.get_traced_memory()[1]
        tracemalloc.reset_peak()
        revived = revive(manifest, store)[0]["value"]
        loading = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert saving < size / 4 and size <= loading < 1.1 * size and bytes(revived) == bytes(value)


def test_the_same_bytes_are_the_same_chunks_whatever_holds_them(store):
    array = noise(2)
    holders = [array, {"deep": [0, array.reshape(2, -1)]}, array.tobytes(), bytearray(array)]
    assert len({repr(checkpoint({"x": holder}, store).parts[0].buffers) for holder in holders}) == 1


def test_a_save_keeps_nothing_alive(store):
    array = noise(1)
    reference = weakref.ref(array)
    gc.disable()
    try:
        checkpoint({"a": array, "b": [array[1:]], "c": [array, threading.Lock()]}, store)
        del array
        assert reference() is None
    finally:
        gc.enable()


@pytest.mark.parametrize("make", [bytes, bytearray, bytes.hex], ids=["bytes", "bytearray", "text"])
def test_large_content_inside_an_object_is_not_stored_again_when_it_shifts(store, make):
    holder = {"log": [], "vocabulary": make(noise(3).tobytes())}
    checkpoint({"holder": holder}, store)
    holder["log"].append("step 1")
    manifest = checkpoint({"holder": holder}, store)
    assert manifest.new_bytes < 300 and revive(manifest, store)[0]["holder"] == holder


#: Some of these sizes have a byte that is itself an opcode of bytes or text.
SIZES = st.sampled_from([0, 1, 66, 88, 150, 65_535, 65_536, 0x014242, 0x015858, 0x019696])
CONTENT = st.builds(lambda unit, size: unit * size, st.sampled_from([b"B", bytearray(b"\x95"), "X", "é\ud800"]), SIZES)
NESTED = st.recursive(CONTENT | st.none(), lambda inner: st.lists(inner, max_size=3) | st.tuples(inner), max_leaves=4)


@settings(max_examples=60, suppress_health_check=list(HealthCheck))
@given(values=st.lists(NESTED, min_size=1, max_size=3))
def test_large_content_comes_back_from_any_place_in_a_pickle(store, values):
    variables = {"all": values, "array": np.arange(9000), **{f"v{n}": value for n, value in enumerate(values)}}
    values.append(variables["array"])
    manifest = checkpoint(variables, store)
    revived, failed = revive(manifest, store)
    assert not failed and revived["all"].pop() is revived["array"] and revived["array"].sum() == 40_495_500
    assert repr(revived["all"]) == repr(values[:-1]) == repr([revived[f"v{n}"] for n in range(len(values) - 1)])
