"""What the user is told of files: those that cannot be synced, and those that are ahead of the variables."""

import os

from tests.cli.test_run import write_notebook
from tests.support.waiting import gate, mark, until

from .projects import on_box

AHEAD = "ahead of the variables, with changes from after that point: "
APPEND = "n += 1\nwith open('log.txt', 'a') as f: f.write('x')\ndel f\n"


def test_a_file_that_a_full_disk_keeps_out_is_named_with_every_cell(laptop, host):
    host.small_disk(150)
    (laptop.folder / "m.py").write_text("v = 1")
    kernel = laptop.attached(host.target + " --checkpoint off")
    os.mkfifo(laptop.folder / "pipe")
    assert kernel.run("import m").stderr.count("pipe (") == 1
    host.run("cat /dev/zero > ~/filler; true")
    (laptop.folder / "m.py").write_text("v = 2\n" + "#" * 200_000)
    until(lambda: "m.py" in laptop.cli("logs").stdout)
    for _ in range(3):
        cell = kernel.run("print(m.v)")
        assert (cell.stdout, cell.stderr.count("Not synced: m.py (")) == ("1\n", 1) and "pipe" not in cell.stderr

    host.run("rm ~/filler")
    until(lambda: (on_box(laptop, host) / "m.py").read_text().startswith("v = 2"))
    cell = kernel.run("print(m.v)")
    assert cell.stdout == "2\n" and "Not synced" not in cell.stderr


def test_a_file_that_cannot_come_home_is_named_with_every_cell(laptop, host):
    (laptop.folder / "out").write_text("old")
    kernel = laptop.attached(host.target)
    laptop.home.trash.write_text("in the way of the trash")
    for code in ("_ = open('out', 'w').write('new')", "pass", "_ = open('other', 'w').write('fine')", "pass"):
        assert kernel.run(code).stderr.count("Not synced: out (") == 1
    laptop.home.trash.unlink()
    until(lambda: (laptop.folder / "out").read_text() == "new")
    assert kernel.run("pass").stderr == ""


def lose(kernel, host, signals, code):
    """The box goes in the middle of a cell. Returns that cell's error."""
    (signals / "began").unlink(missing_ok=True)
    cell = kernel.start(code + mark(signals / "began") + gate(signals / "never"))
    until((signals / "began").exists)
    host.wipe()
    return kernel.finish(cell).error


def test_a_lost_box_names_the_files_that_are_ahead(laptop, host, signals):
    kernel = laptop.attached(host.target + " --checkpoint off")
    kernel.run("n = 0; _ = open('saved.txt', 'w').write('in the checkpoint')\n%gpu checkpoint")
    for _ in range(3):
        kernel.run(APPEND)
    error = lose(kernel, host, signals, "")
    assert f"{AHEAD}log.txt." in error and "run them again" not in error and "[5] n += 1" in error
    assert kernel.value("n, open('log.txt').read()") == (0, "xxx")

    kernel.run("n = 1")
    error = lose(kernel, host, signals, "")
    assert AHEAD not in error and "run them again" in error

    kernel.run("_ = open('saved.txt', 'a').write('!')\n%gpu checkpoint")
    kernel.run(APPEND)
    laptop.kill_hub()
    kernel.run("_ = open('later.txt', 'w').write('after the restart')")
    assert f"{AHEAD}later.txt, log.txt." in lose(kernel, host, signals, "")


def test_run_names_the_files_that_it_writes_twice_and_a_loop_only_those_since_its_save(laptop, host, signals):
    loop = f"""
from jupyter_gpuext import resumable
for i in resumable(range(3), every=1):
    open(f'item-{{i}}', 'w').close()
    while not os.path.exists(f'{signals}/go-{{i}}'): time.sleep(0.01)
"""
    write_notebook(laptop.folder / "n.ipynb", "import os, time", loop)
    run = laptop.spawn("run", "n.ipynb", "--gpu", *host.target.split())
    for item in range(3):
        until((laptop.folder / f"item-{item}").exists)
        if item < 2:
            (signals / f"go-{item}").touch()
    until(lambda: (laptop.session().checkpoint.loop or "").startswith("item 2"))
    host.wipe()
    (signals / "go-2").touch()
    _, errors = run.communicate(timeout=100)
    assert run.returncode == 0 and f"{AHEAD}item-2." in errors and "adds the same twice" in errors, errors
