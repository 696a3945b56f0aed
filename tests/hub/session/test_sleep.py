"""Idle sleep, waking, limits and checkpoints, seen from a notebook."""

import json

import pytest

from jupyter_gpuext.system import is_alive
from tests.support.waiting import gate, until


@pytest.mark.slow_with("ipykernel6")
def test_an_idle_session_sleeps_and_the_next_cell_wakes_it(laptop, python):
    kernel = laptop.attached(python=python)
    kernel.run(
        "import os, random, numpy as np\n"
        "class Model:\n    def predict(self): return self.weights.sum() * scale\n"
        "model = Model(); model.weights = weights = np.ones(100_000); scale = 2\n"
        "random.seed(1); os.mkdir('runs'); os.chdir('runs')\n"
        "with open('a.csv', 'w') as f: f.write('x')\n"
        "steps = (n for n in range(3))"
    )
    old, old_kernel = laptop.session(), laptop.box_kernel()
    count = kernel.run("%gpu set --idle 1s").count
    laptop.reaches("asleep")
    assert laptop.session().box_id is None and not laptop.boxes() and not is_alive(old_kernel.pid)
    laptop.cli("set", "--idle", "off")
    (laptop.folder / "new.txt").write_text("while asleep")

    cell = kernel.run("scale = 3\nweights[0] = 2\nfloat(model.predict()), isinstance(model, Model), f.closed")
    assert (cell.result, cell.count) == ("(300003.0, True, True)", count + 1)
    assert "steps" in cell.stderr and "Woke on" in str(cell.of("display_data", "update_display_data")[-1])
    assert kernel.value("random.random(), open('a.csv').read(), open('../new.txt').read()") == (
        0.13436424411240122,
        "x",
        "while asleep",
    )
    assert laptop.session().box_id not in (None, old.box_id)


@pytest.mark.slow
def test_an_editors_own_requests_neither_wake_nor_keep_awake(laptop):
    kernel = laptop.attached()
    assert kernel.run("print('viewer')", store_history=False).stdout == "viewer\n"
    laptop.cli("set", "--idle", "2s")

    def pester():
        kernel.execute("1", store_history=False)
        kernel.execute("1", silent=True)
        assert kernel.request("complete_request", code="prin", cursor_pos=4)["matches"] == ["print"]
        assert kernel.request("comm_info_request")["comms"] == {}
        return laptop.session().state == "asleep"

    until(pester)
    assert pester() and not laptop.boxes()


@pytest.mark.slow
def test_work_keeps_the_box(laptop, tmp_path):
    """The second session is the clock: it has the same limit, and sleeps twice while the first must not."""
    (laptop.folder / "spin.py").write_text(f"import os\nwhile not os.path.exists({str(tmp_path / 'stop')!r}): pass\n")
    kernel = laptop.attached("local --name working")
    laptop.cli("attach", "local", "--name", "clock", "--idle", "1s")

    def stays_awake():
        for _ in range(2):
            laptop.cli("wake", "clock")
            until(lambda: laptop.client.session("clock").state == "asleep")
        return laptop.client.session("working").box_id == box_id

    box_id = laptop.client.session("working").box_id
    cell = kernel.start(gate(tmp_path / "go") + "os.system('setsid nohup python spin.py >/dev/null 2>&1 &')")
    until(lambda: laptop.client.session("working").state == "busy")
    laptop.cli("set", "working", "--idle", "1s")
    assert stays_awake()
    (tmp_path / "go").touch()
    assert kernel.finish(cell).status == "ok"
    assert stays_awake()
    (tmp_path / "stop").touch()
    until(lambda: laptop.client.session("working").state == "asleep")


@pytest.mark.slow
def test_sleep_ends_the_processes_that_cells_started(laptop, host):
    kernel = laptop.attached(host.target)
    kernel.run("x = 1\nopen('.env', 'w').write('ignored')")
    kernel.run("__import__('subprocess').Popen(['sleep', '1000'], start_new_session=True);")
    (pid,) = (process.pid for process in host.processes() if process.cmdline() == ["sleep", "1000"])
    kernel.run("%gpu sleep")
    assert not is_alive(pid) and laptop.session().box_id is None
    assert kernel.value("x, open('.env').read()") == (1, "ignored"), "an SSH host keeps the folder until `down`"
    kernel.run("%gpu sleep\n%gpu down")
    assert not host.folders()


@pytest.mark.slow
def test_max_time_saves_the_work_and_then_refuses_to_wake(laptop, tmp_path):
    kernel = laptop.attached()
    cell = kernel.start("x = 1\nprint('in', flush=True)\n" + gate(tmp_path / "never"))
    kernel.wait(lambda: cell.stdout)
    laptop.cli("set", "--max-time", "1s")
    assert "--max-time" in kernel.finish(cell).stderr
    laptop.reaches("asleep")
    assert "set --max-time" in kernel.fail("x").error
    kernel.run("%gpu set --max-time off")
    assert kernel.value("x") == 1


@pytest.mark.slow
def test_checkpoints_can_be_listed_restored_and_undone(laptop, host):
    kernel = laptop.attached(host.target)
    kernel.run("import numpy as np\nbig = np.random.default_rng(0).random(1_000_000)\nx = 1")
    first = json.loads(kernel.run("%gpu checkpoint --json").stdout)["checkpoint"]["id"]
    kernel.run("x, y = 2, (n for n in [])\nbig[0] = -1\n%gpu checkpoint")
    newest, *older = laptop.json("checkpoints")
    assert (newest["variables"], newest["skipped"], newest["safe"]) == (["big", "np", "x"], ["y"], True)
    assert newest["bytes"] > 8_000_000 and newest["new_bytes"] < 1_000_000
    assert first in [info["id"] for info in older]

    assert f"restore {newest['id']}" in kernel.run(f"%gpu restore {first}").stdout
    assert kernel.value("x, bool(big[0] > 0), 'y' in dir()") == (1, True, False)
    laptop.cli("sleep")
    host.wipe()
    laptop.cli("restore", newest["id"])
    assert kernel.value("x, float(big[0])") == (2, -1)
    assert "no checkpoint" in kernel.fail("%gpu restore 00000000").error


@pytest.mark.slow
def test_without_automatic_checkpoints_sleep_still_saves(laptop, host):
    kernel = laptop.attached(f"{host.target} --checkpoint off")
    kernel.run("x = 1\n%gpu checkpoint\nx = 2")
    assert "1 cell since the last checkpoint" in " ".join(laptop.session().at_risk)
    kernel.run("%gpu restore\nx += 10\n%gpu sleep")
    host.wipe()
    assert kernel.value("x") == 11


def test_a_damaged_checkpoint_gives_way_to_the_one_before(laptop, host):
    kernel = laptop.attached(host.target)
    kernel.run("x = 'older'\n%gpu checkpoint\nx = 'NEWEST'\n%gpu sleep")
    host.wipe()
    (chunk,) = (
        path for path in laptop.home.state.glob("sessions/*/checkpoints/chunks/*") if b"NEWEST" in path.read_bytes()
    )
    chunk.write_bytes(chunk.read_bytes().replace(b"NEWEST", b"BROKEN"))
    cell = kernel.run("x")
    assert cell.result == "'older'" and "damaged" in cell.stderr


def test_a_slow_checkpoint_gives_way_to_the_next_cell(laptop, host, signals):
    kernel = laptop.attached(host.target)
    kernel.run(
        "import pathlib, time\n"
        "class Slow:\n"
        "    def __reduce__(self):\n"
        f"        pathlib.Path({str(signals / 'saving')!r}).touch()\n"
        "        time.sleep(0.05)\n"
        "        return bytes, (bytes(600_000),)\n"
        "endless = [Slow() for _ in range(100_000)]"
    )
    until((signals / "saving").exists)
    assert kernel.run("del endless\n'ran'").result == "'ran'"


def test_push_and_pull(laptop, host):
    kernel = laptop.attached(host.target)
    kernel.run("%%local\nshared = [1]\nconfig, other = {'list': shared}, 'laptop'")
    kernel.run("%gpu push config, shared\nconfig['list'].append(2)\nother, steps = 'box', (n for n in [])")
    kernel.run("%gpu pull shared")
    assert kernel.run("%%local\nshared, other").result == "([1, 2], 'laptop')"
    assert "Did you mean config?" in kernel.fail("%gpu pull confg").error
    assert "no variable 'nothing'" in kernel.fail("%gpu push nothing").error
    assert "steps" in kernel.fail("%gpu pull steps").error

    kernel.run("%gpu sleep\n%gpu pull other")
    assert kernel.run("%%local\nother").result == "'box'"
    assert laptop.session().state == "asleep"
    assert not list(laptop.home.parcels.iterdir())


@pytest.mark.slow
def test_a_variable_whose_saving_hangs_holds_up_neither_a_cell_nor_sleep(laptop, host, signals):
    kernel = laptop.attached(host.target)
    kernel.run(
        "import pathlib, threading\n"
        "class Stuck:\n"
        "    def __reduce__(self):\n"
        f"        pathlib.Path({str(signals / 'saving')!r}).touch()\n"
        "        threading.Event().wait()\n"
        "stuck, x = Stuck(), 1"
    )
    until((signals / "saving").exists)
    kernel.run("import jupyter_gpuext.agent.kernel.stall as stall\nstall.STALL_S = 1")
    assert "stuck (from cell 2: saving it made no progress" in kernel.run("%gpu sleep").stderr
    host.wipe()
    assert kernel.value("x") == 1


@pytest.mark.slow
def test_old_checkpoints_go_but_not_the_last_copy_of_a_variable(laptop, tmp_path):
    (needed := tmp_path / "needed").touch()
    kernel = laptop.attached()
    kernel.run(f"import os\nclass Far:\n    def __reduce__(self): return os.stat, ({str(needed)!r},)\nfar = Far()")
    last_copy = until(lambda: (saved := laptop.session().checkpoint) and "far" in saved.variables and saved.id)
    needed.unlink()
    kernel.fail("os._exit(1)")
    assert "far (from cell 2: FileNotFoundError" in kernel.run("pass").stderr
    for n in range(30):
        kernel.run(f"n{n} = {n}")
        until(lambda: f"n{n}" in laptop.session().checkpoint.variables)  # noqa: B023
    kept = [info["id"] for info in laptop.json("checkpoints")]
    assert last_copy in kept and len(kept) <= 27
    assert len(list(laptop.home.state.glob("sessions/*/checkpoints/manifests/*"))) == len(kept)


@pytest.mark.slow
def test_a_notebooks_usual_first_cell_still_holds_after_attach_and_wake(laptop, host):
    (laptop.folder / "util.py").write_text("class Thing: pass\ndef version(): return 1\n")
    (laptop.folder / "sub").mkdir()
    kernel = laptop.kernel()
    kernel.run(
        "%load_ext autoreload\n%autoreload 2\nimport logging, os, pathlib, util\n"
        "logging.basicConfig(level=logging.INFO, format='log: %(message)s')\n"
        "thing, OUT = util.Thing(), pathlib.Path('out').resolve()"
    )
    assert kernel.run(f"%gpu attach {host.target}").stderr == ""
    kernel.run("config = {'here': os.getcwd()}\nlog = open('log.txt', 'w')\nlog.write('buffered')\n%cd sub\n%gpu sleep")
    host.wipe()
    assert (laptop.folder / "log.txt").read_text() == "buffered"

    assert (
        "log: hello"
        in kernel.run("OUT.mkdir()\nopen(config['here'] + '/made', 'w').close()\nlogging.info('hello')").stderr
    )
    assert (laptop.folder / "out").is_dir() and (laptop.folder / "made").exists()
    (laptop.folder / "util.py").write_text("class Thing: pass\ndef version(): return 2\n")
    assert kernel.value("util.version(), isinstance(thing, util.Thing)") == (2, True)
    kernel.run("%gpu detach")
    assert kernel.value("str(OUT)") == str(laptop.folder / "out")
