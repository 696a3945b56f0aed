"""Models and datasets that the real libraries download, from a stand-in for the Hub."""

import contextlib
import io
import os
import shutil

import pytest
import safetensors.torch
import torch

from jupyter_gpuext.checkpoint.sources import download_notes
from jupyter_gpuext.checkpoint.sources.conversions import FLOATS, conversions_of, convert
from jupyter_gpuext.checkpoint.storage.manifest import CHUNK_BYTES
from tests.checkpoint.round_trip import cell
from tests.checkpoint.test_sources import hub, machine, travels  # noqa: F401
from tests.support.host import Host
from tests.support.model_hub import ModelHub

from .conftest import QUIET

DTYPES = {"F32": torch.float32, "F16": torch.float16, "BF16": torch.bfloat16, "F64": torch.float64}
ONLINE = {name: value for name, value in QUIET.items() if name != "HF_HUB_OFFLINE"}
LORA = """
import hashlib, torch
from peft import LoraConfig, get_peft_model
from transformers import AutoModelForCausalLM
base = AutoModelForCausalLM.from_pretrained({name!r}, cache_dir={cache!r}).to(torch.bfloat16)
model = get_peft_model(base, LoraConfig(r=2))
optimizer = torch.optim.AdamW([one for one in model.parameters() if one.requires_grad])
rows = torch.randint(200, (2, 8))
model(rows, labels=rows).loss.backward(); optimizer.step()
def digest(module):
    tensors = module.state_dict().values()
    return hashlib.sha256(b"".join(one.reshape(-1).view(torch.uint8).numpy().tobytes() for one in tensors)).hexdigest()
"""


def bytes_of(tensor):
    return tensor.contiguous().view(torch.uint8).numpy().tobytes()


def network(seed=0):
    torch.manual_seed(seed)
    return torch.nn.Sequential(torch.nn.Linear(1500, 1500), torch.nn.BatchNorm1d(1500), torch.nn.Linear(1500, 1500))


def same(one, other):
    return all(map(torch.equal, one.state_dict().values(), other.state_dict().values()))


@pytest.mark.parametrize("stored", FLOATS)
def test_each_cast_gives_pytorchs_bytes(stored):
    halves = torch.arange(-(2**15), 2**15).to(torch.int16)
    exact = torch.cat([halves.view(torch.float16).float(), halves.view(torch.bfloat16).float()])
    ties = torch.cat([(exact.view(torch.int32) + more).view(torch.float32) for more in (0, 0x1000, 0x8000, 0x8001)])
    values = ties[~ties.isnan()].to(DTYPES[stored])
    for formats in conversions_of(stored, quantized=False):
        expected = values
        for name in formats:
            expected = expected.to(DTYPES[name])
        assert convert(bytes_of(values), formats) == bytes_of(expected), formats


@pytest.mark.parametrize("kind", ["safetensors", "zip", "pickles"])
def test_each_format_of_weights_is_a_source(hub, machine, kind):  # noqa: F811
    state, file = network().state_dict(), io.BytesIO()
    torch.save({"model": state, "epoch": 3}, file, _use_new_zipfile_serialization=kind == "zip")
    data = safetensors.torch.save(state) if kind == "safetensors" else file.getvalue()
    first = machine()
    first.cache(hub.publish("lab/net", {"model.safetensors": data}), data)
    model = network().half()
    manifest = first.save(model=model)
    assert travels(manifest) < 50_000 and same(machine().wake(manifest, first)[0]["model"], model)


def test_without_its_source_a_model_keeps_what_was_trained(hub, machine):  # noqa: F811
    model = network()
    first = machine()
    data = safetensors.torch.save(model.state_dict())
    first.cache(hub.publish("lab/net", {"model.safetensors": data}), data)
    model.append(head := torch.nn.Linear(1500, 10))
    model[0].weight.data[0] = 1
    manifest = first.save(model=model, optimizer=torch.optim.SGD(head.parameters()))
    hub.commits.clear()
    got, failed, _ = machine().wake(manifest, first)
    kept = got["model_incomplete"]
    assert failed == ["model"] and same(kept[3], head) and kept[2].weight.is_meta
    assert (kept[0].weight[0] == 1).all() and kept[0].weight.reshape(-1)[CHUNK_BYTES // 4 :].isnan().all()
    assert torch.equal(got["optimizer"].param_groups[0]["params"][0], head.weight)


def small_llama(folder):
    from transformers import LlamaConfig, LlamaForCausalLM

    config = LlamaConfig(vocab_size=8000, hidden_size=512, intermediate_size=1024, num_hidden_layers=2)
    LlamaForCausalLM(config).save_pretrained(folder, max_shard_size="20MB")
    return {path.name: path.read_bytes() for path in folder.iterdir()}


def test_of_a_lora_on_a_model_in_several_files_only_the_adapter_travels(hub, machine, tmp_path):  # noqa: F811
    first = machine()
    commit = hub.publish("lab/llama", files := small_llama(tmp_path / "llama"))
    folder = first.cache(commit, repository="lab/llama").parent
    shutil.rmtree(folder)
    shutil.copytree(tmp_path / "llama", folder)
    made = cell(LORA.format(name=str(folder), cache=None))
    manifest = first.save(**{name: made[name] for name in ("base", "model", "optimizer")})
    assert len(manifest.sources) == sum(name.endswith(".safetensors") for name in files) > 1
    assert travels(manifest) < 0.02 * sum(manifest.chunks.values())
    got = machine().wake(manifest, first)[0]
    assert (
        made["digest"](got["model"]) == made["digest"](made["model"]) and got["base"] is got["model"].base_model.model
    )


@pytest.fixture
def served(namespaces, laptop, tmp_path):
    """A stand-in for the Hub, and a box whose own environment names it."""
    with contextlib.closing(ModelHub()) as server:
        laptop.env |= (environ := ONLINE | server.env | {"HF_UPDATE_DOWNLOAD_COUNTS": "0"})
        with contextlib.closing(Host(tmp_path / "host", **environ)) as host:
            yield server, host


@pytest.mark.slow
def test_a_lora_in_ordinary_cells_stays_off_the_link(laptop, served, tmp_path):
    server, host = served
    server.publish("lab/llama", small_llama(tmp_path / "llama"))
    kernel = laptop.attached(host.target)
    before = host.link.bytes_passed
    kernel.run(LORA.format(name="lab/llama", cache="/srv/models"))
    expected = kernel.value("digest(model)")
    kernel.run("%gpu sleep")
    host.wipe()
    server.publish("lab/llama", {"README.md": b"Moved."})
    assert kernel.value("digest(model), base is model.base_model.model") == (expected, True)
    assert host.link.bytes_passed - before < 2_000_000 and laptop.json("checkpoints")[0]["bytes"] > 25_000_000


def test_a_download_of_torch_hub_is_a_source_until_its_address_gives_another_file(hub, machine, monkeypatch):  # noqa: F811
    monkeypatch.setattr(download_notes, "is_lasting", bool)  # the stand-in is on loopback
    download = download_notes._noting_address(torch.hub.download_url_to_file)
    monkeypatch.setattr(torch.hub, "download_url_to_file", download)
    torch.save(network().state_dict(), file := io.BytesIO())
    hub.publish("lab/net", {"net.pth": file.getvalue()})
    first, model = machine(), network(1)
    model.load_state_dict(torch.hub.load_state_dict_from_url(f"{hub.url}/lab/net/resolve/main/net.pth", progress=False))
    manifest = first.save(model=model)
    assert travels(manifest) < 100_000 and same(machine().wake(manifest, first)[0]["model"], model)

    torch.save(network(1).state_dict(), file := io.BytesIO())
    hub.publish("lab/net", {"net.pth": file.getvalue()})
    _, failed, said = machine().wake(manifest, first)
    assert failed == ["model"] and "net.pth again: its server has another file" in said
    first.finder.doubt()
    assert travels(first.save(model=model)) > 18_000_000


@pytest.mark.slow
def test_a_dataset_is_built_again_and_torch_hub_is_heard_on_a_box(laptop, served):
    server, host = served
    rows = "text\n" + "".join(f"x{os.urandom(500).hex()}\n" for _ in range(10_000))
    server.publish("datasets/lab/rows", {"README.md": b"Rows.", "train.csv": rows.encode()})
    torch.save(network().state_dict(), file := io.BytesIO())
    server.publish("lab/net", {"net.pth": file.getvalue()})
    kernel = laptop.attached(host.target)
    before = host.link.bytes_passed
    kernel.run("import datasets, torch; texts = datasets.load_dataset('lab/rows')")
    kernel.run("import jupyter_gpuext.checkpoint.sources.download_notes as notes; notes.is_lasting = bool")
    kernel.run(no_room := "import jupyter_gpuext.checkpoint.mapped_files as mapped; mapped.CARRIED_BYTES = 0")
    kernel.run(f"state = torch.hub.load_state_dict_from_url('{server.url}/lab/net/resolve/main/net.pth')")
    check = "texts['train'][-1], state['2.weight'].double().sum().item()"
    expected = kernel.value(check)
    said = kernel.run("%gpu sleep").stderr
    host.wipe()
    server.publish("datasets/lab/rows", {"README.md": b"Rows.", "train.csv": b"text\nnewer\n"})
    assert kernel.value(check) == expected
    kernel.run(f"{no_room}\n%gpu sleep")
    host.wipe()
    assert kernel.value(check) == expected
    assert host.link.bytes_passed - before < 4_000_000, said


@pytest.mark.slow
@pytest.mark.index
def test_a_lora_on_a_real_model_of_the_real_hub(laptop, host):
    laptop.env |= ONLINE | {name: value for name, value in os.environ.items() if name.startswith("HF_HUB_")}
    del laptop.env["HF_HUB_OFFLINE"]
    kernel = laptop.attached(host.target)
    before = host.link.bytes_passed
    kernel.run(LORA.format(name="distilbert/distilgpt2", cache=None))
    expected = kernel.value("digest(model)")
    kernel.run("%gpu sleep")
    host.wipe()
    assert kernel.value("digest(model)") == expected
    assert host.link.bytes_passed - before < 0.02 * kernel.value("base.get_memory_footprint()")
