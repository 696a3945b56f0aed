"""One real sleep and wake for every kind of object. With GPUEXT_REWRITE_DOCS=1 it writes the table in the docs."""

import os
import re
import shutil
from pathlib import Path

import pytest

from .object_kinds import KINDS, PRELUDE

PAGE = Path(__file__).parents[2] / "docs" / "what-survives.md"
HEAD = "| library | object | after a wake |\n|---|---|---|\n"
QUIET = {"HF_HUB_DISABLE_TELEMETRY": "1", "HF_HUB_OFFLINE": "1", "DO_NOT_TRACK": "1", "OMP_NUM_THREADS": "1"}
DRAW = "(random.random(), np.random.rand(), torch.rand(1).item())"
SEED = "random.seed(1); np.random.seed(1); torch.manual_seed(1)"


@pytest.mark.slow
def test_the_table_of_what_survives_is_what_a_sleep_and_wake_gives(laptop):
    outside = laptop.root / "cache"
    outside.mkdir()
    kernel = laptop.attached("local")
    kernel.run(f"import os\nos.environ.update({QUIET})\noutside = {str(outside)!r}\n{PRELUDE}")
    for cell in kernel.run_all(*(kind.make for kind in KINDS)):
        assert cell.status == "ok", cell.reply["traceback"]
    drawn = kernel.value(f"[exec({SEED!r}), {DRAW}][1]")
    kernel.run(SEED)
    first_box = laptop.session().box_id

    kernel.run("%gpu checkpoint")
    unchanged = laptop.json("checkpoints")[0]
    kernel.run("pass")
    kernel.run("%gpu sleep")
    newest = laptop.json("checkpoints")[0]
    assert newest["id"] == unchanged["id"], "the same state must give the same checkpoint"
    skipped = newest["skipped"]
    shutil.rmtree(outside)
    kernel.run("%gpu wake")
    assert laptop.session().box_id != first_box
    assert kernel.value(DRAW) == drawn
    kernel.run(f"os.environ.update({QUIET})")

    assert set(skipped) == {kind.name for kind in KINDS if not kind.use}, skipped
    present = kernel.value("list(globals())")
    uses = {kind: kernel.execute(kind.use) for kind in KINDS if kind.use}
    assert {kind.what: cell.reply["traceback"][-2:] for kind, cell in uses.items() if cell.status != "ok"} == {}

    table = HEAD + "".join(
        f"| {kind.library} | {kind.what} | {kind.shows if kind.name in present else '**not saved**, and named'} |\n"
        for kind in KINDS
    )
    page = re.sub(re.escape(HEAD) + r"(\|.*\n)*", lambda _: table, PAGE.read_text())
    if os.environ.get("GPUEXT_REWRITE_DOCS"):
        PAGE.write_text(page)
    assert table in PAGE.read_text() and page == PAGE.read_text(), "Run this test with GPUEXT_REWRITE_DOCS=1."
