"""Large frames of strings, in object columns and in Arrow's."""

import pickle

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest

from jupyter_gpuext.checkpoint.bulk import arrow_strings, object_arrays
from jupyter_gpuext.checkpoint.storage.store import Store
from tests.checkpoint.round_trip import checkpoint, revive

DTYPES = [object, "string[python]", "str", "string[pyarrow]", pd.ArrowDtype(pa.string())]
#: It must outlive each buffer that it gave out.
POOL = pa.proxy_memory_pool(pa.default_memory_pool())


@pytest.fixture
def store(tmp_path):
    return Store(tmp_path / "store")


def frame(dtype):
    """In several chunks, of which one is a slice and one is empty."""
    texts = [None if n % 97 == 0 else f"é{n:0{n % 60}}" for n in range(80_000)]
    whole = pd.DataFrame({"a": texts, "b": texts[::-1]}, dtype=dtype).assign(n=range(len(texts)))
    return pd.concat([whole.iloc[5:70_001], whole.iloc[:0], whole.iloc[3:900]], ignore_index=True)


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_a_frame_comes_back_with_each_change(store, dtype, monkeypatch):
    namespace = {"df": (df := frame(dtype)), "head": df.head(), "holder": [df]}
    first = checkpoint(namespace, store)
    with monkeypatch.context() as patch:
        patch.delattr(object_arrays, "_write")
        assert checkpoint(namespace, store).same_content(first)
    df.loc[2, "a"] = "changed"
    revived, failed = revive(checkpoint(namespace, store), store)
    assert failed == {} and revived["holder"][0] is revived["df"]
    pd.testing.assert_frame_equal(revived["df"], df)
    revived["df"].loc[1, "b"] = "later"
    pd.testing.assert_frame_equal(revived["head"], namespace["head"])


@pytest.mark.parametrize("dtype", DTYPES[2:], ids=str)
def test_an_arrow_column_is_not_copied_and_has_the_chunks_that_pandas_would_give_it(store, dtype, monkeypatch):
    """An earlier release's checkpoint counts on a set-up cell to make those again."""
    namespace = {"df": frame(dtype)}
    usual = pa.default_memory_pool()
    pa.set_memory_pool(POOL)
    try:
        ours = checkpoint(namespace, store)
    finally:
        pa.set_memory_pool(usual)
    assert POOL.max_memory() < len(pickle.dumps(namespace)) / 20
    monkeypatch.setattr(arrow_strings, "FEWEST_BYTES", 1 << 60)
    assert checkpoint(namespace, store).parts[0].buffers == ours.parts[0].buffers


def test_a_write_to_the_memory_under_an_arrow_column_is_seen(store):
    memory = np.full(2_000_000, ord("a"), "u1")
    buffers = [None, pa.py_buffer(np.arange(0, 2_000_001, 10)), pa.py_buffer(memory)]
    namespace = {"column": pd.array(pa.Array.from_buffers(pa.large_string(), 200_000, buffers), dtype="str")}
    checkpoint(namespace, store)
    memory[-1] = ord("z")
    assert revive(checkpoint(namespace, store), store)[0]["column"][-1] == "aaaaaaaaaz"
