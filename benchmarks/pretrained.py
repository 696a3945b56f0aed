"""A sleep and a wake with a LoRA on a real model, over 50 Mbit/s. It needs `.venv-ml`, and downloads `PRETRAINED`."""

import contextlib
import os

from tests.support.host import Host

from .measure import Result, duration, new_laptop, timed

MODEL = os.environ.get("PRETRAINED", "facebook/bart-large-cnn")
BYTES_PER_S, PATIENCE_S = 50e6 / 8, 3600
SHARE, SOONER = 0.02, 20
LOAD = f"""
import torch
from peft import LoraConfig, get_peft_model
from transformers import AutoModelForSeq2SeqLM, AutoTokenizer
tokenizer = AutoTokenizer.from_pretrained({MODEL!r})
base = AutoModelForSeq2SeqLM.from_pretrained({MODEL!r})
size = base.get_memory_footprint()
"""
TRAIN = """
model = get_peft_model(base, LoraConfig(r=4))
optimizer = torch.optim.AdamW([one for one in model.parameters() if one.requires_grad])
batch = tokenizer(["The box sleeps, and wakes with everything in place."], return_tensors="pt")
for step in range(2):
    model(**batch, labels=batch["input_ids"]).loss.backward(); optimizer.step(); optimizer.zero_grad()
def digest():
    import xxhash
    return [xxhash.xxh3_64_hexdigest(one.detach().numpy()) for one in model.parameters()]
"""
#: With no way to ask the Hub about the model, all of it travels, as it did in 0.1.0.
OFFLINE = "import os; os.environ['HF_HUB_OFFLINE'] = '1'"


def sleep_and_wake(*, is_fetched_again):
    """Returns the model's size, the bytes on the link from its loading on, and the times of the sleep and the wake."""
    with new_laptop() as laptop, contextlib.closing(Host(laptop.root / "host")) as host:
        laptop.env |= {name: value for name, value in os.environ.items() if name.startswith("HF_HUB_")}
        laptop.env["HF_HUB_DISABLE_TELEMETRY"] = "1"
        kernel = laptop.attached(host.target)

        def run(code):
            cell = kernel.finish(kernel.start(code), PATIENCE_S)
            assert cell.status == "ok", cell.error
            return cell.result

        host.link.bytes_per_s = BYTES_PER_S
        before = host.link.bytes_passed
        run(LOAD + ("" if is_fetched_again else OFFLINE))
        expected = run(TRAIN + "digest()")
        sleep_s = timed(lambda: run("%gpu sleep"))
        host.wipe()
        wake_s = timed(lambda: run("model;"))
        passed = host.link.bytes_passed - before
        assert run("digest()") == expected
        return int(run("size")), passed, sleep_s, wake_s


def lora():
    size, passed, *ours = sleep_and_wake(is_fetched_again=True)
    _, peer_passed, *peer = sleep_and_wake(is_fetched_again=False)
    what = f"A sleep and a wake, LoRA on {size / 1e6:,.0f} MB (peer: every byte travels): bytes on the link"
    amounts = (f"{one / 1e6:,.1f} MB" for one in (passed, peer_passed))
    yield Result(what, *amounts, f"{passed / size:.2%}", f"under {SHARE:.0%}", passed / size / SHARE)
    sooner = sum(peer) / sum(ours)
    times = (" + ".join(map(duration, one)) for one in (ours, peer))
    yield Result("The same: time at 50 Mbit/s", *times, f"{sooner:.1f}x sooner", f"at least {SOONER}x", SOONER / sooner)
