"""Real training, with its box taken away. On a machine with a GPU it runs there."""

import os
import random
import shutil

import nbformat
import pytest
import torch

from tests.agent.checkpoints.test_setup_cells import chunk_bytes
from tests.hub.session.test_preemption import A100, Stock, shut_down
from tests.support.kernel import ROOT
from tests.support.stops import Stops
from tests.support.waiting import until

from .conftest import QUIET

PRELUDE = f"""
import os
os.environ.update({QUIET}, OMP_NUM_THREADS="1", CUBLAS_WORKSPACE_CONFIG=":4096:8")
import hashlib, torch
from stops import step
device = "cuda" if torch.cuda.is_available() else "cpu"
def digest(model):
    return hashlib.sha256(b"".join(p.detach().cpu().numpy().tobytes() for p in model.parameters())).hexdigest()
"""
BY_HAND = """
from jupyter_gpuext import resumable
torch.manual_seed(0)
data = torch.utils.data.TensorDataset(torch.randn(160, 8), torch.randn(160, 1))
loader = torch.utils.data.DataLoader(data, batch_size=8, shuffle=True)
from torch import nn
model = nn.Sequential(nn.Linear(8, 64), nn.BatchNorm1d(64), nn.ReLU(), nn.Dropout(0.3), nn.Linear(64, 1)).to(device)
optimizer = torch.optim.Adam(model.parameters(), 0.01)
scheduler = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, 4)
for epoch in resumable(range(4)):
    for x, y in resumable(loader, every=4):
        step()
        optimizer.zero_grad()
        torch.nn.functional.mse_loss(model(x.to(device)), y.to(device)).backward()
        optimizer.step()
    scheduler.step()
print(digest(model))
"""
AS_PEOPLE_WRITE_IT = """%%time
from accelerate import Accelerator
from accelerate.utils import DataLoaderConfiguration
from tqdm import tqdm
from jupyter_gpuext import resumable
class Noisy(torch.utils.data.Dataset):
    def __len__(self): return 24
    def __getitem__(self, index): return torch.full((4,), index / 24) + torch.rand(4)
torch.manual_seed(0)
shuffling = DataLoaderConfiguration(use_seedable_sampler=True)
accelerator = Accelerator(mixed_precision="bf16", gradient_accumulation_steps=4, dataloader_config=shuffling)
model = torch.nn.Sequential(torch.nn.Linear(4, 8), torch.nn.Dropout(0.3), torch.nn.Linear(8, 1))
loader = torch.utils.data.DataLoader(Noisy(), 4, shuffle=True, num_workers=1)
model, optimizer, loader = accelerator.prepare(model, torch.optim.Adam(model.parameters(), 0.01), loader)
other = torch.nn.Linear(4, 1).to(device)
plain, scaler, losses = torch.optim.SGD(other.parameters(), 0.1), torch.amp.GradScaler(device, growth_interval=3), []
for epoch in resumable(range(100)):
    bar = tqdm(loader)
    for x in resumable(bar, every=1):
        step()
        with accelerator.accumulate(model):
            accelerator.backward(loss := model(x).pow(2).mean())
            optimizer.step(); optimizer.zero_grad()
        plain.zero_grad(); scaler.scale(other(x).pow(2).mean()).backward(); scaler.step(plain); scaler.update()
        losses.append(loss.item()); bar.set_postfix(loss=losses[-1])
    if len(losses) > 20:
        break
result = digest(model), digest(other), scaler.get_scale(), losses
"""
LOAD = """%%gpu setup
from transformers import AutoModelForCausalLM
base = AutoModelForCausalLM.from_pretrained({path!r}).to(device)
"""
ADAPT = """
from peft import LoraConfig, get_peft_model
torch.manual_seed(0)
model = get_peft_model(base, LoraConfig(r=2, lora_dropout=0.1, target_modules=["q_proj", "v_proj"]))
rows = [{"input_ids": row, "labels": row} for row in torch.randint(200, (32, 8))]
def predict():
    with torch.no_grad():
        return model.eval()(rows[0]["input_ids"][None].to(device)).logits[0, -1, :20].tolist()
"""
WITH_TRAINER = """
from transformers import Trainer, TrainerCallback, TrainingArguments
from jupyter_gpuext import TrainerCheckpoints
class Counting(TrainerCallback):
    def on_step_begin(self, *_, **__): step()
saver = TrainerCheckpoints(every=3)
arguments = TrainingArguments(
    "out", max_steps=12, per_device_train_batch_size=4, learning_rate=0.01, bf16=True, use_cpu=device == "cpu",
    save_strategy="no", report_to=[], disable_tqdm=True,
)
trainer = Trainer(model, arguments, train_dataset=rows, callbacks=[saver, Counting()])
trainer.train(resume_from_checkpoint=saver.checkpoint);
"""
WITH_LIGHTNING = """
import lightning
from jupyter_gpuext import LightningCheckpoints
class Net(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.layer = torch.nn.Linear(4, 1)
    def training_step(self, batch):
        step()
        return (self.layer(batch) - 1).pow(2).mean()
    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters(), 0.01)
torch.manual_seed(0)
net, loader, saver = Net(), torch.utils.data.DataLoader(torch.randn(16, 4), 4), LightningCheckpoints(every=4)
quiet = dict(logger=False, enable_checkpointing=False, enable_progress_bar=False, enable_model_summary=False)
fitter = lightning.Trainer(max_epochs=3, callbacks=[saver], devices=1, **quiet)
fitter.fit(net, loader, ckpt_path=saver.checkpoint)
print(digest(net), fitter.global_step)
"""


@pytest.fixture(autouse=True)
def gpu_reaches_the_kernels(laptop):
    """Its driver may be found through a variable, without which they would pass on the CPU."""
    laptop.env |= {name: os.environ[name] for name in ("LD_LIBRARY_PATH", "CUDA_VISIBLE_DEVICES") if name in os.environ}


def assert_it_has_the_gpu(kernel):
    assert kernel.value("torch.cuda.is_available()") == torch.cuda.is_available()


def in_plain_kernel(laptop, *codes):
    kernel = laptop.kernel("plain.ipynb")
    printed = [kernel.run(code).stdout for code in codes][-1]
    kernel.close()
    return printed


@pytest.mark.slow
@pytest.mark.timeout(600)
def test_five_preemptions_on_two_clouds_change_no_bit(clouds, renter):
    for cloud, price in [("shadeform", "0.25"), ("vast", "0.30"), ("vast", "0.36"), ("shadeform", "0.42")]:
        clouds[cloud].stock(Stock(A100, price, spot=True))
    for environ in (renter.env, clouds["vast"].box_environ, clouds["shadeform"].box_environ):
        environ["CUDA_VISIBLE_DEVICES"] = ""  # a simulated box has no real GPU
    stops, chance = Stops(renter), random.Random(6)
    expected = in_plain_kernel(renter, PRELUDE, BY_HAND)
    moments, has_notice = sorted(chance.sample(range(2, 80), 5)), chance.sample([True] * 2 + [False] * 3, 5)
    stops.reset(wait=moments)

    kernel = renter.attached("A100 --spot --max-price 1 --yes")
    kernel.run(PRELUDE)
    cell, providers = kernel.start(BY_HAND), set()
    for moment, is_warned in zip(moments, has_notice, strict=True):
        stops.reach(moment, kernel)
        providers.add((cloud := clouds[renter.session().provider]).name)
        (instance,) = (one for one in cloud.live() if one.state == "running")
        if is_warned:
            shut_down(instance)
            until(instance.box.path(renter.box_folder().parents[1] / "state" / "loop-order").is_symlink)
        else:
            cloud.preempt(instance)
        stops.go_on(moment)
    assert kernel.finish(cell).stdout == expected and cell.status == "ok"
    assert providers == {"vast", "shadeform"} and sum(len(cloud.instances) for cloud in clouds) == 6
    assert cell.stderr.count("The box is gone") == 5 and stops.count < 160
    until(lambda: sum(len(cloud.live()) for cloud in clouds) == 1)
    renter.cli("down")


@pytest.mark.slow
@pytest.mark.timeout(600)
def test_lora_survives_a_drill_and_a_sleep_and_moves_little(laptop, tmp_path):
    from transformers import LlamaConfig, LlamaForCausalLM

    sizes = {"hidden_size": 256, "intermediate_size": 1024, "num_hidden_layers": 2, "num_attention_heads": 4}
    LlamaForCausalLM(LlamaConfig(vocab_size=8000, **sizes)).save_pretrained(path := tmp_path / "pretrained")
    model_bytes, load = (path / "model.safetensors").stat().st_size, LOAD.format(path=str(path))
    stops = Stops(laptop)
    expected = in_plain_kernel(laptop, PRELUDE, load, ADAPT, WITH_TRAINER, "print(predict())")
    stops.reset(wait=[8])

    kernel = laptop.attached()
    for code in (PRELUDE, load, ADAPT):
        kernel.run(code)
    assert_it_has_the_gpu(kernel)
    untrained, cell = kernel.value("predict()"), kernel.start(WITH_TRAINER)
    stops.reach(8, kernel)
    laptop.cli("drill")
    assert kernel.finish(cell).status == "ok" and "Going on from step 6 of 12" in cell.stderr and stops.count == 14
    assert kernel.value("predict()") == eval(expected) != untrained

    assert "Not saved" not in kernel.run("%gpu sleep").stderr
    assert kernel.value("predict()") == eval(expected)
    assert kernel.value("trainer.state.global_step, trainer.model is model") == (12, True)
    moved = [info["bytes"] - info["remade_bytes"] for info in laptop.json("checkpoints")]
    print(f"model: {model_bytes}, largest checkpoint: {max(moved)}, all on the laptop: {chunk_bytes(laptop)}")
    assert max(moved) < 0.05 * model_bytes and chunk_bytes(laptop) < 0.1 * model_bytes


@pytest.mark.slow
def test_a_loop_with_workers_accelerate_a_scaler_and_a_bar_goes_on_exactly(laptop):
    stops, kernel = Stops(laptop), laptop.attached()
    kernel.run(PRELUDE)
    assert_it_has_the_gpu(kernel)
    kernel.run(AS_PEOPLE_WRITE_IT)
    expected = kernel.value("result")
    stops.reset(die=[9])
    kernel.fail(AS_PEOPLE_WRITE_IT)
    assert "Going on from item 1 of 100, item 2 of 6" in kernel.run(AS_PEOPLE_WRITE_IT).stderr
    assert kernel.value("result") == expected and stops.count == 25


@pytest.mark.slow
def test_lightning_goes_on_through_its_own_checkpoint(laptop):
    stops, kernel = Stops(laptop), laptop.attached()
    kernel.run(PRELUDE)
    assert_it_has_the_gpu(kernel)
    expected = kernel.run(WITH_LIGHTNING).stdout
    stops.reset(wait=[10])
    cell = kernel.start(WITH_LIGHTNING)
    stops.reach(10, kernel)
    laptop.cli("drill")
    assert kernel.finish(cell).stdout == expected and "Going on from step 8" in cell.stderr and stops.count == 14


@pytest.mark.slow
def test_the_example_trains_through_a_drill(laptop):
    shutil.copy(ROOT / "examples" / "spot-training.ipynb", laptop.folder)
    laptop.cli("run", "spot-training.ipynb", "--gpu", "local")
    executed = nbformat.read(laptop.folder / "spot-training.out.ipynb", 4)
    text = "".join(output.get("text", "") for cell in executed.cells for output in cell.get("outputs", []))
    assert "was taken away" in text and int(text.partition("held-out points: ")[2].partition("%")[0]) >= 90
    assert (laptop.folder / "spirals.pt").exists() and not laptop.boxes()
