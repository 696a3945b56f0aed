"""`exec`, `wait`, `output` and `interrupt`, on a box that shares no file with the laptop."""

import base64
import json
import re
import shlex
import signal
import subprocess
from dataclasses import fields
from pathlib import Path

import pytest

from jupyter_gpuext.cli.main import main
from jupyter_gpuext.cli.render import session_card
from jupyter_gpuext.hub.commands.status import with_neighbours
from jupyter_gpuext.model.api import GpuHolder, GpuUsage, SessionInfo, Usage
from jupyter_gpuext.model.states import State
from tests.support.clouds import Stock
from tests.support.kernel import ROOT
from tests.support.laptop import BIN
from tests.support.waiting import PATIENCE_S, gate, mark, until

from .test_errors import in_process as in_process

PNG = b"\x89PNG\r\n\x1a\n not much of a picture"
SECRET = "hunter2-hunter2"


def ended(process):
    stdout, stderr = process.communicate(timeout=PATIENCE_S)
    assert "Traceback (most recent call last):\n  File" not in stderr
    return process.returncode, stdout, stderr


def states(laptop):
    return [run.state for run in laptop.client.output(laptop.session().id, only_last=True).runs]


def running(laptop):
    return [(job.kind, job.name) for job in laptop.session().running]


def first_line_only(laptop, command):
    """Returns once the command has ended too."""
    line = f"{BIN / 'gpuext'} {command} | head -1"
    options = {"cwd": laptop.folder, "env": laptop.env, "stdin": subprocess.DEVNULL, "timeout": PATIENCE_S}
    done = subprocess.run(line, shell=True, capture_output=True, text=True, **options)
    assert "Traceback" not in done.stderr and "BrokenPipe" not in done.stderr
    return done.stdout


def test_exec_in_a_session_that_has_no_notebook(laptop, host, signals):
    laptop.cli("attach", *host.target.split(), "--secret", "TOKEN", TOKEN=SECRET)
    (laptop.folder / "in.txt").write_text("saved just now")
    (laptop.folder / "work.py").write_text(
        "import os, sys\nx = 20\nprint(open('in.txt').read(), os.environ['TOKEN']); print('é', file=sys.stderr)\n"
        f"open('out.txt', 'w').write('made'); display({{'image/png': {base64.b64encode(PNG).decode()!r}}}, raw=True)\n"
        "x + 1",
        encoding="utf-8-sig",
    )
    printed = laptop.json("exec", "project", "--timeout", "600", "work.py")
    (picture,) = map(Path, printed.pop("displays"))
    masked = f"saved just now {'*' * len(SECRET)}\n"
    assert printed == {"ok": True, "stdout": masked, "stderr": "é\n", "result": "21", "error": None}
    assert (picture.suffix, picture.read_bytes(), (laptop.folder / "out.txt").read_text()) == (".png", PNG, "made")

    failed = laptop.json("exec", "-c", "print('before'); raise ValueError(os.environ['TOKEN'])", status=1)
    error = failed["error"]
    assert (failed["ok"], failed["stdout"], error["code"], error["name"]) == (
        False,
        "before\n",
        "cell_failed",
        "ValueError",
    )
    assert "raise ValueError" in error["traceback"] and SECRET not in json.dumps(failed)
    assert laptop.json("wait", status=1)["error"]["code"] == "cell_failed"
    assert "no keyboard" in laptop.cli("exec", "-", typed="input()", status=1).stderr
    assert [laptop.json("exec", "-c", code, status=None)["ok"] for code in ("exit(3)", "exit()")] == [False, True]
    until(lambda: laptop.session().at_risk == [], what="nothing to wait for a notebook")

    laptop.cli("sleep")
    first = laptop.spawn("exec", "-c", f"print('begun', flush=True)\n{gate(signals / 'go')}x += 1; x")
    assert first.stdout.readline() == "begun\n"
    second = laptop.spawn("exec", "-c", "x *= 2; x")
    until(lambda: states(laptop) == ["running", "waiting"])
    assert "exec print('begun'" in laptop.cli("status").stdout
    assert laptop.json("wait", "--timeout", "1s", status=124)["error"]["code"] == "timed_out"
    late = laptop.json("exec", "-c", "x = 'never'", "--timeout", "1s", status=124)["error"]
    assert late["code"] == "timed_out" and "did not run" in late["message"]
    (signals / "go").touch()
    assert [ended(first)[:2], ended(second)[:2]] == [(0, "21\n"), (0, "42\n")]
    assert laptop.cli("output").stdout == "[exec] x *= 2; x\n42\n" and laptop.json("wait")["ok"]

    assert first_line_only(laptop, "exec -c 'import time\nwhile True: print(x); time.sleep(0.01)'") == "42\n"
    until(lambda: laptop.session().state == "ready", what="the code to end with its pipe")
    assert laptop.cli("exec", "-c", gate(signals / "never"), "--timeout", "1", status=124).stdout == ""

    orphan = laptop.spawn("exec", "-c", f"{mark(signals / 'in')}{gate(signals / 'on')}x = 7; print('went on')")
    until((signals / "in").exists)
    unsent = laptop.spawn("exec", "-c", "x = 'never'")
    until(lambda: states(laptop) == ["running", "waiting"])
    laptop.kill_hub()
    assert [ended(orphan)[0], ended(unsent)[0]] == [1, 1]
    behind = laptop.spawn("exec", "-c", "x")
    until(lambda: states(laptop) == ["running", "waiting"])
    (signals / "on").touch()
    assert ended(behind)[:2] == (0, "7\n") and "went on" in laptop.cli("output", "--all").stdout


def test_exec_leaves_the_notebook_undisturbed(laptop, host, signals):
    kernel = laptop.attached(host.target)
    before = kernel.run("order = []; 'mine'")
    kernel.run("_;")
    assert laptop.cli("exec", "-c", "order.append('first'); 'theirs'").stdout == "'theirs'\n"
    count = before.count
    assert kernel.value(f"_, sorted(Out), In[{count + 1}], _i") == ("mine", [count], "_;", "_;")

    # A thread of the notebook's prints into the notebook again once the `exec` is over.
    speak = f"{gate(signals / 'speak')}print('thread', flush=True)"
    threaded = kernel.run(f"__import__('threading').Thread(target=exec, args=({speak!r}, {{}})).start()")
    laptop.cli("exec", "-c", "pass")
    (signals / "speak").touch()
    kernel.wait(lambda: threaded.stdout == "thread\n")
    count += 1

    # An `exec` that is withdrawn or fails in the middle of a Run All stops none of it.
    cells = [kernel.start(f"{mark(signals / 'in')}{gate(signals / 'go')}order.append('a')")]
    cells.append(kernel.start("order.append('b')"))
    until((signals / "in").exists)
    until(lambda: states(laptop) == ["running", "waiting"])
    withdrawn = laptop.spawn("exec", "-c", "order.append('withdrawn')")
    until(lambda: len(states(laptop)) == 3)
    withdrawn.send_signal(signal.SIGINT)
    assert ended(withdrawn)[0] == 1
    until(lambda: len(states(laptop)) == 2)
    failing = laptop.spawn("exec", "-c", "order.append('exec'); print('theirs'); 1 / 0")
    until(lambda: len(states(laptop)) == 3)
    cells.append(kernel.start("order.append('c'); print('mine')"))
    until(lambda: len(states(laptop)) == 4)
    (signals / "go").touch()
    assert ended(failing)[:2] == (1, "theirs\n")
    assert [(kernel.finish(cell).status, cell.count - count, cell.stdout) for cell in cells] == [
        ("ok", 3, ""),
        ("ok", 4, ""),
        ("ok", 5, "mine\n"),
    ]

    # Each side's interrupt reaches only its own code.
    held = laptop.spawn("exec", "-c", f"{mark(signals / 'held')}{gate(signals / 'never')}")
    until((signals / "held").exists)
    waiting = kernel.start("order.append('interrupted')")
    until(lambda: states(laptop) == ["running", "waiting"])
    kernel.interrupt()
    assert kernel.finish(waiting).status == "error" and running(laptop)[0][0] == "exec"
    behind = kernel.start("order")
    until(lambda: states(laptop)[-1] == "waiting")
    held.send_signal(signal.SIGINT)
    assert ended(held)[0] == 1 and kernel.finish(behind).result == "['first', 'a', 'b', 'exec', 'c']"

    # What the notebook has missed is still replayed, and nothing of the `exec` with it.
    kernel.start(f"{mark(signals / 'last')}{gate(signals / 'end')}print('missed')")
    until((signals / "last").exists)
    kernel.kill_tree()
    waiter = laptop.spawn("wait")
    (signals / "end").touch()
    assert ended(waiter)[0] == 0 and laptop.cli("exec", "-c", "print('theirs')").stdout == "theirs\n"
    replayed = laptop.kernel().run("%gpu attach --resume").stdout
    assert "missed" in replayed and "theirs" not in replayed


def test_both_sides_hear_of_a_kernel_or_a_box_that_is_lost_during_exec(laptop, host, signals):
    kernel = laptop.attached(f"{host.target} --checkpoint off")
    assert "kernel on the box died" in laptop.cli("exec", "-c", "__import__('os')._exit(3)", status=1).stderr
    cell = kernel.run("unsaved = 1")
    assert "kernel on the box died" in cell.stderr

    lost = laptop.spawn("exec", "--json", "-c", f"{mark(signals / 'in')}{gate(signals / 'never')}")
    until((signals / "in").exists)
    behind = laptop.spawn("exec", "--json", "-c", "unsaved")
    until(lambda: len(states(laptop)) == 2)
    cell = kernel.start("unsaved")
    until(lambda: len(states(laptop)) == 3)
    host.wipe()
    errors = [json.loads(ended(process)[1])["error"] for process in (lost, behind)]
    assert [error["code"] for error in errors] == ["box_gone"] * 2 and "did not run" in errors[1]["message"]
    assert "This cell did not run. The box is gone." in kernel.finish(cell).error
    assert laptop.cli("exec", "-c", "1").stdout == "1\n"


@pytest.mark.parametrize("how", [[], ["--detach"]], ids=["attached", "detached"])
def test_a_script_is_named_followed_and_stopped(laptop, host, signals, how):
    (laptop.folder / "train.py").write_text(f"print('step 1')\n{mark(signals / 'in')}{gate(signals / 'never')}")
    run = laptop.spawn("run", "train.py", "--gpu", *host.target.split(), *how)
    until((signals / "in").exists)
    until(lambda: running(laptop) == [("script", "train.py")])
    if how:
        assert "belongs to a detached run" in laptop.refused("exec", "-c", "1")
    follower = laptop.spawn("output", "--follow")
    assert re.fullmatch(r"\[\d\] train.py\nstep 1\n", follower.stdout.readline() + follower.stdout.readline())
    waiter = laptop.spawn("wait", "--json")
    assert laptop.cli("interrupt").stdout == "train.py was interrupted.\n"
    status, printed, _ = ended(waiter)
    assert (status, [cell["state"] for cell in json.loads(printed)["cells"]]) == (1, ["error"])
    assert "KeyboardInterrupt" in ended(follower)[1]
    run.communicate(timeout=PATIENCE_S)
    if how:  # the same file again, whose last run has failed
        (laptop.folder / "train.py").write_text("open('result.txt', 'w').write('done')")
        laptop.cli("run", "train.py", "--gpu", *host.target.split(), *how)
        assert laptop.json("wait")["session"]["state"] == "ended" and (laptop.folder / "result.txt").exists()


def test_a_shell_command_is_named_and_can_be_stopped_without_its_terminal(laptop, host, signals):
    laptop.cli("attach", *host.target.split())
    (laptop.folder / "train.py").write_text(f"{mark(signals / 'in')}{gate(signals / 'never')}")
    command = laptop.spawn("shell", "--", "python", "train.py", "--key", SECRET)
    until((signals / "in").exists)
    until(lambda: running(laptop) == [("shell", "python train.py")])
    assert "python train.py (from `shell`, pid " in laptop.cli("status").stdout
    assert laptop.cli("interrupt").stdout == "Interrupted: python train.py.\n"
    assert command.communicate(timeout=PATIENCE_S) and command.returncode == 130

    assert first_line_only(laptop, "shell -- yes") == "y\n"
    until(lambda: running(laptop) == [], what="the command to end with its pipe")

    laptop.cli("shell", "--", f"KEY={SECRET} nohup python train.py >/dev/null 2>&1 &")
    until(lambda: (signals / "in").read_text() == "xx" and running(laptop) == [("shell", "python train.py")])
    laptop.cli("interrupt")
    until(lambda: running(laptop) == [])


def test_the_page_for_agents_runs_as_written_and_status_names_who_holds_the_gpu(clouds, stranger):
    page = (ROOT / "docs/agents.md").read_text()
    assert re.match(r"---\nname: gpuext\ndescription: .+\n---\n", page)
    codes = re.findall(r"`(\w+)`", "".join(re.findall(r"^\| (`.*?) \|", page.partition("## Errors")[2], re.MULTILINE)))
    assert codes and [code for code in codes if f"`{code}`" not in (ROOT / "docs/errors.md").read_text()] == []

    cloud = clouds["vast"]
    cloud.stock(Stock("A100-40GB", "1.20"))
    stranger.env |= cloud.key_env
    *lines, down = (shlex.split(line)[1:] for line in re.findall(r"^gpuext .*", page, re.MULTILINE))
    offers, dry, attached, _, executed, waited, (info,) = (json.loads(stranger.cli(*line).stdout) for line in lines)
    assert (offers[0]["provider"], dry["session"], len(cloud.instances)) == ("vast", None, 1)
    assert attached["worst_case_usd"] and (info["budget"], info["max_price"], info["running"]) == (5, 2, [])
    assert (executed["stdout"], executed["result"], waited["ok"]) == ("so far\n", "4950", True)

    pid = int(stranger.json("exec", "-c", "__import__('os').getpid()")["result"])
    cloud.instances[0].box.report(memory_used=9000, held=[(pid, 3000), (pid, 1000), (1, 2000), (4_000_000, 3000)])
    holders = until(lambda: (usage := stranger.session().usage) and usage.gpu_holders)
    assert [(one.owner, one.session) for one in holders] == [("own", "work"), ("other", None), ("unknown", None)]
    assert (
        "4.2 GB by kernel of work; 3.1 GB by processes whose owner the box cannot tell; 2.1 GB by other processes"
        in stranger.cli("status").stdout
    )
    assert json.loads(stranger.cli(*down).stdout)["session"]["state"] == "ended" and cloud.live() == []


def test_the_sessions_on_one_box_name_each_others_processes():
    def usage(*holders):
        return Usage([GpuUsage(0, 3e9, 4e10)], 0, 0, 1, 0, 1, list(holders))

    blank = dict.fromkeys(field.name for field in fields(SessionInfo) if field.default is field.default_factory)
    info = SessionInfo(**blank | {"name": "a", "state": State.READY, "cost": 0, "price_per_hour": 0})
    info.shared_with = ["b"]
    info.usage = usage(GpuHolder(7, 1e9, "own", "kernel", "a"), GpuHolder(8, 2e9, "other"), GpuHolder(9, None, "other"))
    theirs = usage(GpuHolder(8, 2e9, "own", "python train.py", "b"))
    card = session_card(with_neighbours(info, {"b": theirs, "apart": usage(GpuHolder(9, 1, "own", "kernel", "apart"))}))
    assert re.search(r"shared with +b\n", card)
    assert "2.0 GB by python train.py of b; 1.0 GB by kernel of a; ? by other processes" in card


@pytest.mark.parametrize(
    ("line", "status", "expected"),
    [
        ("exec", 2, "There is no code to run. Give the code in one way"),
        ("exec -c 1", 1, "There is no session. Start one"),
        ("exec -c 1 train.py", 2, "Both -c and a file"),
        ("exec work train.py -c 1", 2, "Both -c and a file"),
        ("exec -c ' '", 2, "The code is empty."),
        ("exec trian.py", 1, "There is no file 'trian.py'. Did you mean train.py?"),
        ("exec .", 2, "Cannot read '.'"),
        ("exec binary.py", 2, "binary.py is not UTF-8 text."),
        ("exec wide.py", 2, "wide.py is not UTF-8 text."),
        ("exec large.py", 2, "large.py is over 1 MiB."),
        ("exec book.ipynb", 2, "Use `gpuext run`"),
        ("exec -c 1 --timeout soon", 2, "--timeout: 'soon' is not a duration."),
        ("exec -c 1 --timeout 0", 2, "--timeout: '0s' is out of range."),
        ("exec -c 1 --displays train.py", 2, "Cannot make the folder"),
        ("wait --timeout=-1", 2, "--timeout: '-1' is not a duration."),
        ("wait", 1, "There is no session."),
    ],
)
def test_bad_input_is_refused_before_a_hub_is_started(
    line, status, expected, in_process, tmp_path, monkeypatch, capsys
):
    files = {"train.py": b"1", "binary.py": PNG, "wide.py": "1".encode("utf-16"), "large.py": b"#" * (2 << 20)}
    for name, content in files.items():
        (tmp_path / name).write_bytes(content)
    monkeypatch.chdir(tmp_path)
    assert main(shlex.split(line)) == status
    assert expected in capsys.readouterr().err and {path.name for path in tmp_path.iterdir()} == files.keys()
