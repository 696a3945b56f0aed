"""Which folder is the project, where cells start in it, and what `attach` says of it."""

import json
import subprocess
from collections import Counter

import pytest

from jupyter_gpuext.hub.state.link_speeds import last_speed, note_speed
from jupyter_gpuext.link import upload_meter
from jupyter_gpuext.project import project_of
from jupyter_gpuext.sync.disk.ignore import IgnoreFile
from jupyter_gpuext.sync.scan.folder_size import largest, measure_folder
from tests.support.pair import write


@pytest.mark.parametrize(
    ("marks", "project"),
    [
        ([], "a/b/c"),
        (["a/pyproject.toml", "a/b/pyproject.toml"], "a/b"),
        (["a/.git", "a/b/pyproject.toml"], "a"),
        (["a/gpuext.toml", "a/b/.git"], "a"),
        (["a/.git", "a/b/c/gpuext.toml"], "a/b/c"),
        ([".git", "gpuext.toml", "../.git"], "a/b/c"),
        ([".git", "a/pyproject.toml"], "a"),
    ],
)
def test_the_project_is_the_nearest_marked_folder_below_the_home_folder(tmp_path, marks, project):
    (place := tmp_path / "home/a/b/c").mkdir(parents=True)
    for mark in marks:
        (tmp_path / "home" / mark).touch()
    assert project_of(place, tmp_path / "home") == tmp_path / "home" / project


def test_a_folder_that_everybody_shares_is_no_project(tmp_path):
    write(tmp_path / "shared/gpuext.toml", "")
    (tmp_path / "shared/mine").mkdir()
    (tmp_path / "shared").chmod(0o1777)
    assert project_of(tmp_path / "shared/mine", tmp_path / "home") == tmp_path / "shared/mine"


def test_the_largest_paths_are_as_narrow_as_can_be_and_never_the_notebooks_folder(tmp_path):
    megabytes = {"data/raw/1": 20, "data/raw/2": 20, "data/x": 1, "nb/a": 15, "nb/b": 10, "small": 1}
    for path, size in megabytes.items():
        write(tmp_path / path, "")
        with open(tmp_path / path, "wb") as sparse:
            sparse.truncate(size * 10**6)
    sizes, counts = measure_folder(tmp_path, IgnoreFile(tmp_path))
    assert (sizes[""], counts[""]) == (67 * 10**6, 9)
    assert largest(sizes) == ["data/raw/", "nb/"] and largest(sizes, "nb/") == ["data/raw/", "nb/a", "nb/b"]
    assert largest(Counter()) == []


def test_a_links_speed_leaves_out_the_time_in_which_nothing_was_sent(monkeypatch):
    now, speeds = [0.0], []
    monkeypatch.setattr(upload_meter.time, "monotonic", lambda: now[0])
    meter = upload_meter.UploadMeter(speeds.append)
    with pytest.raises(OSError), meter.sending(10**6):
        now[0] += 60
        raise OSError
    with meter.sending(10**6), meter.sending(10**6):
        now[0] += 2
    now[0] += 100
    with meter.sending(4 * 10**6):
        now[0] += 4
    assert speeds == [10**6]


def test_a_notebook_in_a_subfolder_works_as_on_the_laptop(laptop, host):
    top = laptop.folder
    subprocess.run(["git", "init", "-q", top], check=True)
    files = {"data/x.csv": "1,2", "src/m.py": "v = 3", "notebooks/near.py": "v = 4", "gpuext.toml": 'idle = "7m"'}
    for path, text in files.items():
        write(top / path, text)
    (top / "outputs").mkdir()
    kernel = laptop.kernel(folder=top / "notebooks")
    place = "__import__('os').path.basename(__import__('os').getcwd())"
    plain = kernel.value("[entry for entry in __import__('sys').path if not entry.startswith('/')]")
    said = kernel.run(f"%gpu attach {host.target}").stdout
    assert f"The box gets {top}: " in said and "It sleeps after 7m" in said
    assert kernel.value("[entry for entry in __import__('sys').path if not entry.startswith('/')]") == plain
    kernel.run("import sys; sys.path.append('../src'); import m, near")
    kernel.run("_ = open('../outputs/r.txt', 'w').write(open('../data/x.csv').read() + str(m.v + near.v))")
    assert (top / "outputs/r.txt").read_text() == "1,27"
    assert laptop.cli("shell", "--", "cat", "x.csv", cwd=top / "data").stdout == "1,2"
    kernel.run("%cd ../data\n%gpu sleep")
    host.wipe()
    assert kernel.value(place) == "data"
    kernel.run("%gpu down")
    (top / "notebooks/job.py").write_text("open('ran.txt', 'w').close()")
    laptop.cli("run", "notebooks/job.py", "--gpu", *host.target.split())
    assert (top / "notebooks/ran.txt").exists()


def test_a_terminal_anywhere_in_the_project_finds_its_session(laptop):
    write(laptop.folder / "pyproject.toml", "")
    for folder in (deep := laptop.folder / "a/b", other := laptop.root / "other"):
        folder.mkdir(parents=True)
    first = laptop.json("attach", "local", cwd=deep)["session"]
    laptop.cli("attach", "local", cwd=other)
    assert first["folder"] == str(laptop.folder)
    assert laptop.json("attach", "--idle", "9m", cwd=deep.parent)["session"]["id"] == first["id"]
    assert laptop.json("sync", cwd=deep)["session"]["id"] == first["id"]
    assert "several sessions" in laptop.refused("sync", status=2, cwd=laptop.root)


@pytest.mark.slow
def test_a_session_keeps_its_folder_and_a_kernel_with_no_checkpoint_starts_beside_the_notebook(laptop):
    (inner := laptop.folder / "notebooks").mkdir()
    kernel = laptop.attached("local --checkpoint off", folder=inner)
    write(laptop.folder / "pyproject.toml", "")
    kernel.run("%gpu attach --idle 9m")
    assert laptop.session().folder == str(inner)
    kernel.run("%gpu down")
    kernel.run("%gpu attach local --checkpoint off")
    laptop.kill_box_kernel()
    assert kernel.value("__import__('os').getcwd()") == str(laptop.box_folder() / "notebooks")


def test_a_notebook_in_the_home_folder_is_offered_a_folder_of_its_own(laptop):
    write(laptop.user_home / "taxes.txt", "private")
    kernel = laptop.kernel("try.ipynb", folder=laptop.user_home)
    assert "Add --yes to use it" in kernel.fail("%gpu attach local", allow_stdin=False).error
    assert not laptop.boxes() and not (laptop.user_home / "try-files").exists()
    kernel.run("%gpu attach local --yes")
    assert kernel.value("(open('made.txt', 'w').close(), __import__('os').listdir())[1]") == ["made.txt"]
    assert (laptop.user_home / "try-files/made.txt").exists()


def test_a_large_upload_is_described_and_its_largest_path_can_be_left_out(laptop):
    write(laptop.folder / "data/labels.csv", "a")
    with open(laptop.folder / "data/set.bin", "wb") as sparse:
        sparse.truncate(50_000_000_000)
    laptop.home.create()
    note_speed(laptop.home, "local", 5e6)
    assert last_speed(laptop.home, "A100") is None
    kernel = laptop.kernel()
    assert "--yes" in kernel.fail("%gpu attach local", allow_stdin=False).error
    cell = kernel.start("%gpu attach local")
    kernel.wait(lambda: cell.questions)
    question = cell.questions[0]["prompt"]
    assert "data/set.bin (50.0 GB)" in question and "about 2h46m at the link's last 5.0 MB/s" in question
    kernel.client.input("n")
    kernel.wait(lambda: cell.questions[1:])
    assert "Leave out data/set.bin" in cell.questions[1]["prompt"] and not laptop.boxes()
    kernel.client.input("y")
    assert kernel.finish(cell).status == "ok" and kernel.value("__import__('os').listdir('data')") == ["labels.csv"]


@pytest.mark.slow
def test_an_editable_package_beside_the_notebooks_is_installed(laptop, host):
    write(laptop.folder / "pyproject.toml", "")
    write(laptop.folder / "src/beside/__init__.py", "")
    site = laptop.root / "site"
    write(site / "beside.pth", str(laptop.folder / "src"))
    write(site / "beside-1.dist-info/METADATA", "Name: beside\nVersion: 1\n")
    write(site / "beside-1.dist-info/RECORD", "beside.pth,,\n")
    origin = {"url": laptop.folder.as_uri(), "dir_info": {"editable": True}}
    write(site / "beside-1.dist-info/direct_url.json", json.dumps(origin))
    (laptop.folder / "notebooks").mkdir()
    kernel = laptop.attached(host.target, folder=laptop.folder / "notebooks", PYTHONPATH=str(site))
    assert kernel.value("__import__('beside').__file__") == str(laptop.box_folder() / "src/beside/__init__.py")
