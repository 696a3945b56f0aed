"""A project folder that is renamed or moved is followed."""

import json
import os
import shutil
import sqlite3
from pathlib import Path

import jupyter_gpuext
from tests.cli.test_run import write_notebook
from tests.support.waiting import gate, mark, until

from .projects import DATA_BYTES, MADE, move, names, on_box, started

FOLLOWED = "folder is now"


def test_a_rename_is_followed_awake_during_a_cell_and_asleep(laptop, host, signals):
    laptop.folder = laptop.root / "work/project"
    laptop.folder.mkdir(parents=True)
    kernel = started(laptop, host.target)
    box, sent, old = laptop.session().box_id, host.link.bytes_passed, laptop.folder

    new = move(laptop, old.with_name("renamed"))
    old.mkdir()
    (old / "notebook.ipynb").write_text("{}")
    (old / "unrelated.txt").write_text("not the project")
    (new / "m.py").write_text("v = 2")
    (new / "notes.txt").unlink()
    cell = kernel.run("print(open('m.py').read(), os.path.exists('notes.txt'))")
    assert cell.stdout == "v = 2 False\n" and cell.stderr.count(f"{FOLLOWED} {new}") == 1
    assert kernel.run("pass").stderr == ""
    kernel.run("%gpu attach")
    info = laptop.session()
    assert (info.folder, info.notebook, info.box_id) == (str(new), str(new / "notebook.ipynb"), box)
    assert "old.txt" in laptop.cli("trash").stdout and names(old) == {"notebook.ipynb", "unrelated.txt"}
    kernel.run("_ = open('notebook.ipynb', 'w').write('from the box')")
    assert (new / "notebook.ipynb").read_text() == "{}"
    next(new.glob("notebook.conflict-*")).unlink()

    writing = f"while not os.path.exists({str(signals / 'stop')!r}):\n    with open('log', 'a') as f: f.write('x')"
    cell = kernel.start(f"import time\n{writing}\n    time.sleep(0.01)")
    until((new / "log").exists)
    (laptop.root / "work").rename(laptop.root / "job")  # which sends no event
    new = laptop.folder = laptop.root / "job/renamed"
    size = (on_box(laptop, host) / "log").stat().st_size
    until(lambda: (new / "log").stat().st_size > size)
    (signals / "stop").touch()
    assert kernel.finish(cell).status == "ok" and cell.stderr.count(FOLLOWED) == 1
    assert (new / "log").read_text() == (on_box(laptop, host) / "log").read_text()
    assert host.link.bytes_passed - sent < DATA_BYTES / 2

    laptop.cli("sleep")
    kernel.close()
    laptop.cli("hub", "stop")
    new = move(laptop, laptop.root / "archive/2026/final")
    (new / "made.txt").unlink()
    (new / "m.py").write_text("v = 3")
    assert laptop.json("status", cwd=laptop.user_home)[0]["folder"] == str(new)  # by a search
    sent, kernel = host.link.bytes_passed, laptop.attached("--resume")
    assert kernel.value("x, open('m.py').read()") == (1, "v = 3") and laptop.session().box_id == box
    assert names(new) == names(on_box(laptop, host)) == MADE - {"notes.txt", "made.txt"} | {"log"}
    assert host.link.bytes_passed - sent < DATA_BYTES / 2


def test_a_copy_is_the_project_only_once_the_original_has_gone(laptop, host, other_disk):
    earlier = laptop.root / "another checkout"
    kernel = started(laptop, host.target)
    box, sent, old = laptop.session().box_id, host.link.bytes_passed, laptop.folder
    shutil.copytree(old, earlier)
    assert laptop.json("status", cwd=earlier)[0]["folder"] == str(old)

    backup = old.rename(old.with_name("backup"))
    until(lambda: laptop.session().folder == str(backup))
    shutil.copytree(backup, old, ignore=shutil.ignore_patterns(".gpuext-*"))  # the sync's probes come and go
    assert kernel.run("_ = open('made.txt', 'w').write('second')") and laptop.session().folder == str(old)
    assert ((old / "made.txt").read_text(), (backup / "made.txt").read_text()) == ("second", "first")

    for number in range(300):
        (old / f"data/{number}").write_text("a part")
    laptop.cli("sync")
    new = laptop.folder = other_disk / "project"
    shutil.move(old, new)
    assert laptop.json("status", cwd=earlier)[0]["folder"] == str(old)
    assert len(names(on_box(laptop, host))) == len(MADE) + 300
    (new / "m.py").write_text("v = 2")
    (new / "notes.txt").unlink()
    (new / "made.txt").unlink()
    assert f"{FOLLOWED} {new}" in laptop.cli("sync").stderr
    assert kernel.value("open('m.py').read()") == "v = 2"
    kept = MADE - {"notes.txt", "made.txt"} | {f"data/{n}" for n in range(300)}
    assert names(new) == names(on_box(laptop, host)) == kept
    assert laptop.session().box_id == box and host.link.bytes_passed - sent < DATA_BYTES / 2


def test_a_restored_backup_takes_no_newer_work_from_the_box(laptop, host):
    kernel = started(laptop, host.target)
    home, backup = laptop.folder, shutil.copytree(laptop.folder, laptop.root / "backup")
    (home / "newer.txt").write_text("saved since")
    (home / "m.py").write_text("v = 'saved since'")
    laptop.cli("sleep")
    shutil.rmtree(home)
    shutil.copytree(backup, home)
    (home / ".ipynb_checkpoints").mkdir()
    (home / "m.py").write_text("v = 'an edit of the old one'")
    assert kernel.value("open('newer.txt').read()") == "saved since"
    laptop.cli("sync")
    copy = f"m.conflict-{laptop.session().box_id}.py"
    assert names(home) == MADE | {"newer.txt", copy} and (home / copy).read_text() == "v = 'saved since'"

    backup = shutil.copytree(home, laptop.root / "later backup")
    (download := laptop.root / "download").write_text("with its server's time")
    os.utime(download, (10**9, 10**9))
    download.rename(home / "download")
    laptop.cli("sleep")
    shutil.rmtree(home)
    os.utime(shutil.copytree(backup, home))
    assert kernel.value("open('download').read()") == "with its server's time"


def test_each_session_of_a_folder_follows_it_with_its_workers_and_its_output(laptop, signals):
    write_notebook(laptop.folder / "n.ipynb", mark(signals / "began") + gate(signals / "go") + "print('done')")
    kernel = laptop.attached("local --nodes 2")
    laptop.cli("run", "n.ipynb", "--gpu", "local", "--detach")
    until((signals / "began").exists)
    new = move(laptop, laptop.root / "renamed")
    (signals / "go").touch()
    assert "done" in until(lambda: (new / "n.out.ipynb").exists() and (new / "n.out.ipynb").read_text())

    (worker,) = laptop.home.state.glob("providers/local/*-node1/work/project")
    (worker / "from-worker").write_text("made")
    (new / "from-laptop").write_text("saved")
    assert kernel.run("pass").stderr.count(FOLLOWED) == 1
    assert (worker / "from-laptop").exists()
    until((new / "from-worker").exists)


def test_a_hub_that_runs_from_the_projects_own_environment_can_still_start_a_box(laptop, host):
    packages = laptop.folder / ".venv/site-packages"
    shutil.copytree(Path(jupyter_gpuext.__file__).parent, packages / "jupyter_gpuext")
    laptop.cli("attach", "local", PYTHONPATH=str(packages))
    hub = laptop.hub
    move(laptop, laptop.root / "renamed")
    laptop.cli("attach", *host.target.split())
    assert (laptop.session().state, laptop.session().provider, laptop.hub) == ("ready", "ssh", hub)


def test_a_session_of_the_released_version_is_followed_from_its_new_place(laptop, host):
    started(laptop, host.target).close()
    laptop.cli("sleep")
    laptop.cli("hub", "stop")
    with sqlite3.connect(laptop.home.ledger) as ledger:
        record = json.loads(ledger.execute("SELECT record FROM sessions").fetchone()[0])
        del record["folder_mark"], record["folder_is_missing"], record["rescue"], record["setup"]["first_folder"]
        ledger.execute("UPDATE sessions SET record = ?", [json.dumps(record)])
    ledger.close()
    new = move(laptop, laptop.root / "renamed")
    (new / "notes.txt").unlink()
    assert laptop.attached("--resume").value("x") == 1
    assert names(new) == names(on_box(laptop, host)) == MADE - {"notes.txt"}

    laptop.cli("down")
    new = move(laptop, laptop.root / "again")
    assert laptop.attached("--resume").value("x") == 1 and "old.txt" in laptop.cli("trash").stdout
