"""Checkpoints, beside `dill.dump_module`, `torch.save` and Kishu. It needs `scripts/setup bench`, and `.venv-ml`."""

import json
import os
import statistics
import subprocess
import sys
import tempfile
from typing import NamedTuple

from jupyter_gpuext.model.units import format_bytes
from tests.support.kernel import ROOT

from .measure import Result, duration, medians, new_laptop, ratio, timed

PEERS = ("dill", "torch.save", "Kishu")
PIECE_BYTES = 62_500_000
QUIET = {"HF_HUB_DISABLE_TELEMETRY": "1", "HF_HUB_OFFLINE": "1", "DO_NOT_TRACK": "1"}


class State(NamedTuple):
    """Cells that make it and change it, and an expression that must be the same after a restore."""

    imports: str
    make: str
    change: str
    sum: str


def noise(size):
    """Half in arrays and half in tensors, each a variable of its own. The change is 1 MB."""
    count = PIECE_BYTES // 4
    pairs = range(size // PIECE_BYTES // 2)
    make = [f"a{n} = np.random.default_rng({n}).random({count}, 'f4'); t{n} = torch.rand({count})" for n in pairs]
    total = " + ".join(f"float(a{n}[::999].sum()) + float(t{n}[::999].sum())" for n in pairs)
    return State("import numpy as np, torch", "\n".join(make), "a0[1_000_000:1_250_000] += 1", total)


def small_variables(count):
    make = f"globals().update({{f'v{{n}}': [n, str(n), np.full(9, n)] for n in range({count})}})"
    return State("import numpy as np", make, "v0[0] = -1", f"sum(globals()[f'v{{n}}'][0] for n in range({count}))")


def small_objects(count):
    make = f"rows = [{{'id': n, 'name': str(n)}} for n in range({count})]"
    return State("import torch", make, "rows[-1]['id'] = 0", "sum(row['id'] for row in rows)")


#: The shape of Llama 2 7B, with random weights. The change is to every adapter, as by a step of training.
LORA = State(
    "import peft, torch, transformers\ntransformers.LlamaForCausalLM; torch.zeros(1, device='cuda');",
    "with torch.device('cuda'):\n"
    "    model = transformers.AutoModelForCausalLM.from_config(transformers.LlamaConfig(), dtype=torch.bfloat16)\n"
    "model = peft.get_peft_model(model, peft.LoraConfig(r=24, target_modules=['q_proj', 'v_proj']))",
    "for one in model.parameters():\n    if one.requires_grad: one.data += 0.01\ndel one",
    "sum(float(one.data.sum(dtype=torch.float64)) * one.is_cuda for one in model.parameters())",
)


def trial(tool, state):
    found = {}
    with tempfile.TemporaryDirectory(prefix="bench") as folder:
        for step in ("save", "restore"):
            command = [sys.executable, "-m", "benchmarks.checkpoint_trials", tool, step, folder]
            environ = {**os.environ, **QUIET, "IPYTHONDIR": f"{folder}/ipython"}
            done = subprocess.run(
                [*command, json.dumps(state._asdict())], cwd=ROOT, env=environ, capture_output=True, text=True
            )
            assert done.returncode == 0, f"{tool}: {done.stderr[-3000:]}"
            found |= json.loads(done.stdout)
    assert found["sum after save"] == found["sum after restore"], f"{tool} restored something else"
    return found


class Trials:
    """Medians. The cases, each a tool and a state by name, take turns."""

    def __init__(self, rounds, cases):
        self._samples = {name: [] for name in cases}
        for _ in range(rounds):
            for name, case in cases.items():
                if name != "Kishu" or not self._samples[name]:  # once, since it takes minutes
                    self._samples[name].append(trial(*case))

    def of(self, case, step, figure="seconds"):
        return statistics.median(sample[step][figure] for sample in self._samples[case])

    def beside(self, step, figure, show):
        """Ours, and the others, as text."""
        others = (f"{case} {show(self.of(case, step, figure))}" for case in self._samples if case in PEERS)
        return show(self.of("ours", step, figure)), ", ".join(others)

    def faster(self, what, step, peer, times=None, figure="seconds"):
        gain = self.of(peer, step, figure) / self.of("ours", step, figure)
        target = f"at least {times}x" if times else "none"
        columns = self.beside(step, figure, duration)
        return Result(what, *columns, f"{gain:.1f}x as fast as {peer}", target, times and times / gain)

    def over_floor(self, step, floor):
        ours, least = self.of("ours", step), self.of("floor", step)
        return Result(
            f"The same (peer: only {floor})", *map(duration, (ours, least)), f"{ours / least:.2f}x", "none", None
        )

    def under(self, what, step, figure, limit, less=0):
        ours, peers = self.beside(step, figure, lambda size: format_bytes(max(0, int(size - less))))
        return Result(
            what,
            ours,
            peers,
            ours,
            f"under {format_bytes(limit)}",
            max(self.of("ours", step, figure) - less, 0) / limit,
        )


def arrays():
    size = 2_000_000_000
    trials = Trials(3, {tool: (tool, noise(size)) for tool in ("ours", "floor", *PEERS)})
    yield trials.faster("First checkpoint of 2 GB", "first", "dill", 3)
    yield trials.over_floor("first", "hashing and writing the bytes")
    yield trials.faster("The same: CPU time of all threads", "first", "dill", figure="cpu")
    yield trials.faster("The next, after a 1 MB change", "second", "dill", 10)
    yield trials.under("The same: stored", "second", "stored", 10_000_000)
    yield trials.faster("Restore in a new process", "restore", "dill", 1)
    yield trials.over_floor("restore", "reading and hashing the bytes")
    yield trials.faster("The same: CPU time of all threads", "restore", "dill", figure="cpu")
    yield trials.under("Extra memory, first checkpoint", "first", "memory", size // 10)
    yield trials.under("Extra memory, the next", "second", "memory", size // 10)
    yield trials.under("Extra memory, restore", "restore", "memory", size // 10, less=size)


def growth():
    for what, small, large in (
        ("5 GB (peer: 0.5 GB)", noise(500_000_000), noise(5_000_000_000)),
        ("10,000 variables (peer: 1,000)", small_variables(1_000), small_variables(10_000)),
    ):
        trials = Trials(3, {"small": ("ours", small), "large": ("ours", large)})
        for step, name in (("first", "First checkpoint"), ("second", "Next checkpoint"), ("restore", "Restore")):
            yield ratio(f"{name} of {what}, CPU time", *(trials.of(one, step, "cpu") for one in ("large", "small")), 13)


def growth_floor():
    trials = Trials(3, {"small": ("floor", noise(500_000_000)), "large": ("floor", noise(5_000_000_000))})
    times = (trials.of(one, "first", "cpu") for one in ("large", "small"))
    what = "Only hashing and writing 5 GB (peer: 0.5 GB), CPU time"
    yield ratio(what, *times, 13)._replace(target="none", share=None)


def objects():
    trials = Trials(1, {tool: (tool, small_objects(1_000_000)) for tool in ("ours", "dill", "torch.save")})
    yield trials.faster("First checkpoint of 1,000,000 small dicts", "first", "dill")
    yield trials.faster("The same: restore", "restore", "dill")
    shown = trials.beside("first", "memory", format_bytes)
    yield Result("The same: extra memory of the checkpoint", *shown, shown[0], "none", None)


def cells():
    state = noise(2_000_000_000)
    with new_laptop() as one, new_laptop() as other:
        full, empty = one.attached(), other.attached()
        full.run(f"{state.imports}\n{state.make}")

        def hundred(kernel, send):
            seconds = timed(lambda: send(kernel, [f"x = {n}" for n in range(100)]))
            kernel.run("%gpu checkpoint")  # now, or it would fall into the other's turn
            return seconds

        def in_turn(kernel, codes):
            for code in codes:
                kernel.run(code)

        def at_once(kernel, codes):
            assert all(kernel.finish(cell).status == "ok" for cell in [kernel.start(code) for code in codes])

        full.finish(full.start("%gpu checkpoint"), timeout=600)
        assert one.json("checkpoints")[0]["bytes"] > 2e9
        for how, send in (("each after the last one's reply", in_turn), ("queued at once", at_once)):
            times = medians(7, *(lambda kernel=kernel, send=send: hundred(kernel, send) for kernel in (full, empty)))
            yield ratio(f"100 trivial cells with 2 GB, {how} (peer: no variables)", *times, 1.2)


def gpu():
    trials = Trials(1, {tool: (tool, LORA) for tool in ("ours", "torch.save")})
    yield trials.faster("First checkpoint of a 13.5 GB model on the GPU", "first", "torch.save")
    yield trials.faster("The next, after its 50 MB of adapters changed", "second", "torch.save")
    yield trials.under("The same: stored", "second", "stored", 675_000_000)
    yield trials.faster("Restore to the GPU in a new process", "restore", "torch.save")
    yield trials.under("Extra main memory, first checkpoint", "first", "memory", 1_350_000_000)
    yield trials.under("Extra GPU memory, first checkpoint", "first", "gpu_memory", 1_350_000_000)
