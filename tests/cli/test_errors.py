"""Errors as data: under `--json`, and in the manual."""

import json
import re
import sys
from pathlib import Path

import pytest

import jupyter_gpuext
from jupyter_gpuext.cli import grammar
from jupyter_gpuext.cli.main import main
from jupyter_gpuext.client import HubClient

PACKAGE = Path(jupyter_gpuext.__file__).parent


@pytest.fixture
def in_process(monkeypatch, tmp_path):
    monkeypatch.setenv("GPUEXT_HOME", str(tmp_path))
    for name in ("write_any_text", "interrupt_when_told_to_end"):
        monkeypatch.setattr(sys.modules[main.__module__], name, lambda: None)


def test_the_manual_lists_every_code():
    source = "".join(path.read_text() for path in PACKAGE.rglob("*.py"))
    used = set(re.findall(r'\bcode ?= ?"([a-z_]+)"', source))
    table = (PACKAGE.parent / "docs/errors.md").read_text().partition("## Codes")[2]
    listed = {code for cell in re.findall(r"^\| (`.*?) \|", table, re.MULTILINE) for code in cell.split("`")[1::2]}
    assert used == listed


@pytest.mark.parametrize("verb", [*grammar.verbs_of("gpuext"), "no-such-verb"])
def test_wrong_usage_of_any_verb_is_json_and_text(verb, in_process, capsys):
    assert main([verb, "--json", "--no-such-flag"]) == 2
    stdout, stderr = capsys.readouterr()
    error = json.loads(stdout)["error"]
    assert (error.keys(), error["code"]) == ({"code", "message", "hint"}, "usage")
    assert error["hint"]["steps"][0]["verb"] == "help"
    assert stderr == f"{error['message']} {error['hint']['text']}\n"


def test_a_scripts_own_json_flag_is_not_ours(in_process, capsys):
    assert main(["run", "missing.py", "--", "--json"]) == 1
    assert capsys.readouterr().out == ""


def test_an_interrupt_and_a_fault_of_ours_are_json_too(in_process, monkeypatch, capsys):
    failures = [KeyboardInterrupt(), ZeroDivisionError()]

    def fail(*args, **options):
        raise failures.pop(0)

    monkeypatch.setattr(HubClient, "sessions", fail)
    assert main(["status", "--json"]) == 1
    assert json.loads(capsys.readouterr().out)["error"]["code"] == "interrupted"
    with pytest.raises(ZeroDivisionError):
        main(["status", "--json"])
    assert json.loads(capsys.readouterr().out)["error"]["code"] == "internal"


def test_a_hub_that_does_not_start_has_its_code(in_process, monkeypatch, capsys):
    monkeypatch.setattr("jupyter_gpuext.client.START_TIMEOUT_S", 0)
    monkeypatch.setattr("jupyter_gpuext.client._spawn_hub", lambda home: None)
    assert main(["hub", "start", "--json"]) == 1
    assert json.loads(capsys.readouterr().out)["error"]["code"] == "hub_unreachable"


def test_the_hubs_code_and_hint_reach_the_terminal_and_the_notebook(stranger, clouds):
    done = stranger.cli("login", "vast", "--json", typed="not-the-key\n", status=1)
    error = json.loads(done.stdout)["error"]
    assert error["code"] == "bad_key" and error["message"] in done.stderr
    error = stranger.json("sleep", "absent", status=1)["error"]
    assert (error["code"], error["hint"]["steps"][0]["verb"]) == ("not_found", "status")
    cell = stranger.kernel().fail("%gpu sleep --json")
    assert json.loads(cell.stdout)["error"]["hint"]["steps"][0]["verb"] == "attach"


def test_a_failed_run_prints_one_document_with_its_result_and_its_error(laptop):
    (laptop.folder / "fails.py").write_text("print('begun'); raise ValueError('no')")
    printed = laptop.json("run", "fails.py", "--gpu", "local", status=1)
    assert (printed["ok"], printed["error"]["code"], printed["session"]["state"]) == (False, "cell_failed", "ended")
