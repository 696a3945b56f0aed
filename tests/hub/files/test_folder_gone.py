"""Without its folder a session still saves its work and releases its box, and takes the folder that it is given."""

import os
import shutil

from tests.support.clouds import Stock
from tests.support.waiting import gate, mark, until

from .projects import DATA_BYTES, MADE, move, names, on_box, rescued, started

NEXT_STEP = "attach --folder NEW"


def deleted_during_a_cell(laptop, kernel, signals):
    work = "x = 2; open('made.txt', 'w').write('second'); open('late.txt', 'w').write('late'); open('a.tmp', 'w')"
    cell = kernel.start(mark(signals / "began") + gate(signals / "go") + work)
    until((signals / "began").exists)
    shutil.rmtree(laptop.folder)
    old, laptop.folder = laptop.folder, laptop.user_home
    (signals / "go").touch()
    assert kernel.finish(cell).status == "ok"
    return old, cell


def test_a_deleted_folder_costs_no_work_and_keeps_no_box(laptop, host, signals):
    kernel = started(laptop, host.target)
    sent = host.link.bytes_passed
    old, cell = deleted_during_a_cell(laptop, kernel, signals)
    old.mkdir()  # which may get the same inode
    (old / "unrelated.txt").write_text("not the project")
    assert str(rescued(laptop)) in cell.stderr and str(rescued(laptop)) in laptop.session().problem
    assert NEXT_STEP in kernel.fail("x = 3").error and NEXT_STEP in kernel.fail("%gpu attach").error
    kernel.run("%gpu set --idle 1h")
    kernel.run("%gpu checkpoint")
    assert names(rescued(laptop)) == {"made.txt", "late.txt", ".gpuignore"}
    assert host.link.bytes_passed - sent < DATA_BYTES / 2

    assert str(rescued(laptop)) in laptop.cli("down").stderr
    assert names(rescued(laptop)) == MADE | {"late.txt"} and names(old) == {"unrelated.txt"}
    assert not host.folders()

    new = laptop.folder = laptop.root / "new"
    new.mkdir()
    (new / "m.py").write_text("v = 'mine'")
    kernel.run(f"%gpu attach --resume --folder {new} --name notebook")
    assert kernel.value("x, open('made.txt').read(), open('m.py').read()") == (2, "second", "v = 'mine'")
    assert names(new) == MADE | {"late.txt", "m.conflict-rescued.py"}


def test_an_old_copy_that_is_named_does_not_undo_the_work_of_the_box(laptop, host, signals):
    kernel = started(laptop, host.target)
    box, backup = laptop.session().box_id, shutil.copytree(laptop.folder, laptop.root / "backup")
    (laptop.folder / "newer.txt").write_text("saved since")
    kernel.run("_ = open('result.txt', 'w').write('made since'), open('notes.txt', 'w').write('changed since')")
    deleted_during_a_cell(laptop, kernel, signals)
    (backup / "touched").touch()
    assert "There is no folder" in kernel.fail("%gpu attach --folder /absent").error
    kernel.run(f"%gpu attach --folder {backup}")
    assert kernel.value("x") == 2
    laptop.cli("sync")
    info, copy = laptop.session(), f"notes.conflict-{box}.txt"
    assert (info.box_id, info.notebook, info.problem) == (box, str(backup / "notebook.ipynb"), None)
    assert names(backup) == MADE | {"newer.txt", "result.txt", "late.txt", "touched", copy}
    assert ((backup / "made.txt").read_text(), (backup / copy).read_text()) == ("second", "changed since")


def test_a_terminal_names_the_new_place_and_a_notebook_detaches_without_one(laptop):
    kernel = started(laptop, "local")
    box, new = laptop.session().box_id, laptop.root / "new"
    shutil.rmtree(laptop.folder)
    new.mkdir()
    laptop.folder = laptop.user_home
    assert NEXT_STEP in laptop.refused("sync")
    laptop.cli("attach", "--folder", new)
    laptop.cli("sync")
    assert (laptop.session().box_id, laptop.session().folder) == (box, str(new))
    assert kernel.value("x, open('m.py').read()") == (1, "v = 1") == (1, (new / "m.py").read_text())
    assert names(new) == MADE - {"notebook.ipynb"} | {f"notebook.conflict-{box}.ipynb"}  # which no box may write

    shutil.rmtree(new)
    assert "The box's files are saved in" in kernel.run("%gpu detach").stderr
    assert kernel.value("x") == 1 and not laptop.boxes()


def test_a_folder_in_the_trash_is_gone_until_it_is_put_back(renter, clouds):
    clouds["vast"].stock(Stock("L4", "0.10"))
    kernel = started(renter, "L4 --yes")
    home = renter.folder
    move(renter, renter.user_home / ".local/share/Trash/files/project")
    assert NEXT_STEP in kernel.fail("pass").error
    renter.cli("set", "--idle", "1s")
    renter.reaches("asleep")
    assert names(rescued(renter)) == MADE
    assert NEXT_STEP in kernel.fail("pass").error and NEXT_STEP in renter.refused("wake")
    assert (renter.session().state, renter.session().stopped) == ("asleep", [])

    renter.cli("set", "--idle", "1h")
    (move(renter, home) / "notes.txt").unlink()
    assert kernel.value("x, os.path.exists('notes.txt')") == (1, False) and names(home) == MADE - {"notes.txt"}


def test_a_folder_that_comes_back_gets_what_the_box_made_meanwhile(laptop, host, signals):
    kernel = started(laptop, host.target)
    home, away = laptop.folder, laptop.user_home / ".Trash/project"
    cell = kernel.start(mark(signals / "began") + gate(signals / "go") + "_ = open('made.txt', 'w').write('second')")
    until((signals / "began").exists)
    move(laptop, away)
    (signals / "go").touch()
    kernel.finish(cell)
    laptop.kill_hub()
    laptop.cli("sleep")
    assert (away / "made.txt").read_text() == "first"
    move(laptop, home)
    assert kernel.value("open('made.txt').read()") == "second" == (home / "made.txt").read_text()
    assert names(home) == names(on_box(laptop, host)) == MADE

    laptop.cli("sleep")
    shutil.rmtree(laptop.home.rescued)
    shutil.rmtree(home)
    assert "The box's files are saved in" in laptop.cli("down", cwd=laptop.user_home).stderr
    assert names(rescued(laptop)) == MADE and not host.folders()


def test_rescued_files_do_not_undo_what_the_box_has_sent_since(laptop, host, signals):
    kernel = started(laptop, host.target + " --checkpoint off")
    home, write = laptop.folder, "open('made.txt', 'w').write({!r})\n".format
    steps = mark(signals / "began"), gate(signals / "gone"), write("second"), gate(signals / "back"), write("third")
    cell = kernel.start("".join(steps) + gate(signals / "never"))
    until((signals / "began").exists)
    move(laptop, laptop.user_home / ".Trash/project")
    until(lambda: laptop.session().problem)
    (signals / "gone").touch()
    until(lambda: (rescued(laptop) / "made.txt").exists() and (rescued(laptop) / "made.txt").read_text() == "second")
    move(laptop, home)
    until(lambda: (home / "made.txt").read_text() == "second")
    (signals / "back").touch()
    until(lambda: (home / "made.txt").read_text() == "third")
    host.wipe()
    kernel.finish(cell)
    assert kernel.value("open('made.txt').read()") == "third"


def test_a_workers_files_are_rescued_too(laptop):
    kernel = started(laptop, "local --nodes 2")
    (worker,) = laptop.home.state.glob("providers/local/*-node1/work/project")
    (worker / "early").write_text("made")
    until((laptop.folder / "early").exists)
    kernel.run("pass")
    home = laptop.folder
    move(laptop, laptop.user_home / ".Trash/project")
    until(lambda: laptop.session().problem)
    (worker / "late").write_text("made")
    (worker / "notes.txt").write_text("changed")
    laptop.cli("down", cwd=laptop.user_home)
    assert names(rescued(laptop)) == MADE | {"early", "late"} and not laptop.boxes()
    move(laptop, home)
    kernel.run("%gpu attach --resume")
    assert names(home) == MADE | {"early", "late"} and (home / "notes.txt").read_text() == "changed"
    laptop.cli("down")


def test_files_that_came_from_the_laptop_keep_a_box_only_for_so_long(laptop, host, signals):
    laptop.start_hub({"jupyter_gpuext.hub.files.box_files.REST_S": 2})
    (laptop.folder / "large").write_bytes(os.urandom(10 * DATA_BYTES))
    kernel = started(laptop, host.target)
    host.link.bytes_per_s = DATA_BYTES // 3
    deleted_during_a_cell(laptop, kernel, signals)
    refusal = laptop.cli("down", status=1).stderr
    assert "large" in refusal and "The box was kept" in refusal
    said = laptop.cli("sleep").stderr
    assert laptop.session().state == "asleep" and "Not saved there" in said and "large" in said
    assert "large" not in names(rescued(laptop)) and (rescued(laptop) / "made.txt").read_text() == "second"
