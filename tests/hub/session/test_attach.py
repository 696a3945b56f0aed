"""Attaching, detaching and ending, from a notebook."""

import json
import sys

import pytest

from tests.support.waiting import gate, mark, until

WHERE = "__import__('os').environ.get('GPUEXT_BOX')"


def test_the_magic_costs_nothing_until_it_is_used(laptop):
    kernel = laptop.kernel()
    assert kernel.value("[name for name in __import__('sys').modules if 'gpuext' in name]") == []
    assert kernel.run("%%local\n1 + 1").result == "2"
    assert "No session" in kernel.run("%load_ext jupyter_gpuext\n%gpu status").stdout
    assert "--idle" in kernel.run("%gpu attach --help").stdout
    assert "Nothing was started" in kernel.run("%gpu attach local --dry-run").stdout
    assert kernel.value(WHERE) is None and not laptop.boxes()


@pytest.mark.slow_with("ipykernel6")
def test_code_around_attach_runs_on_the_side_where_it_stands(laptop, python):
    kernel = laptop.kernel(python=python)
    code = f"before = {WHERE}\n%gpu attach local  # here\n!echo shell\nbefore, {WHERE} is not None"
    cell = kernel.run(code)
    assert (cell.result, cell.count) == ("(None, True)", 1)
    assert cell.stdout.index("Attached") < cell.stdout.index("shell")
    box_id = laptop.session().box_id

    again = kernel.run(code)
    assert (again.result, again.count) == (f"('{box_id}', True)", 2)
    assert [content["code"] for content in again.of("execute_input")] == [code]
    assert kernel.run(f"y = 1\n%gpu detach\nimport asyncio\nawait asyncio.sleep(0)\ny, {WHERE}").result == "(1, None)"


@pytest.mark.slow
def test_an_error_after_attach_in_the_same_cell_stops_run_all(laptop, python):
    kernel = laptop.kernel(python=python)
    first, second = kernel.start("if True:\n    %gpu attach local\nx = 1\n1 / 0"), kernel.start("x = 2")
    assert (kernel.finish(first).reply["ename"], kernel.finish(second).status) == ("ZeroDivisionError", "aborted")
    assert len(first.of("error")) == 1
    assert kernel.value(f"x, {WHERE} is not None") == (1, True)


def test_a_failed_verb_fails_its_cell_in_one_sentence(laptop, tmp_path):
    kernel = laptop.kernel()
    for line, expected in {
        "attach locl": "Did you mean local?",
        "attach A100": "No list of prices can be reached",
        "atach local": "Did you mean attach?",
        "attach local --idel 5m": "Did you mean --idle?",
        "attach 'local": "quote",
        "attach": "Say where",
        "sleep": "has no session",
        "detach": "not attached",
        "run x.ipynb": "in a terminal",
    }.items():
        cell, queued = kernel.run_all(f"%gpu {line}\n{mark(tmp_path / 'ran')}", mark(tmp_path / "ran"))
        assert expected in cell.error and cell.reply["traceback"] == [cell.error]
        assert queued.status == "aborted"
    assert not (tmp_path / "ran").exists() and not laptop.boxes()


def test_variables_go_with_attach_and_come_back_with_detach(laptop):
    kernel = laptop.kernel()
    kernel.run("import numpy as np, threading\ndata, lock = np.arange(3), threading.Lock()\ndef f(): return data.sum()")
    assert "lock" in kernel.run("%gpu attach local").stderr
    kernel.run("data += 1\nsteps = (n for n in range(3))\nopen('out.txt', 'w').write('x')")
    assert "steps" in kernel.run("%gpu detach").stderr
    assert kernel.value(f"int(f()), lock.locked(), {WHERE}") == (6, False, None)
    assert (laptop.folder / "out.txt").exists()
    assert laptop.json("status") == [] and not laptop.boxes()


@pytest.mark.slow
def test_detach_can_keep_the_box_for_the_next_attach(laptop):
    kernel = laptop.attached()
    box_id = laptop.session().box_id
    kernel.run("x = 1\n%gpu detach --keep\nx += 1")
    assert (laptop.session().box_id, laptop.session().attached) == (box_id, False)
    kernel.run("%gpu attach local")
    assert kernel.value(f"x, {WHERE}") == (2, box_id)


@pytest.mark.slow
def test_attach_again_rents_nothing_and_applies_new_limits(laptop):
    kernel = laptop.attached("local --budget 5")
    kernel.run("generator = iter([1, 2])\nlive = (n for n in generator)")
    before = laptop.session()
    kernel.run("%gpu attach LOCAL --idle 1h30m")
    (after,) = json.loads(kernel.run("%gpu status --json").stdout)
    assert (after["box_id"], after["idle_seconds"], after["budget"]) == (before.box_id, 5400, 5)
    assert kernel.value("next(live)") == 1


@pytest.mark.slow
def test_another_target_moves_the_session(laptop, host):
    kernel = laptop.attached()
    kernel.run("x, steps = [1], (n for n in [5])\nopen('made.txt', 'w').write('here')")
    assert "Cannot reach" in kernel.fail("%gpu attach ssh://127.0.0.1:1").error
    assert (kernel.value("x, next(steps)"), laptop.session().target) == (([1], 5), "local")
    assert "--env" in kernel.fail(f"%gpu attach {host.target} --env /no/python").error
    assert (kernel.value("x"), laptop.session().target) == ([1], "local")
    kernel.run(f"%gpu attach {host.target}")
    assert kernel.value(f"x, open('made.txt').read(), {WHERE}[:3]") == ([1], "here", "ssh")
    assert not laptop.boxes() and len(host.folders()) == 1
    kernel.run("%gpu attach local")
    assert kernel.value("x") == [1] and not host.folders()


def test_a_restarted_kernel_is_clean_and_can_resume(laptop):
    first = laptop.attached()
    first.run("precious = 7")
    box_id = laptop.session().box_id
    first.close()
    kernel = laptop.kernel()
    assert "--resume" in kernel.run("%gpu attach local").stdout
    assert kernel.value(f"'precious' in dir(), {WHERE}") == (False, box_id)
    kernel.run("%gpu attach local --resume")
    assert kernel.value("precious") == 7


@pytest.mark.slow
def test_one_relay_at_a_time(laptop, tmp_path):
    first = laptop.attached()
    first.run("x = 1")
    second = laptop.kernel()
    assert "Another kernel" in second.fail("%gpu attach local").error
    second.run("%gpu attach local --resume")
    assert "taken over" in first.fail(mark(tmp_path / "ran")).error
    assert second.value("x") == 1 and not (tmp_path / "ran").exists()

    first.run("%gpu attach local --resume")
    until(lambda: second.execute("pass", silent=True).status == "error")
    assert "taken over" in second.run("%gpu detach").stdout
    assert first.value(f"x, {WHERE}") == (1, laptop.session().box_id)


@pytest.mark.slow
def test_down_from_a_terminal_never_lets_a_cell_slip_onto_the_laptop(laptop, tmp_path):
    kernel = laptop.attached()
    cell = kernel.start("x = 1\nprint('in', flush=True)\n" + gate(tmp_path / "never"))
    kernel.wait(lambda: cell.stdout)
    assert "A cell is running" in laptop.refused("down")
    laptop.cli("down", "--yes")
    assert kernel.finish(cell).reply["ename"] == "KeyboardInterrupt"
    assert "has ended" in kernel.fail(mark(tmp_path / "ran")).error
    assert not (tmp_path / "ran").exists() and not laptop.boxes()
    kernel.run("%gpu attach --resume")
    assert kernel.value("x") == 1


@pytest.mark.slow
@pytest.mark.parametrize("has_heard", [True, False])
def test_detach_from_a_terminal_brings_the_variables_with_the_next_cell(laptop, has_heard):
    kernel = laptop.attached()
    kernel.run("x = 1")
    if not has_heard:
        laptop.cli("hub", "stop")  # the relay then stays away until it has a cell to send
    laptop.cli("detach")
    if has_heard:
        until(lambda: "was detached" in kernel.execute("pass", silent=True).error)
    cell = kernel.run(f"x, {WHERE}")
    assert cell.result == "(1, None)" and "was detached" in cell.stderr


def test_interrupting_attach_releases_the_box(laptop, tmp_path):
    slow = tmp_path / "python"
    slow.write_text(f"#!/bin/sh\ntouch {tmp_path}/entered\nuntil [ -e {tmp_path}/go ]; do sleep 0.05; done\n")
    slow.chmod(0o755)
    kernel = laptop.kernel()
    cell = kernel.start(f"%gpu attach local --env {slow}")
    kernel.wait(lambda: (tmp_path / "entered").exists() and "Preparing the environment" in str(cell.messages))
    kernel.interrupt()
    assert "Interrupted" in kernel.finish(cell).error
    until(lambda: not laptop.boxes() and not laptop.client.sessions())
    assert kernel.value(WHERE) is None


@pytest.mark.slow
def test_the_local_box_has_its_own_environment(laptop):
    kernel = laptop.attached(LAPTOP_SECRET="s3cret")
    prefix, secret = kernel.value("__import__('sys').prefix, __import__('os').environ.get('LAPTOP_SECRET')")
    assert prefix != sys.prefix and prefix.startswith(str(laptop.boxes()[0])) and secret is None
    assert kernel.run("!which python pip").stdout.split() == [f"{prefix}/bin/python", f"{prefix}/bin/pip"]
    assert not laptop.state_files_holding(b"s3cret")


@pytest.mark.slow
def test_two_notebooks_start_one_hub_and_share_a_folder(laptop):
    kernels = [laptop.kernel(name) for name in ("a.ipynb", "b.ipynb")]
    cells = [kernel.start("%gpu attach local") for kernel in kernels]
    assert [kernel.finish(cell).status for kernel, cell in zip(kernels, cells, strict=True)] == ["ok", "ok"]
    assert sorted(info["name"] for info in laptop.json("status")) == ["a", "b"]
    assert laptop.hubs() == [laptop.hub]
    kernels[0].run("open('note.txt', 'w').write('from a')")
    assert kernels[1].value("open('note.txt').read()") == "from a"
    assert "several sessions" in laptop.refused("sleep", status=2)
    assert laptop.refused("forward", 6006, status=2).endswith(" PORT`.")
    assert len(laptop.json("down", "--all")) == 2 and not laptop.boxes()


@pytest.mark.slow
@pytest.mark.parametrize("how", ["environment", "VS Code"])
def test_a_renamed_notebook_keeps_its_session(laptop, how):
    kernel = laptop.attached()
    before = laptop.session()
    renamed = (laptop.folder / "notebook.ipynb").rename(laptop.folder / "renamed.ipynb")
    target = "__vsc_ipynb_file__" if how == "VS Code" else "__import__('os').environ['JPY_SESSION_NAME']"
    kernel.run(f"%%local\n{target} = {str(renamed)!r}")
    kernel.run("%gpu attach local")
    assert (laptop.session().box_id, laptop.session().notebook) == (before.box_id, str(renamed))


@pytest.mark.slow
def test_resume_on_a_new_box_shows_nothing_of_its_kernels_start(laptop):
    kernel = laptop.attached()
    kernel.run("%gpu down")
    assert kernel.run("%gpu attach --resume").stderr + kernel.run("pass").stderr == ""


@pytest.mark.slow
def test_resume_run_twice_does_not_turn_the_clock_back(laptop):
    for day in ("monday", "tuesday"):
        kernel = laptop.attached()
        kernel.run(f"model = {day!r}")
        kernel.close()
    kernel = laptop.attached("local --resume")
    kernel.run("%gpu attach local --resume")
    assert kernel.value("model") == "tuesday"


@pytest.mark.slow
def test_the_earlier_variables_outlast_restarts_without_work(laptop):
    kernel = laptop.attached()
    kernel.run("model = 1")
    laptop.cli("detach")
    for _ in range(2):
        kernel.close()
        kernel = laptop.kernel()
        assert "--resume" in kernel.run("%gpu attach local").stdout
    kernel.close()
    assert laptop.attached("local --resume").value("model") == 1


def test_a_notice_that_arrives_between_cells_is_shown_by_a_verb(laptop):
    kernel = laptop.attached()
    kernel.run(
        "%%local\nfrom jupyter_gpuext.notebook.magic import _notebook\n"
        "from jupyter_gpuext.protocol.to_client import Notice\n_notebook().router.relay.on_hub_message(Notice('late'))"
    )
    assert "late" in kernel.run("%gpu down").stderr
