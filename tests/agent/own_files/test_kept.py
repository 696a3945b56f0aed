"""What cells and shells write outside the project, or to ignored paths, on boxes that share nothing with the laptop."""

import os

import pytest

from jupyter_gpuext.model.api import FilesRequest, LoginRequest
from tests.support.clouds import Stock
from tests.support.waiting import gate, mark, until

TOKEN = "hf_the_token_that_a_cell_wrote"
#: It spells the token backwards, as a checkpoint holds the text of a cell that defines a function.
WRITE = f"""
import os, sqlite3, sys
from pathlib import Path
def write(path, data):
    Path(path).expanduser().parent.mkdir(parents=True, exist_ok=True)
    Path(path).expanduser().write_bytes(data.encode() if isinstance(data, str) else data)
write('~/models/best.pt', bytes(range(256)) * 5000)
write('/tmp/run/log', 'step 1')
write('best.ckpt', 'ignored')
write('../../results/far.txt', 'far')
write('/content/lib/helper.py', 'class Thing: size = 7')
write('/content/old/deep/moved.txt', 'moved')
write('/content/doomed.txt', 'doomed')
write('/content/odd \\udcff\\nname', 'odd')
write('~/.cache/pip/wheel', 'fetched again')
write('~/.cache/mine/run.pt', 'no cache')
write('~/.netrc', 'machine h password ' + {TOKEN[::-1]!r}[::-1])
write('~/.cache/huggingface/token', {TOKEN[::-1]!r}[::-1])
os.mkdir('/content/empty')
os.symlink('/content/lib', 'lib')
os.symlink(Path('~/models/best.pt').expanduser(), '/content/latest')
os.chmod('/tmp/run/log', 0o751)
os.utime('/tmp/run/log', (1e9, 1e9))
db = sqlite3.connect('/content/runs.db', isolation_level=None)
db.executescript('pragma journal_mode=wal; create table t(x); insert into t values (1), (2)')
sys.path.append('/content/lib')
import helper
thing = helper.Thing()
"""
CLONE = """
!git config --global user.name a && git config --global user.email a@b
!git init -q /tmp/origin && git -C /tmp/origin commit -q --allow-empty -m first
!git clone -q /tmp/origin tool && cd tool && echo 1 > a && git add a && git commit -qm mine
"""


def read(kernel, path):
    return kernel.value(f"open(__import__('os').path.expanduser({path!r})).read()")


def exists(kernel, path):
    return kernel.value(f"__import__('os').path.lexists(__import__('os').path.expanduser({path!r}))")


def listed(laptop):
    outcome = laptop.client.act(laptop.session().id, "files", FilesRequest(), lambda event: None)
    return {one.path: one.not_kept for one in outcome.files}


def test_they_are_in_place_on_a_wiped_box_and_come_to_the_laptop_only_when_fetched(laptop, host, signals):
    (laptop.folder / ".gpuignore").write_text("*.ckpt\n")
    kernel = laptop.attached(host.target)
    kernel.run(WRITE)
    kernel.run(CLONE)
    assert "/content/runs.db" in listed(laptop)
    host.run("echo theirs > /tmp/between-cells")
    assert "/tmp/between-cells" not in listed(laptop)
    cell = kernel.start(mark(signals / "in") + gate(signals / "go"))
    until((signals / "in").exists)
    host.run("(exec 3>/tmp/held; echo theirs >&3; exec sleep 600) >/dev/null 2>&1 & until [ -s /tmp/held ]; do :; done")
    (signals / "go").touch()
    kernel.finish(cell)
    kernel.run("os.rename('/content/old', '/content/new'); os.remove('/content/doomed.txt')\n%cd /tmp/run")
    laptop.cli("shell", "--", "echo shell > /tmp/from-shell")
    laptop.cli("sleep")
    assert laptop.session().at_risk == []
    assert "Not put back" not in kernel.run("pass").stderr  # on the same disk, where the database has its log
    laptop.cli("sleep")
    assert not laptop.state_files_holding(TOKEN.encode())
    assert not (laptop.folder / "best.ckpt").exists() and not (laptop.folder / "tool/.git").exists()

    host.wipe()
    host.run("echo theirs > /tmp/from-shell")
    assert "Not put back: /tmp/from-shell" in kernel.run("assert thing.size == 7").stderr
    assert read(kernel, "/tmp/from-shell") == "theirs\n"
    assert kernel.value("os.getcwd()") == "/tmp/run"
    assert kernel.value("open('/content/latest', 'rb').read() == bytes(range(256)) * 5000")
    assert kernel.value("(os.stat('log').st_mode & 0o777, os.stat('log').st_mtime)") == (0o751, 1e9)
    assert kernel.value("sorted(set(os.listdir('/content')))") == [
        *("empty", "latest", "lib", "new", "odd \udcff\nname", "runs.db")
    ]
    assert kernel.value("sqlite3.connect('/content/runs.db').execute('select sum(x) from t').fetchone()") == (3,)
    project = laptop.box_folder()
    contents = {"log": "step 1", "/content/new/deep/moved.txt": "moved", f"{project}/best.ckpt": "ignored"}
    contents[f"{project}/../../results/far.txt"] = "far"
    contents |= {"~/.cache/mine/run.pt": "no cache", "~/.cache/huggingface/token": TOKEN}
    assert {path: read(kernel, path) for path in contents} == contents
    assert "Thing" in read(kernel, f"{project}/lib/helper.py")
    assert TOKEN in read(kernel, "~/.netrc")
    assert not any(exists(kernel, path) for path in ("~/.cache/pip", "/tmp/between-cells", "/tmp/held"))
    git = kernel.run(f"!cd {project}/tool && git log --format=%s && git remote get-url origin && git status -s")
    assert git.stdout.split() == ["mine", "first", "/tmp/origin"]

    before = laptop.json("checkpoint")["checkpoint"]["id"]
    kernel.run("write('/tmp/run/log', 'step 2'); write('/tmp/run/newer', 'stays'); os.remove('/content/latest')")
    laptop.cli("restore", before)
    assert [read(kernel, "log"), read(kernel, "newer"), exists(kernel, "/content/latest")] == ["step 1", "stays", True]

    assert "~/models/best.pt" in kernel.run("%gpu files").stdout
    assert "`files` lists it" in kernel.run("%gpu detach").stdout
    assert kernel.value("__import__('os').getcwd()") == str(laptop.folder)
    assert {"best.ckpt", "tool/.git/HEAD"} <= {one["path"] for one in laptop.json("files")["files"]}
    laptop.cli("files", "--get", laptop.user_home / "models/best.pt", "/tmp/run", "../../results", "--to", "got")
    assert (laptop.folder / "got/results/far.txt").read_text() == "far"
    assert (laptop.folder / "got/best.pt").read_bytes() == bytes(range(256)) * 5000
    assert sorted(os.listdir(laptop.folder / "got/run")) == ["log", "newer"]
    assert "is taken" in laptop.refused("files", "--get", "/tmp/run", "--to", "got")
    assert "credentials" in laptop.refused("files", "--get", "~/.netrc")
    assert "has no" in laptop.refused("files", "--get", "/tmp/rn")


def test_a_shells_files_are_saved_though_no_cell_has_run_and_those_of_the_machine_are_named(laptop, host):
    host.run("mkdir -p /var/lib/service /var/log /var/cache /run")
    laptop.cli("attach", *host.target.split())
    script = "mkdir /var/lib/db; for f in /tmp/kept /etc/a.conf /dev/shm/b /var/lib/db/c /var/lib/service/d"
    script += " /var/log/wtmp /dev/shm/torch_1 /run/e /var/cache/f; do echo 1 > $f; done"
    said = laptop.cli("shell", "--", script).stderr  # the warning comes with this command, or with a later one
    until(lambda: laptop.session().checkpoint)
    names = ["/dev/shm/b", "/etc/a.conf", "/run/e", "/var/cache/f", "/var/lib/db"]
    assert list(listed(laptop)) == ["/tmp/kept"]
    assert f"files that end with {laptop.session().box_id}: {', '.join(names)}" in laptop.session().at_risk
    site = "$(python -c 'import site; print(site.getsitepackages()[0])')"
    record = "mkdir a-1.dist-info && echo m.py,sha256=old,1 > a-1.dist-info/RECORD && touch -d @1 a-1.dist-info/RECORD"
    said += laptop.cli("shell", "--", f"cd {site} && {record} && echo edited > m.py").stderr + laptop.cli("down").stderr
    assert "the next box will lack" in said and all(name in said for name in [*names, "site-packages/m.py"])


@pytest.fixture
def vm(clouds, renter):
    """A rented machine with sudo, whose stop keeps only our own folder."""
    clouds["lambda"].stock(Stock("H100", "2.50"))
    renter.cli("hub", "start")
    request = LoginRequest(renter.env, clouds["lambda"].key, share_key=True)
    renter.client.login("lambda", request, lambda event: None)
    return "H100 --provider lambda --yes"


def test_a_rented_box_makes_again_what_set_up_made_and_keeps_its_disk_for_what_is_too_large(renter, clouds, vm):
    script = "mkdir ~/made && echo $RANDOM$RANDOM > ~/made/stamp && touch ~/made/doomed"
    kernel = renter.attached(f"{vm} --keep-files 0.001GB --setup '{script}'")
    kernel.run("%%gpu setup\nimport os\nos.mkdir('/tmp/data')\nopen('/tmp/data/big', 'wb').write(bytes(2_000_000))")
    kernel.run("!sudo mkdir /workspace && echo a | sudo tee /workspace/a ~/made/out /tmp/data/out; rm ~/made/doomed")
    fetch = "{0} = os.path.expanduser('~/.cache/kagglehub/{0}'); os.makedirs({0})"
    kernel.run(f"%%gpu setup\n{fetch.format('again')}")
    held = f"class Images: pass\nimages = Images(); {fetch.format('root')}; images.root = root; del root"
    said = kernel.run(f"{fetch.format('once')}\n{held}").stderr
    said += kernel.run("%gpu checkpoint").stderr + kernel.run("pass").stderr
    assert "images (from cell" in said and "kagglehub/root is in a cache" in said
    assert "kagglehub/once is in a cache, which the next box lacks" in said and "kagglehub/again" not in said
    stamp = read(kernel, "~/made/stamp")
    assert listed(renter) == dict.fromkeys(["/workspace", "/workspace/a", "~/made/out", "/tmp/data/out"])
    renter.cli("sleep")
    assert not clouds["lambda"].live()

    said = kernel.run("images").stderr
    assert "failed" not in said and "not on this machine: images (" in said and "kagglehub/again" not in said
    assert [read(kernel, path) for path in ("/workspace/a", "~/made/out", "/tmp/data/out")] == ["a\n"] * 3
    assert read(kernel, "~/made/stamp") != stamp and not exists(kernel, "~/made/doomed")

    kernel.run("open('/workspace/huge', 'wb').write(b'x' * 2_000_000); open('/workspace/b', 'w').write('b')")
    until(lambda: "/workspace/huge (2.0 MB, past the 1.0 MB of keep_files)" in "".join(renter.session().at_risk))
    assert "/workspace/huge" in renter.refused("down")
    assert "is kept, as only it has /workspace/huge" in renter.cli("sleep").stderr
    assert "/workspace/huge" in renter.session().at_risk[0]
    assert read(kernel, "/workspace/huge") == "x" * 2_000_000
    assert [read(kernel, path) for path in ("/workspace/b", "~/made/out", "/tmp/data/out")] == ["b", "a\n", "a\n"]
    assert listed(renter)["/workspace/huge"]
    kernel.run("os.remove('/workspace/huge')")
    until(lambda: renter.session().at_risk == [])


BACKEND = """
import os, zipfile
def build_editable(folder, config_settings=None, metadata_directory=None):
    files = {
        "tool.pth": os.getcwd(),
        "tool-1.dist-info/METADATA": "Metadata-Version: 2.1\\nName: tool\\nVersion: 1\\n",
        "tool-1.dist-info/WHEEL": "Wheel-Version: 1.0\\nRoot-Is-Purelib: true\\nTag: py3-none-any\\n",
        "tool-1.dist-info/RECORD": "",
    }
    with zipfile.ZipFile(f"{folder}/tool-1-py3-none-any.whl", "w") as wheel:
        for name, text in files.items():
            wheel.writestr(name, text)
    return "tool-1-py3-none-any.whl"
"""
PROJECT = '[build-system]\nrequires = []\nbuild-backend = "backend"\nbackend-path = ["."]\n'


@pytest.mark.slow
def test_an_editable_clone_is_back_before_it_is_installed_again_also_for_a_new_kernel(laptop, host):
    kernel = laptop.attached(host.target)
    kernel.run("!mkdir -p /content/tool")
    for name, text in {"backend.py": BACKEND, "pyproject.toml": PROJECT, "tool.py": "class Thing: size = 7"}.items():
        kernel.run(f"%%writefile /content/tool/{name}\n{text}")
    kernel.run("%pip install -q --no-index -e /content/tool")
    kernel.run("import tool\nthing = tool.Thing()\n%gpu sleep")
    host.wipe()
    assert kernel.run("assert thing.size == 7").stderr == ""
    assert kernel.value("__import__('importlib.metadata').metadata.version('tool')") == "1"

    kernel.run("%gpu sleep")
    kernel.close()
    host.wipe()
    kernel = laptop.attached(host.target)
    assert kernel.value("'thing' in dir(), __import__('tool').Thing.size") == (False, 7)


@pytest.mark.slow
def test_what_a_job_or_an_unfinished_cell_wrote_outlives_an_abrupt_end(laptop, host, signals):
    def is_home(text):
        return laptop.state_files_holding(text) and laptop.session().checkpoint.repeats

    kernel = laptop.attached(host.target)
    job = f"until [ -e {signals}/go ]; do sleep 0.1; done; echo job$((6 * 7)) > /tmp/job"
    kernel.run(f"import os; os.system('({job}) >&- 2>&- &')")
    until(lambda: "os" in laptop.session().checkpoint.variables)
    (signals / "go").touch()
    until(lambda: is_home(b"job42"))
    before = laptop.session().checkpoint.id

    cell = kernel.start("!echo cell$((6 * 7)) > /tmp/cell\n" + mark(signals / "in") + gate(signals / "never"))
    until((signals / "in").exists)
    (agent,) = (one for one in host.processes() if one.cmdline()[-2:] == ["jupyter_gpuext.agent", "serve"])
    agent.terminate()  # as a notice
    until(lambda: is_home(b"cell42") and laptop.session().checkpoint.id != before)
    host.wipe()
    kernel.finish(cell)
    assert [read(kernel, "/tmp/job"), read(kernel, "/tmp/cell")] == ["job42\n", "cell42\n"]
