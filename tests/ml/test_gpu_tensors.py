"""Checkpoints of what is on a CUDA GPU."""

import gc
import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path
from textwrap import dedent

import pytest
import torch

from jupyter_gpuext.checkpoint.storage import device_memory
from jupyter_gpuext.checkpoint.storage.manifest import CHUNK_BYTES
from tests.checkpoint.conftest import store  # noqa: F401
from tests.checkpoint.round_trip import cell, check_survives, checkpoint, loaded_from, revive

from .object_kinds import PRELUDE

# ruff: noqa: F811
pytestmark = [pytest.mark.gpu, pytest.mark.filterwarnings("ignore")]
MB = 1 << 20
TRAINING = """
def training(**options):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(300, 300), nn.Dropout(), nn.Linear(300, 1)).cuda()
    adam = torch.optim.AdamW(model.parameters(), **options)
    return model, adam, torch.optim.lr_scheduler.StepLR(adam, 1, 0.5), torch.amp.GradScaler(init_scale=8.0)

def train(model, adam, schedule, scaler):
    device = next(model.parameters()).device
    adam.zero_grad()
    with torch.autocast('cuda'):
        loss = model(torch.randn(8, 300, device=device)).square().mean()
    scaler.scale(loss).backward(); scaler.step(adam); scaler.update(); schedule.step()
    return weights(model)
"""
SURVIVES = {
    "sizes around each threshold": (
        f"sizes = 0, 1, 1023, 1024, 65535, 65537, {CHUNK_BYTES}, {70 * CHUNK_BYTES + 3}\n"
        "on_cpu = [torch.randint(256, (n,), dtype=torch.uint8) for n in sizes]; on_gpu = [t.cuda() for t in on_cpu]",
        "assert all(gpu.is_cuda and gpu.cpu().equal(cpu) for cpu, gpu in zip(on_cpu, on_gpu))",
    ),
    "views": (
        "a = torch.zeros(400, 400, device='cuda', dtype=torch.bfloat16); b = {'row': a.T[3]}",
        "a[1, 3] = 5; assert b['row'][1] == 5 and b['row'].is_cuda",
    ),
    "sparse": (
        "a = torch.eye(3).cuda().to_sparse(); b = torch.eye(3).cuda().to_sparse_csr()",
        "assert a.is_cuda and b.is_cuda and (a.to_dense() + b.to_dense()).trace() == 6",
    ),
    "made in inference mode": (
        "with torch.inference_mode(): a = torch.ones(99_999, device='cuda')",
        "assert a.is_cuda and a.sum() == 99_999",
    ),
    "pinned": ("a = torch.ones(99_999).pin_memory()", "assert a.is_cpu and a.sum() == 99_999"),
    "a generator": (
        "g = torch.Generator('cuda').manual_seed(1); twin = g.clone_state()",
        "assert torch.rand(3, device='cuda', generator=g).equal(torch.rand(3, device='cuda', generator=twin))",
    ),
    "cuDNN's flat weights": (
        "m = nn.LSTM(64, 64).cuda(); x = torch.ones(2, 64).cuda(); y = m(x)[0]",
        "with warnings.catch_warnings():\n    warnings.simplefilter('error'); assert m(x)[0].equal(y)",
    ),
    "Accelerate with float16": (
        "from accelerate import Accelerator\naccelerator = Accelerator(mixed_precision='fp16'); m = nn.Linear(4, 4)\n"
        "m, sgd = accelerator.prepare(m, torch.optim.SGD(m.parameters(), lr=0.1))\n"
        "def step(): accelerator.backward(m(torch.ones(4).cuda()).mean() / 99); sgd.step(); sgd.zero_grad()\nstep()",
        "before = weights(m); assert dtype_inside(m, step) == torch.float32 and not weights(m).equal(before)\n"
        "assert sgd.scaler is accelerator.scaler and sgd.scaler._scale.is_cuda",
    ),
}


def in_new_process(code, tmp_path, **environ):
    """It has `store`, and the helpers of `trip`."""
    start = f"""
        from pathlib import Path
        from jupyter_gpuext.checkpoint.storage.store import Store
        from tests.checkpoint.round_trip import *
        import torch
        store = Store(Path({str(tmp_path / "store")!r}))
    """
    environ = {**os.environ, "PYTHONPATH": os.pathsep.join([str(Path(__file__).parents[2]), *sys.path]), **environ}
    subprocess.run([sys.executable, "-c", dedent(start) + dedent(code)], check=True, cwd=tmp_path, env=environ)


def copied_off(action):
    """The bytes that leave the GPU, as CUDA's own profiler counts them."""
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
        result = action()
    with tempfile.NamedTemporaryFile(suffix=".json") as trace:
        profile.export_chrome_trace(trace.name)
        events = json.loads(Path(trace.name).read_text())["traceEvents"]
    return result, sum(event["args"]["bytes"] for event in events if event.get("name", "").startswith("Memcpy DtoH"))


@pytest.mark.parametrize(("code", "check"), SURVIVES.values(), ids=SURVIVES)
def test_survives(store, code, check):
    check_survives(store, PRELUDE + code, check)


@pytest.mark.parametrize("options", ["", "fused=True"])
def test_training_goes_on_bit_for_bit_in_a_new_process(store, tmp_path, options):
    namespace = cell(f"{PRELUDE}{TRAINING}\nrun = training({options}); train(*run); model, adam = run[:2]")
    store.commit(checkpoint(namespace, store, whole=True))
    torch.save(eval("[train(*run) for _ in range(3)][-1]", namespace), tmp_path / "expected")
    check = """
        revived, loaded = loaded_from(store.manifest(store.ids()[0]), store)
        assert not loaded.failed and not loaded.notices
        assert revived["adam"].param_groups[0]["params"][0] is revived["model"][0].weight
        assert eval("[train(*run) for _ in range(3)][-1]", revived).equal(torch.load("expected"))
    """
    in_new_process(check, tmp_path)


def test_a_lora_trainer_predicts_the_same_and_trains_on_in_a_new_process(store, tmp_path, monkeypatch):
    from accelerate.state import AcceleratorState

    AcceleratorState._reset_state(reset_partial_state=True)
    monkeypatch.chdir(tmp_path)
    make = """
        import peft, transformers
        model = peft.get_peft_model(llama(), peft.LoraConfig(r=2, target_modules=['q_proj']))
        options = dict(max_steps=2, save_strategy="no", report_to=[], fp16=True, disable_tqdm=True, learning_rate=0.1)
        trainer = transformers.Trainer(model, transformers.TrainingArguments("runs", **options), train_dataset=tokens())
        trainer.train(); predicted = trainer.predict(tokens()).predictions
    """
    store.commit(manifest := checkpoint(cell(PRELUDE + dedent(make)), store, whole=True))
    AcceleratorState._reset_state(reset_partial_state=True)
    assert not manifest.skipped
    check = """
        revived, failed = revive(store.manifest(store.ids()[0]), store)
        assert not failed, failed
        trainer, before = revived["trainer"], revived["weights"](revived["model"])
        assert before.is_cuda and (trainer.predict(revived["tokens"]()).predictions == revived["predicted"]).all()
        trainer.train()
        assert not revived["weights"](revived["model"]).equal(before)
    """
    in_new_process(check, tmp_path)


def test_without_a_gpu_all_arrives_on_the_cpu_with_a_notice(store, tmp_path):
    namespace = cell(f"{PRELUDE}{TRAINING}\nrun = training(); held = {{'weights': train(*run)}}")
    store.commit(checkpoint(namespace, store, whole=True))
    check = """
        revived, loaded = loaded_from(store.manifest(store.ids()[0]), store)
        assert not loaded.failed and len(loaded.notices) == 1 and "no cuda:0 here" in loaded.notices[0]
        held = revived["held"]["weights"]
        assert held.is_cpu and held.equal(revived["weights"](revived["run"][0]))
        assert not eval("train(*run)", revived).equal(held)
    """
    in_new_process(check, tmp_path, CUDA_VISIBLE_DEVICES="")


def test_only_changed_chunks_leave_the_gpu(store):
    tensor = torch.rand(64 * MB, device="cuda")
    _, first = copied_off(lambda: checkpoint({"t": tensor}, store))
    _, unchanged = copied_off(lambda: checkpoint({"t": tensor}, store))
    tensor.data[[5, -1]] = tensor.data[[-1, 5]]  # unseen by the version counter, and by a plain sum
    manifest, changed = copied_off(lambda: checkpoint({"t": tensor}, store))
    assert first >= 256 * MB and unchanged < MB / 16 and 2 * CHUNK_BYTES <= changed < 2 * CHUNK_BYTES + MB / 16
    revived = revive(manifest, store)[0]["t"]
    assert manifest.new_bytes == 2 * CHUNK_BYTES and revived.equal(tensor)


def test_nothing_leaves_the_gpu_after_a_restore(store, monkeypatch):
    manifest = checkpoint({"t": torch.rand(4 * MB + 1, device="cuda")}, store)
    monkeypatch.setattr(device_memory.known_chunks, "_digests", {})
    revived = revive(manifest, store)[0]
    again, copied = copied_off(lambda: checkpoint(revived, store))
    assert again.same_content(manifest) and 0 < copied < MB / 16


def test_chunks_are_the_same_on_the_gpu_and_the_cpu(store):
    tensor = torch.rand(MB + 5)
    on_cpu, on_gpu = (checkpoint({"t": one}, store).parts[0].buffers for one in (tensor, tensor.cuda()))
    assert on_cpu == on_gpu


@pytest.mark.parametrize("size", [4, MB])
def test_work_on_another_stream_is_waited_for(store, size):
    tensor = torch.zeros(size, device="cuda")
    checkpoint({"t": tensor.add_(1)}, store)
    with torch.cuda.stream(torch.cuda.Stream()):
        torch.cuda._sleep(500_000_000)
        tensor.add_(1)
    assert revive(checkpoint({"t": tensor}, store), store)[0]["t"].eq(2).all()


def test_a_save_takes_little_gpu_memory_and_neither_forks_nor_draws(store):
    tensor, started = torch.rand(256 * MB, device="cuda"), []
    events = ("os.fork", "os.forkpty", "os.posix_spawn", "subprocess.Popen")
    sys.addaudithook(lambda event, arguments: started.append(event) if event in events else None)
    before, state = torch.cuda.memory_allocated(), torch.cuda.get_rng_state()
    torch.cuda.reset_peak_memory_stats()
    checkpoint({"t": tensor}, store, whole=True)
    assert torch.cuda.max_memory_allocated() - before < 48 * MB and torch.cuda.memory_allocated() - before <= 4 * MB
    assert not started and torch.cuda.get_rng_state().equal(state)


def test_a_full_gpu_is_still_saved_and_what_does_not_fit_loads_on_the_cpu(store):
    gc.collect()
    torch.cuda.empty_cache()  # or the pair lands in an earlier test's block, whose free part has room for a second
    pair = [torch.rand(16 * MB, device="cuda") for _ in range(2)]
    expected, total = [one.cpu() for one in pair], torch.cuda.mem_get_info()[1]
    torch.cuda.empty_cache()
    reserved = torch.cuda.memory_reserved()
    try:
        torch.cuda.set_per_process_memory_fraction(reserved / total)
        manifest = checkpoint({"pair": pair}, store)
        torch.cuda.set_per_process_memory_fraction((reserved + 100 * MB) / total)  # room for one of the two
        revived, loaded = loaded_from(manifest, store)
    finally:
        torch.cuda.set_per_process_memory_fraction(1.0)
    assert all(one.is_cpu and one.equal(other) for one, other in zip(revived["pair"], expected, strict=True))
    assert loaded.notices == ["The GPU's memory ran out, so the tensors of pair are on the CPU."]


def test_a_save_does_not_start_cuda_and_a_failed_gpu_costs_only_what_is_on_it(store, tmp_path):
    check = """
        checkpoint({"t": torch.ones(9)}, store, whole=True)
        assert not torch.cuda.is_initialized()
        namespace = {"cpu": torch.ones(9), "small": torch.ones(9).cuda(), "large": torch.ones(99_999).cuda()}
        try:
            namespace["small"][torch.tensor([99]).cuda()].item()
        except RuntimeError:
            manifest = checkpoint(namespace, store, whole=True)
        assert manifest.variables == ["cpu"] and manifest.skipped.keys() == {"small", "large"}
        assert all("device-side assert" in why for why in manifest.skipped.values()), manifest.skipped
    """
    in_new_process(check, tmp_path)


def test_the_default_device_comes_back_where_it_exists(store, tmp_path):
    torch.set_default_device("cuda")
    try:
        store.commit(checkpoint({"t": torch.ones(99_999)}, store, whole=True))
    finally:
        torch.set_default_device(None)
    check = """
        revived, failed = revive(store.manifest(store.ids()[0]), store)
        assert revived["t"].equal(torch.ones(99_999)) and revived["t"].is_cuda == torch.cuda.is_available()
    """
    in_new_process(check, tmp_path)
    in_new_process(check, tmp_path, CUDA_VISIBLE_DEVICES="")
