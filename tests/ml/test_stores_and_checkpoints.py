"""Optuna, MLflow and Trainer as they are, on a box that shares nothing with the laptop and keeps vanishing."""

import json
import random
import subprocess
import sys
import time

import pytest

from tests.support.databases import query
from tests.support.waiting import until

from .conftest import QUIET

SILENCE = f"import os; os.environ.update({QUIET!r})\n"
OPEN_STORES = """
import logging, mlflow, optuna
optuna.logging.set_verbosity(logging.ERROR)
study = optuna.create_study(storage="sqlite:///study.db", study_name="s", load_if_exists=True)
client = mlflow.MlflowClient("sqlite:///mlflow.db")
"""
SEARCH = """
run = client.create_run("0").info.run_id
def log(study, trial):
    client.log_metric(run, "loss", trial.value, step=trial.number)
    print(trial.number, flush=True)
study.optimize(lambda trial: trial.suggest_float("x", -9, 9) ** 2, n_trials=TRIALS, callbacks=[log])
"""
#: As a dashboard on the laptop does: it keeps its connections, and reads again and again.
READ_STORES = """
import sys, mlflow, optuna
study = optuna.load_study(storage="sqlite:///study.db", study_name="s")
client = mlflow.MlflowClient("sqlite:///mlflow.db")
for _ in sys.stdin:
    losses = sum(len(client.get_metric_history(run.info.run_id, "loss")) for run in client.search_runs(["0"]))
    print([len(study.get_trials(states=[optuna.trial.TrialState.COMPLETE])), losses], flush=True)
"""
TRAIN = """
import glob, time, torch
from transformers import GPT2Config, GPT2LMHeadModel, Trainer, TrainerCallback, TrainingArguments
torch.set_num_threads(1)
class Telling(TrainerCallback):
    def on_train_begin(self, args, state, control, **_): print("from", state.global_step, flush=True)
    def on_step_end(self, *_, **__): time.sleep(0.1)
torch.manual_seed(0)
model = GPT2LMHeadModel(GPT2Config(vocab_size=500, n_positions=8, n_embd=64, n_layer=2, n_head=2))
rows = [{"input_ids": row, "labels": row} for row in torch.randint(500, (64, 8))]
arguments = TrainingArguments(
    "out", max_steps=10**5, save_steps=STEPS, save_total_limit=2, report_to=[], disable_tqdm=True, use_cpu=True
)
Trainer(model, arguments, train_dataset=rows, callbacks=[Telling()]).train(resume_from_checkpoint=RESUME)
"""


class Dashboard(subprocess.Popen):
    def __init__(self, laptop):
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
        super().__init__([sys.executable, "-c", READ_STORES], cwd=laptop.folder, env=laptop.env | QUIET, **pipes)

    def counts(self):
        print(file=self.stdin, flush=True)
        return json.loads(self.stdout.readline())


def stored(laptop):
    """The finished trials, and the logged losses."""
    trials = query(laptop.folder / "study.db", "SELECT number FROM trials WHERE state = 'COMPLETE' ORDER BY number")
    return trials, query(laptop.folder / "mlflow.db", "SELECT step FROM metrics ORDER BY step")


def wait_a_while(chance, most_s):
    """So that the wipe falls at any point of a copy."""
    time.sleep(chance.uniform(0, most_s))


@pytest.mark.timeout(2400)
@pytest.mark.parametrize("wipes", [1, pytest.param(20, marks=pytest.mark.slow)])
def test_optuna_and_mlflow_lose_no_row_at_a_sleep_and_are_valid_after_each_wipe(laptop, host, wipes):
    chance, kernel = random.Random(wipes), laptop.attached(host.target)
    kernel.run(SILENCE + OPEN_STORES)
    with Dashboard(laptop) as dashboard:
        assert dashboard.counts() == [0, 0]
        cell = kernel.start("TRIALS = 150" + SEARCH)
        kernel.wait(lambda: dashboard.counts() and cell.reply)
        kernel.run("%gpu sleep")
        assert cell.status == "ok" and dashboard.counts() == [150, 150]
        assert stored(laptop) == (list(range(150)), list(range(150)))

        for _ in range(wipes):
            host.wipe()
            laptop.reaches("asleep")
            before = dashboard.counts()
            assert list(map(len, stored(laptop))) == before
            cell = kernel.start(SILENCE + OPEN_STORES + "TRIALS = None" + SEARCH)
            kernel.wait(lambda: cell.reply or all(now > then for now, then in zip(dashboard.counts(), before)))  # noqa: B023, B905
            assert not cell.reply, cell.error
            wait_a_while(chance, 3)
            host.wipe()
            assert "The box is gone" in kernel.finish(cell).error
            laptop.reaches("asleep")
            assert list(map(len, stored(laptop))) == dashboard.counts() > before
    assert not list(laptop.folder.glob("*conflict*"))


@pytest.mark.timeout(2400)
@pytest.mark.parametrize("wipes", [1, pytest.param(10, marks=pytest.mark.slow)])
def test_trainer_resumes_from_the_laptops_files_after_each_wipe(laptop, host, wipes):
    """A checkpoint has 1.6 MB, and takes 4 s on the link. Another is written every 0.5 to 3 s."""

    def steps_at_home():
        return sorted(int(folder.name.partition("-")[2]) for folder in laptop.folder.glob("out/checkpoint-*"))

    kernel = laptop.attached(f"{host.target} --save-loops off")  # or the cell would go on without those files
    chance, newest = random.Random(wipes), 0
    for attempt in range(wipes + 1):
        host.link.bytes_per_s = None
        cell = kernel.start(f"{SILENCE}STEPS, RESUME = {chance.choice([4, 10, 25])}, {bool(attempt)}{TRAIN}")
        kernel.wait(lambda: "from" in cell.stdout or cell.reply)  # noqa: B023
        assert cell.stdout.startswith(f"from {newest}"), cell.error
        if attempt == wipes:
            break
        host.link.bytes_per_s = 400_000
        until(lambda: max(steps_at_home(), default=0) > newest)  # noqa: B023
        wait_a_while(chance, 6)
        host.wipe()
        assert "The box is gone" in kernel.finish(cell).error
        laptop.reaches("asleep")
        newest = steps_at_home()[-1]
        for folder in laptop.folder.glob("out/checkpoint-*"):
            assert {"model.safetensors", "optimizer.pt", "scheduler.pt", "rng_state.pth"} < {
                p.name for p in folder.iterdir()
            }
            assert folder.name == f"checkpoint-{json.loads((folder / 'trainer_state.json').read_text())['global_step']}"
        assert len(steps_at_home()) <= 3
