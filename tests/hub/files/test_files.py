"""The folder follows the cells."""

import os

import pytest

from tests.support.clouds import Stock
from tests.support.waiting import gate, until


@pytest.mark.slow
@pytest.mark.timeout(900)
def test_a_cell_sees_what_was_just_saved_and_its_files_are_home_when_it_ends(laptop, host):
    kernel = laptop.attached(host.target)
    for size, rounds in (("small", 100), ("large", 900)):
        for n in range(rounds):
            saved = laptop.folder / ("in.tmp" if n % 2 else "in.txt")
            saved.write_text(f"{size}{n:03}")
            saved.replace(laptop.folder / "in.txt")
            assert kernel.value("open('in.txt').read()") == f"{size}{n:03}"
            if n % 20 == 0:
                kernel.run("open('out.txt', 'w').write(open('in.txt').read())")
                assert (laptop.folder / "out.txt").read_text() == f"{size}{n:03}"
        for n in range(400):  # from here on the watcher answers, and not a scan
            (laptop.folder / f"filler{n}").touch()


def test_a_module_replaced_by_an_older_one_of_the_same_size(laptop, host):
    module = laptop.folder / "m.py"
    module.write_text("value = 1\n")
    kernel = laptop.attached(host.target)
    kernel.run("import importlib, m")
    module.write_text("value = 2\n")
    os.utime(module, (1e9, 1e9))
    assert kernel.value("importlib.reload(m).value") == 2
    assert not (laptop.folder / "__pycache__").exists()


@pytest.mark.slow
def test_files_move_both_ways_during_a_cell_and_a_conflict_keeps_both(laptop, host, signals):
    (laptop.folder / "notes.txt").write_text("start")
    kernel = laptop.attached(host.target)
    info, there = laptop.session(), host.path(laptop.box_folder())
    cell = kernel.start("open('early.txt', 'w').write('box')\n" + gate(signals / "go"))
    (laptop.folder / "late.txt").write_text("laptop")
    until(lambda: (laptop.folder / "early.txt").exists() and (there / "late.txt").exists())

    host.link.cut(refuse=True)
    laptop.reaches("reconnecting")
    (laptop.folder / "notes.txt").write_text("mine")
    (there / "notes.txt").write_text("theirs")
    host.link.restore()
    (signals / "go").touch()
    copy = f"notes.conflict-{info.box_id}.txt"
    kernel.finish(cell)
    assert copy in cell.stderr + kernel.run("pass").stderr
    assert laptop.json("sync")["conflicts"] == [copy]
    for side in (laptop.folder, there):
        assert ((side / "notes.txt").read_text(), (side / copy).read_text()) == ("mine", "theirs")


@pytest.mark.slow
def test_large_and_many_files_are_home_before_the_box_goes(laptop, host):
    kernel = laptop.attached(host.target)
    kernel.run(
        "import os, pathlib\npathlib.Path('weights.bin').write_bytes(bytes(range(256)) * 160_000)\nos.mkdir('many')\n"
        "for n in range(20_000): pathlib.Path(f'many/{n}').write_text(str(n))"
    )
    assert len(os.listdir(laptop.folder / "many")) == 20_000
    kernel.run("%gpu down")
    assert (laptop.folder / "weights.bin").read_bytes() == bytes(range(256)) * 160_000
    assert sorted(os.listdir(laptop.folder)) == ["many", "notebook.ipynb", "weights.bin"]


def test_a_box_with_the_only_copy_of_a_file_is_kept_until_the_user_agrees(clouds, renter):
    clouds["shadeform"].stock(Stock("L4", "0.40"))  # whose boxes cannot stop
    kernel = renter.attached("L4 --yes")
    os.mkfifo(renter.folder / "result.txt")
    assert "result.txt" in kernel.run("open('result.txt', 'w').write('work')").stderr
    assert "result.txt" in " ".join(renter.session().at_risk)
    assert "exist only on the box" in renter.refused_after_warnings("down")
    renter.cli("set", "--idle", "1s")
    until(lambda: "Cannot sleep" in (renter.session().problem or ""))

    (renter.folder / "result.txt").unlink()
    renter.cli("down")
    assert (renter.folder / "result.txt").read_text() == "work"


@pytest.mark.slow
def test_a_large_first_upload_needs_consent(laptop):
    with open(laptop.folder / "dataset.bin", "wb") as sparse:
        sparse.truncate(50_000_000_000)
    kernel = laptop.kernel()
    cell = kernel.start("%gpu attach local")
    kernel.wait(lambda: cell.questions)
    assert "dataset.bin (50.0 GB)" in cell.questions[0]["prompt"] and not laptop.boxes()
    kernel.client.input("n")
    kernel.wait(lambda: cell.questions[1:])
    kernel.client.input("n")
    assert ".gpuignore" in kernel.finish(cell).error
    assert "--yes" in kernel.fail("%gpu attach local", allow_stdin=False).error and not laptop.boxes()
    (laptop.folder / ".gpuignore").write_text("*.bin\n")
    assert kernel.run("%gpu attach local\nimport os; os.path.exists('dataset.bin')").result == "False"


@pytest.mark.slow
def test_our_own_state_inside_the_folder_stays_home(laptop):
    (laptop.root / "work").mkdir()
    state = laptop.root / "work" / "state"
    laptop.cli("attach", "local", cwd=laptop.root / "work", GPUEXT_HOME=str(state))
    (box,) = state.glob("providers/local/*/work/work")
    assert list(box.iterdir()) == []


@pytest.mark.slow
def test_a_clean_up_on_a_sleeping_host_deletes_nothing_at_home(laptop, host):
    (laptop.folder / "data.csv").write_text("precious")
    kernel = laptop.attached(host.target)
    there = host.path(laptop.box_folder())
    kernel.run("%gpu sleep")
    (there / "data.csv").unlink()
    assert kernel.value("open('data.csv').read()") == (laptop.folder / "data.csv").read_text() == "precious"


@pytest.mark.slow
def test_a_cell_waits_for_files_that_the_background_has_begun_to_fetch(laptop, host, signals):
    host.link.round_trip_s = 0.1
    kernel = laptop.attached(host.target)
    cell = kernel.start(
        "import os, pathlib\npathlib.Path('out.bin').write_bytes(os.urandom(15_000_000))\n" + gate(signals / "begun")
    )
    until(lambda: [*laptop.folder.glob(".gpuext-*/*"), *laptop.folder.glob("out.bin")])
    (signals / "begun").touch()
    assert kernel.finish(cell).status == "ok"
    assert (laptop.folder / "out.bin").stat().st_size == 15_000_000


@pytest.mark.slow
def test_an_interrupt_stops_the_wait_for_a_finished_cells_files(laptop, host):
    host.link.round_trip_s = 0.1
    kernel = laptop.attached(host.target)
    host.link.bytes_per_s = 300_000
    cell = kernel.start("import os, pathlib\npathlib.Path('out.bin').write_bytes(os.urandom(15_000_000))")
    until(lambda: list(laptop.folder.glob(".gpuext-*/*")))
    laptop.reaches("ready")
    host.link.cut(refuse=True)
    laptop.reaches("reconnecting")
    kernel.interrupt()
    assert "not home yet" in kernel.finish(cell).stderr and cell.status == "ok"
    host.link.bytes_per_s = None
    host.link.restore()
    until((laptop.folder / "out.bin").exists)
