import contextlib
import json

import pytest

from jupyter_gpuext.hub.cells import cell_log
from jupyter_gpuext.hub.cells.cell_log import CellLog
from jupyter_gpuext.protocol import records
from jupyter_gpuext.protocol.from_client import Request
from jupyter_gpuext.protocol.messages import encode


class Log(CellLog):
    def run(self, name, cell_id=None, count=1, code="pass"):
        header = {"msg_id": name, "msg_type": "execute_request"}
        self.add(Request(header, {"cellId": cell_id, "gpuext_count": count}, {"code": code}))

    def give(self, record):
        self.take("journal", self.cursor("journal") + 1, encode(record))

    def show(self, name, kind, /, **content):
        parts = [b"{}", b"{}", b"{}", json.dumps(content).encode()]
        self.give(records.Output(name, kind, list(map(len, parts)), b"".join(parts)))

    def end(self, name):
        self.give(records.Done(name, {"status": "ok"}))

    def outputs(self):
        return {run.id: run.outputs for run in self.read(has_kernel=True).runs}


@pytest.fixture
def log(tmp_path):
    with contextlib.closing(Log(tmp_path / "cells.sqlite", lambda text: text.replace("hunter2", "***"))) as log:
        yield log


def test_a_progress_bar_stays_small_and_a_later_cell_updates_a_display(log, monkeypatch):
    monkeypatch.setattr(cell_log, "MERGE_BYTES", 2000)
    log.run("a")
    log.show("a", "display_data", data={"text/plain": "old"}, metadata={}, transient={"display_id": "d"})
    for n in range(300):
        log.show("a", "stream", name="stderr", text=f"\r{n}%")
    log.run("b")
    seen = log.read(has_kernel=True).version
    log.show("b", "update_display_data", data={"text/plain": "new"}, metadata={}, transient={"display_id": "d"})
    (changed,) = log.read(has_kernel=True, since=seen).runs
    assert changed.outputs == [
        {"output_type": "display_data", "data": {"text/plain": "new"}, "metadata": {}},
        {"output_type": "stream", "name": "stderr", "text": "299%"},
    ]
    assert log._read("SELECT count(*) FROM outputs")[0][0] < 20


def test_past_its_limit_a_cell_keeps_its_first_and_last_outputs(log, monkeypatch):
    monkeypatch.setattr(cell_log, "MERGE_BYTES", 2000)
    monkeypatch.setattr(cell_log, "MAX_CELL_BYTES", 5000)
    log.run("a")
    for n in range(200):
        log.show("a", "display_data", data={"text/plain": str(n)}, metadata={})
    shown = [one.get("text") or one["data"]["text/plain"] for one in log.outputs()["a"]]
    assert (shown[0], shown[-1]) == ("0", "199") and len(shown) < 50 and any("left out" in one for one in shown)


def test_only_a_cells_last_run_is_kept_and_few_of_those_without_an_id(log):
    for count in range(50):
        for name, cell_id in ((f"same{count}", "same"), (f"part{count}", "same"), (f"none{count}", None)):
            log.run(name, cell_id, count)
            log.end(name)
    log.run("next")
    assert set(log.outputs()) == {"same49", "part49", "next", *(f"none{n}" for n in range(30, 50))}


def test_a_cell_that_was_given_up_runs_again_on_the_next_box(log):
    log.run("a")
    log.note_sent(["a"], "first", is_running=True)
    log.give_up({"ename": "BoxLost", "evalue": "It went.", "traceback": []}, but=[])
    assert [run.state for run in log.read(has_kernel=True).runs] == ["error"]
    log.note_sent(["a"], "second", is_running=True)
    assert [(run.state, run.outputs) for run in log.read(has_kernel=True).runs] == [("running", [])]


def test_nothing_that_a_box_sends_or_a_bad_file_raises_and_no_secret_is_kept(log, tmp_path):
    (tmp_path / "cells.sqlite").write_bytes(b"not a database" * 100)
    log.run("a", code="key = 'hunter2' \ud800")
    log.take("journal", 1, b"junk")
    log.show("a", "stream", name="stdout")
    log.show("a", "display_data", transient=[1])
    log.show("\ud800", "stream", name="stdout", text="whose?")
    log.show("a", "error", ename="E", evalue="v", traceback=[])
    (run,) = log.read(has_kernel=True).runs
    assert run.code == "key = '***' \ud800" and [one["output_type"] for one in run.outputs] == ["error"]
