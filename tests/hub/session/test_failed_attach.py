"""An `attach` that fails leaves the session as it was."""

import json
import sqlite3
from contextlib import closing

BROKEN = "local --env /bin/false"


def all_that_is_kept(laptop):
    with closing(sqlite3.connect(laptop.home.ledger)) as ledger:
        sessions = [json.loads(record) for (record,) in ledger.execute("SELECT record FROM sessions")]
        checkpoints = ledger.execute("SELECT id FROM checkpoints").fetchall()
    for session in sessions:
        del session["folder_mark"]["since"]
    patterns = ("*.json", "output/*", "checkpoints/manifests/*")
    files = {path: path.read_bytes() for one in patterns for path in laptop.home.state.glob(f"sessions/*/{one}")}
    return sessions, checkpoints, files


def test_a_failed_attach_changes_nothing(laptop):
    first = laptop.attached("local --name ours --notice-from off")
    first.run("x = 1\n%gpu sleep")
    (folder,) = laptop.home.state.glob("sessions/*")
    (folder / "additions.json").write_text('{"version": 1}')
    other = laptop.kernel("other.ipynb", VAST_API_KEY="another-key")
    other.run("y = 2")

    before = all_that_is_kept(laptop)
    assert folder / "environ.json" in before[2]
    other.fail(f"%gpu attach {BROKEN} --name ours --resume --idle 1h")
    assert all_that_is_kept(laptop) == before
    first.fail(f"%gpu attach {BROKEN} --name renamed --fresh")
    assert all_that_is_kept(laptop) == before
    assert first.value("x") == 1, "its notebook is still attached"

    first.run("%gpu down")
    (folder / "additions.json").write_text('{"version": 1}')
    before = all_that_is_kept(laptop)
    first.fail(f"%gpu attach {BROKEN} --name renamed")
    assert all_that_is_kept(laptop) == before
    first.run("%gpu attach --resume")
    assert first.value("x") == 1 and laptop.session().name == "ours"


def test_a_session_that_never_started_does_not_hide_an_older_one(laptop):
    laptop.cli("attach", "local", "--name", "ours")
    laptop.cli("down")
    laptop.cli("attach", *BROKEN.split(), "--name", "failed", status=1)
    assert laptop.json("attach", "--resume")["session"]["name"] == "ours"
