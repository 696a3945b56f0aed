import contextlib
import subprocess
import sys

import pytest
import torch

from jupyter_gpuext.checkpoint import tensors
from jupyter_gpuext.checkpoint.storage import device_memory
from jupyter_gpuext.checkpoint.storage.chunk_reader import ChunkReader
from jupyter_gpuext.checkpoint.storage.chunk_writer import ChunkWriter
from jupyter_gpuext.checkpoint.storage.manifest import CHUNK_BYTES
from tests.checkpoint.conftest import store  # noqa: F401
from tests.checkpoint.round_trip import cell, check_survives, checkpoint, loaded_from, revive

# ruff: noqa: F811
IMPORTS = "import numpy as np, torch\nfrom torch import nn\n"
SURVIVES = {
    "hooks on gradients": (
        "p = nn.Parameter(torch.ones(1)); seen = []; handle = p.register_hook(lambda grad: 2 * grad)\n"
        "p.register_post_accumulate_grad_hook(lambda p: seen.append(p.grad.item()))",
        "p.sum().backward(); handle.remove(); p.sum().backward(); assert seen == [2, 3]",
    ),
    "a state dict": (
        "model = nn.Linear(40, 40); state = model.state_dict()",
        "state['weight'].zero_(); assert not model.weight.any() and type(model.weight) is nn.Parameter",
    ),
    "views of other types": (
        "a = torch.zeros(4); b = a.view(torch.int32); c = a.expand(9, 4); s = a.untyped_storage()",
        "a[1] = 1; assert b[1] == 0x3F800000 and c[8, 1] == 1 and s.data_ptr() == a.data_ptr()",
    ),
    "an array from a tensor": (
        "t = torch.zeros(30, 30); whole, column = t.numpy(), t[:, 1].numpy()",
        "t[2, 1] = 1; assert whole[2, 1] == column[2] == 1",
    ),
    "two tensors from one array": (
        "a, b = (lambda x: (torch.from_numpy(x), torch.from_numpy(x[1:])))(np.zeros(4))",
        "a[1] = 1; assert b[0] == 1",
    ),
    "a conjugate": ("a = torch.tensor([1j]).conj(); b = a.imag", "assert a == -1j and b == -1"),
    "empty and scalar": ("a = torch.zeros(0, 3); b = torch.tensor(True)", "assert a.shape == (0, 3) and b.item()"),
    "float8": ("a = torch.ones(3).to(torch.float8_e4m3fn)", "assert a.float().sum() == 3"),
    "compressed rows": ("a = torch.eye(3).to_sparse_csr()", "assert a.to_dense().trace() == 3"),
    "quantized": ("a = torch.quantize_per_tensor(torch.ones(3), 0.5, 0, torch.qint8)", "assert a.dequantize()[0] == 1"),
    "a sparse gradient": (
        "e = nn.Embedding(9, 2, sparse=True); e(torch.tensor([1, 1])).sum().backward()",
        "assert e.weight.grad.is_sparse and e.weight.grad.to_dense()[1, 0] == 2",
    ),
    "a model on the meta device": ("m = nn.Linear(10**5, 10**5, device='meta')", "assert m.weight.is_meta"),
    "a lazy module": ("m = nn.LazyLinear(2)", "assert m(torch.ones(3)).shape == (2,)"),
    "a recurrent module": ("m = nn.LSTM(2, 2); y = m(torch.ones(1, 2))[0]", "assert m(torch.ones(1, 2))[0].equal(y)"),
    "a parametrized module": (
        "m = nn.utils.parametrizations.weight_norm(nn.Linear(2, 2)); y = m(torch.ones(2))",
        "assert m(torch.ones(2)).equal(y)",
    ),
    "subclasses with attributes": (
        "class P(nn.Parameter): pass\nclass T(torch.Tensor): pass\n"
        "p = P(torch.ones(2)); p.me = p; t = torch.ones(2).as_subclass(T)",
        "assert type(p) is P and p.me is p and p.requires_grad and type(t + 1) is T",
    ),
    "a decorated function": (
        "@torch.no_grad()\ndef f(): return torch.is_grad_enabled(), n\nn = 1",
        "n = 2; assert f() == (False, 2)",
    ),
    "LBFGS": (
        "x = torch.ones(1, requires_grad=True); o = torch.optim.LBFGS([x])",
        "o.step(lambda: (o.zero_grad(), (y := (x - 3).square().sum()).backward(), y)[2]); assert abs(x - 3) < 1e-3",
    ),
    "a scaler between step and update": (
        "x = torch.ones(1, requires_grad=True); o = torch.optim.SGD([x], lr=1); s = torch.amp.GradScaler('cpu', 8.0)\n"
        "s.scale(x.sum()).backward(); s.step(o)",
        "o.zero_grad(); s.scale(x.sum()).backward(); s.step(o); s.update(); assert x == -1 and s.get_scale() == 8",
    ),
    "the global generator": ("g = torch.manual_seed(0)", "assert g is torch.default_generator"),
    "a loader with persistent workers": (
        "d = torch.utils.data.DataLoader(range(4), num_workers=1, persistent_workers=True); list(d)",
        "assert sum(d) == 6",
    ),
}


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(("code", "check"), SURVIVES.values(), ids=SURVIVES)
def test_survives(store, code, check):
    check_survives(store, IMPORTS + code, check)


def test_writes_that_bypass_the_version_counter_are_caught(store):
    tensor = torch.rand(CHUNK_BYTES)
    array = tensor.numpy()
    checkpoint({"t": tensor}, store)
    tensor.data[0], array[-1] = 2, 3
    manifest = checkpoint({"t": tensor}, store)
    assert manifest.new_bytes == 2 * CHUNK_BYTES and revive(manifest, store)[0]["t"].equal(tensor)


def test_a_save_leaves_a_tensor_as_it_was(store):
    tensor = torch.zeros(9000)
    checkpoint({"t": tensor}, store)
    assert tensor._version == 0 and tensor.resize_(90_000).shape == (90_000,)


def test_weights_are_the_same_chunks_whatever_wraps_them(store):
    layer = torch.nn.Linear(600, 600)
    holders = [layer, torch.nn.Sequential(layer), [one.detach().clone() for one in layer.parameters()]]
    buffers = [checkpoint({"x": holder}, store).parts[0].buffers for holder in holders]
    assert len(buffers[0]) == 2 and buffers[0] == buffers[1] == buffers[2]


def test_a_tensor_whose_device_is_missing_goes_to_the_cpu(store):
    class OnAnotherGpu:
        def __reduce__(self):
            return tensors.revive_storage, (b"ab", 2, "cuda:99")

    revived, loaded = loaded_from(checkpoint({"a": OnAnotherGpu(), "b": OnAnotherGpu()}, store), store)
    assert revived["a"].tolist() == list(b"ab") and len(loaded.notices) == 1 and "cuda:99" in loaded.notices[0]


def test_random_state_and_settings_come_back(store):
    torch.manual_seed(3)
    manifest, drawn = checkpoint({}, store, whole=True), torch.rand(3)
    torch.set_default_dtype(torch.float64)
    try:
        revive(manifest, store)
        assert torch.rand(3).equal(drawn)
    finally:
        torch.set_default_dtype(torch.float32)


def test_modes_that_were_set_come_back_but_not_those_of_a_with_block(store):
    def save(namespace):
        return checkpoint(namespace, store, whole=True)

    code = "import torch\nwith torch.no_grad(), torch.device('meta'): manifest = __save(globals())"
    revive(cell(code, __save=save)["manifest"], store)
    assert torch.is_grad_enabled() and torch.ones(1).is_cpu
    plain = save({})
    try:
        torch.set_grad_enabled(False)
        torch.set_default_device("meta")
        changed = save({})
        revive(plain, store)
        assert torch.is_grad_enabled() and torch.ones(1).is_cpu
        revive(changed, store)
        assert not torch.is_grad_enabled() and torch.ones(1).is_meta
    finally:
        torch.set_grad_enabled(True)
        torch.set_default_device(None)


def test_arrays_load_without_torch_and_a_save_does_not_import_it(store, tmp_path):
    store.commit(checkpoint(cell(IMPORTS + "t = torch.ones(9); a = t[2:].numpy()"), store, whole=True))
    script = """if True:
        import sys
        from pathlib import Path
        from jupyter_gpuext.checkpoint.storage.store import Store
        from tests.checkpoint.round_trip import checkpoint, revive
        store = Store(Path(sys.argv[1]))
        checkpoint({"x": 1}, store, whole=True)
        assert not {"torch", "numpy"} & sys.modules.keys()
        sys.modules["torch"] = None
        revived, failed = revive(store.manifest(store.ids()[0]), store)
        assert revived["a"].sum() == 7 and failed.keys() == {"t", "torch", "nn"}, failed
    """
    subprocess.run([sys.executable, "-c", script, tmp_path / "store"], check=True, cwd=__file__.rpartition("tests")[0])


@pytest.mark.parametrize("size", [2 * CHUNK_BYTES, 2 * CHUNK_BYTES + 3, 70_001])
def test_a_device_fingerprint_tells_position_length_and_every_bit(size):
    data = torch.zeros(size, dtype=torch.uint8)
    seen = [tuple(device_memory.fingerprints(one)) for one in (data, data[:-1])]
    for places, value in [([0], 1), ([4], 1), ([7], 128), ([7, 15], 128), ([-1], 1)]:
        changed = data.clone()
        changed[places] = value
        seen.append(tuple(device_memory.fingerprints(changed)))
    assert len(set(seen)) == len(seen) and seen[0] == tuple(device_memory.fingerprints(data.clone()))
    assert seen[2][1:] == seen[0][1:] and len(seen[0]) == -(-size // CHUNK_BYTES)


@pytest.mark.parametrize("chunks", [8, 70])
def test_the_way_off_a_device_fetches_only_changed_chunks(store, monkeypatch, chunks):
    """The GPU's code, over a CPU tensor."""
    data = torch.randint(256, (chunks * CHUNK_BYTES + 3,), dtype=torch.uint8)
    fetched, fetch = [], device_memory._fetch
    monkeypatch.setattr(device_memory, "_fetch", lambda piece: (fetched.append(len(piece)), fetch(piece))[1])

    def write(tensor):
        fetched.clear()
        writer = ChunkWriter(store, lambda: False)
        with contextlib.closing(writer.workers):
            blob = device_memory.write(tensor, writer)
            writer.workers.wait()
        return blob

    assert write(data) == checkpoint({"t": data}, store).parts[0].buffers[0] and sum(fetched) == len(data)
    data[CHUNK_BYTES] += 1
    blob = write(data)
    assert fetched == [CHUNK_BYTES]
    monkeypatch.setattr(device_memory.known_chunks, "_digests", {})
    device_memory.read_into(revived := torch.empty_like(data), blob, ChunkReader(store, []))
    assert revived.equal(data) and write(revived) == blob and not fetched


def test_a_polars_frame_has_the_same_chunks_however_many_cores_made_it(store):
    made = """
        import polars as pl
        frame = pl.concat([pl.DataFrame({'a': range(n, n + size)}) for n in starts], rechunk=False)
    """
    one, many = (cell(made, size=size, starts=range(0, 80_000, size))["frame"] for size in (80_000, 10_000))
    assert (one.n_chunks(), many.n_chunks()) == (1, 8)
    assert checkpoint({"frame": one}, store).chunks == checkpoint({"frame": many}, store).chunks


def test_a_result_whose_graph_is_lost_is_named_and_never_passes_for_a_constant(store):
    made = """
        import torch
        model = torch.nn.Linear(2, 2); x = torch.ones(2)
        spent = model(x).square().sum(); spent.backward()
        outputs = {'logits': model(x)}; loss = model(x).square().sum(); first = model.bias[:1]
        hidden = model(x) + 1; hidden.retain_grad(); hidden.sum().backward(retain_graph=True)
    """
    namespace = cell(made)
    manifest = checkpoint(namespace, store)
    assert manifest.graphs == ["first", "hidden", "loss", "outputs"] and not manifest.skipped
    with torch.no_grad():
        revived, failed = revive(manifest, store)
    assert not failed and all(repr(revived[name]) == repr(namespace[name]) for name in ("spent", *manifest.graphs))
    assert revived["hidden"].grad.tolist() == [1, 1]
    for code in ("loss.backward()", "(loss + model.bias.sum()).backward()", "spent += loss; spent.backward()"):
        with pytest.raises(RuntimeError, match="its autograd graph did not come along"):
            exec(code, revived)
    exec("model.zero_grad(); (loss.detach() + model.bias.sum()).backward()", revived)
    assert revived["model"].bias.grad.tolist() == [1, 1]
    again = checkpoint(revived, store)
    assert not again.graphs and repr(revive(again, store)[0]["loss"]) == repr(namespace["loss"])


def test_a_gradient_hook_that_cannot_be_saved_is_named_and_costs_no_model(store):
    made = """
        import threading, torch
        model = torch.nn.Linear(2, 2); optimizer = torch.optim.SGD(model.parameters())
        model.weight.register_hook(lambda grad, lock=threading.Lock(): grad)
    """
    namespace = cell(made)
    manifest = checkpoint(namespace, store)
    assert set(manifest.skipped) == {f"the hooks or attributes added to {name}" for name in ("model", "optimizer")}
    revived, failed = revive(manifest, store)
    assert not failed and revived["model"].weight.equal(namespace["model"].weight)
    assert revived["optimizer"].param_groups[0]["params"][0] is revived["model"].weight


def test_an_attribute_that_was_set_on_a_frame_comes_along_or_is_named(store):
    made = """
        import threading, types, pandas as pd
        frame, locked = pd.DataFrame({'a': [1, 2]}), pd.Series([3])
        frame.total = types.MethodType(lambda self: self.a.sum(), frame)
        locked.lock = threading.Lock()
    """
    manifest = checkpoint(cell(made), store)
    assert set(manifest.skipped) == {"the hooks or attributes added to locked"}
    revived, _ = revive(manifest, store)
    revived["frame"].loc[0, "a"] = 5
    assert revived["frame"].total() == 7 and revived["locked"][0] == 3
