"""`run --detach --via`: an always-on host, which shares no file with the laptop, is the hub for one run."""

import contextlib
import json
import sqlite3
import sys
import time

import nbformat
import psutil
import pytest

from jupyter_gpuext.hub.state.ledger import Ledger
from jupyter_gpuext.hub.state.spans import Span
from jupyter_gpuext.hub.via import archive
from jupyter_gpuext.hub.via.files import Homecoming, pack_project
from jupyter_gpuext.model.api import SetRequest
from jupyter_gpuext.model.errors import ProtocolError
from jupyter_gpuext.sync.disk.ignore import IgnoreFile, IgnoreRules
from tests.cli.test_run import write_notebook
from tests.support.clouds import Stock
from tests.support.clouds.api.listener import Listener, Reply
from tests.support.s3_server import s3_server
from tests.support.stops import Stops
from tests.support.waiting import gate, mark, until

TRAIN = """
random.seed(7)
weight = 0.0
for item in range(12):
    step()
    weight = 0.9 * weight + random.gauss(0, 1)
    time.sleep(0.4)
"""
SAVE = """
pathlib.Path("model.txt").write_text(weight.hex())
pathlib.Path("notes.txt").write_text("the run's")
print(weight.hex(), len(os.environ["TOKEN"]))
"""
IMPORTS = "import os, pathlib, random, time\nfrom stops import step"


def via(host, *more):
    flags = ["--via", "ssh://box", "--ssh-config", host.bare_target.split()[-1], "--via-python", sys.executable]
    return ["run", "train.ipynb", "--gpu", "A100", "--spot", "--provider", "shadeform", "--detach", *flags, *more]


def ours(host, word):
    found = []
    for process in host.processes():
        with contextlib.suppress(psutil.Error):
            found += [process] * (word in process.cmdline())
    return found


def files_holding(host, secret):
    found = []
    for path in host.home.rglob("*"):
        with contextlib.suppress(OSError):
            found += [path.name] * (path.is_file() and not path.is_symlink() and secret.encode() in path.read_bytes())
    return found


@pytest.fixture
def cloud(clouds):
    clouds["shadeform"].stock(Stock("A100-40GB", "0.25", spot=True))
    return clouds["shadeform"]


@pytest.mark.parametrize("preemptions", [1, 3])
@pytest.mark.slow_with(3)
def test_a_run_is_preempted_with_the_laptop_off_and_ends_bit_identical(
    renter, clouds, cloud, host, signals, preemptions
):
    posts = []
    listener = Listener(lambda request: posts.append(json.loads(request.raw)["event"]) or Reply(200))
    with contextlib.closing(listener):
        with renter.home.config_file.open("a") as config:
            config.write(f'webhook = "{listener.origin}/a-secret-path"\n')
        stops = Stops(renter)
        stops.reset(wait=[10, 12, 14][:preemptions])
        write_notebook(renter.folder / "train.ipynb", IMPORTS, mark(signals / "began") + TRAIN, SAVE)
        (renter.folder / "notes.txt").write_text("as sent")
        started = renter.json(*via(host, "--secret", "TOKEN", "--yes"), TOKEN="a-secret-token")
        assert (started["session"]["name"], started["session"]["run"][-15:]) == ("train", "(via ssh://box)")
        renter.kill_hub()
        (key,) = cloud.key_env.values()
        assert files_holding(host, key) and not files_holding(host, clouds.keys["VAST_API_KEY"])
        assert key not in str([process.cmdline() for process in ours(host, "-m")])
        (renter.folder / "notes.txt").write_text("edited meanwhile")

        for count in [10, 12, 14][:preemptions]:
            stops.reach(count)
            until(lambda: loop_is_saved(host))
            cloud.preempt(*cloud.live())
            stops.go_on(count)
        until(lambda: list(host.home.glob(".gpuext/via-*/ended.json")))
    assert not renter.hubs() and cloud.leftovers() == []
    assert posts == ["preempted"] * preemptions + ["finished"]
    assert [files_holding(host, secret) for secret in (key, "a-secret-token", "a-secret-path")] == [[], [], []]
    assert (signals / "began").read_text() == "x", "the loop started again"

    renter.cli("hub", "start")
    until(lambda: not list(host.home.glob(".gpuext/via-*")) and not list(renter.home.state.glob("via/*")))
    plain = {}
    exec("import random" + TRAIN.replace("step()", "").replace("time.sleep(0.4)", ""), plain)
    expected = plain["weight"].hex()
    assert (renter.folder / "model.txt").read_text() == expected
    assert nbformat.read(renter.folder / "train.out.ipynb", 4).cells[2].outputs[0].text == f"{expected} 14\n"
    assert (renter.folder / "notes.txt").read_text() == "edited meanwhile"
    assert (renter.folder / "notes.conflict-via.txt").read_text() == "the run's"
    assert "notes.conflict-via.txt" in renter.client.session("train").problem
    assert expected in str(renter.client.output("train").runs)
    cost = renter.client.cost(session="train")
    assert cost.total > 0 and cost.this_month == pytest.approx(cost.total, abs=1e-5) and not cost.billed_now
    assert "weight" in renter.client.session("train").checkpoint.variables
    if preemptions == 3:
        kernel = renter.attached("local --resume --name train --secret off")
        assert kernel.value("weight.hex()") == expected


def loop_is_saved(host):
    """By the host's own ledger."""
    with contextlib.closing(sqlite3.connect(next(host.home.glob(".gpuext/via-*/hub/ledger.sqlite")))) as ledger:
        records = [json.loads(text) for (text,) in ledger.execute("SELECT record FROM checkpoints")]
    return any(one["loop"] and one["safe"] for one in records)


@pytest.mark.slow
def test_the_laptop_follows_a_run_through_a_reboot_and_a_silence_and_ends_it(renter, cloud, host, signals):
    with renter.home.config_file.open("a") as config:
        config.write("monthly_cap = 5\n")
    with contextlib.closing(Ledger(renter.home.ledger)) as ledger:
        now = time.time()
        ledger.mirror_spans("earlier", [Span(0, "box", "", "vast", "compute", 2 * 3600, 0, None, 1, now - 1, now)])
    work = "open('kept', 'w').write('x'); print('at work', flush=True)\n" + mark(signals / "in")
    write_notebook(renter.folder / "train.ipynb", work + gate(signals / "never"))
    renter.cli(*via(host, "--secret", "TOKEN", "--yes"), TOKEN="a-secret-token")
    until((signals / "in").exists)
    assert "has this run already" in renter.refused(*via(host, "--yes")) and len(cloud.live()) == 1
    assert "ssh://box" in renter.cli("status").stdout
    until(lambda: "at work" in renter.cli("output", "train").stdout)
    assert [one["session"] for one in renter.json("cost")["billed_now"]] == ["train"]
    assert [one["name"] for one in renter.json("status", "--all")] == ["train"]
    assert "wait until the run is home" in renter.refused("files", "--name", "train")
    assert renter.client.act("train", "set", SetRequest(options={"budget": "3"}), print).session.budget == 3
    assert '"3.0000"' in next(host.home.glob(".gpuext/via-*/hub/config.toml")).read_text()

    renter.kill_hub()
    host.reboot()
    renter.cli("hub", "start")
    until(lambda: ours(host, "jupyter_gpuext.hub") and ours(host, "keep"))
    until(lambda: (info := renter.session()).state == "busy" and "does not answer" not in str(info.problem))

    log = next(host.home.glob(".gpuext/via-*/hub/sessions/*/log"))
    brought = log.read_text().count("Limits of train")
    ours(host, "jupyter_gpuext.hub")[0].kill()
    until(lambda: log.read_text().count("Limits of train") > brought, what="a new hub that has been given the secrets")

    host.link.silence()
    until(lambda: "does not answer" in (renter.session().problem or ""))
    assert renter.json("status")[0]["run"] == "is at cell 1 (via ssh://box)"
    host.link.restore()
    until(lambda: "does not answer" not in str(renter.session().problem))

    assert "--yes" in renter.refused("down", "train") and len(cloud.live()) == 1
    (ended,) = renter.json("down", "--all", "--yes")
    assert ended["session"]["state"] == "ended" and cloud.leftovers() == []
    assert (renter.folder / "kept").exists() and "at work" in (renter.folder / "train.out.ipynb").read_text()
    assert not list(host.home.glob(".gpuext/via-*")) and (signals / "in").read_text() == "x"


@pytest.mark.slow
def test_a_laptop_that_is_killed_during_the_hand_over_leaves_nothing_behind(renter, cloud, host, signals):
    write_notebook(renter.folder / "train.ipynb", "print('done')")
    setup = f"touch {signals}/in; until [ -e {signals}/go ]; do sleep 0.1; done"
    for moment in (lambda: list(host.home.glob(".gpuext/via-*")), (signals / "in").exists):
        running = renter.spawn(*via(host, "--yes", "--setup", setup))
        until(moment)
        running.kill()
        running.communicate()
        renter.kill_hub()
        renter.cli("hub", "start")
        until(lambda: not list(host.home.glob(".gpuext/via-*")) and not renter.client.sessions())
        assert cloud.leftovers() == []


@pytest.mark.slow
@pytest.mark.index
def test_a_host_without_the_packages_installs_them_and_uses_a_bucket(renter, cloud, host, tmp_path):
    write_notebook(renter.folder / "train.ipynb", "word = open('.env').read()[:4:-1]\nprint(6 * 7 * 101)")
    (renter.folder / ".env").write_text("WORD=deredro-si-drow-siht")
    with s3_server(tmp_path) as (environ, s3):
        s3.create_bucket(Bucket="work")
        renter.env |= environ
        renter.cli(*via(host)[:-2], "--store", "s3://work", "--secret", ".env", "--yes")
        assert "4242" in renter.cli("output", "train", "--follow").stdout
        until(lambda: not renter.client.sessions() and (renter.folder / "train.out.ipynb").exists())
        assert renter.attached("local --resume --name train").value("word") == "this-word-is-ordered"


def test_bad_input_is_refused_before_the_host_gets_anything(renter, cloud, host):
    write_notebook(renter.folder / "train.ipynb", "1")
    assert "Add --detach" in renter.refused("run", "train.ipynb", "--via", "ssh://box", status=2)
    assert "ssh://[user@]host" in renter.refused(*via(host, "--via", "box"), status=2)
    assert "for a rented GPU" in renter.refused(*via(host, "--gpu", "ssh://box"), status=2)
    assert "is not Python 3.10" in renter.refused(*via(host, "--via-python", "/bin/absent", "--yes"))
    assert "your key for Shadeform" in renter.refused(*via(host))
    host.run("touch .gpuext-0a1b2c3d-box.boot")
    assert "a box never rents" in renter.refused(*via(host, "--yes"))
    host.small_disk(8)
    assert "Make room" in renter.refused(*via(host, "--yes"))
    assert not list(host.home.glob(".gpuext"))
    host.link.cut(refuse=True)
    assert "box" in renter.refused(*via(host, "--yes"))
    assert cloud.live() == [] and not list(renter.home.state.glob("via/*"))


def test_results_replace_only_what_the_user_has_not_touched(tmp_path):
    project, made = tmp_path / "project", tmp_path / "made"
    project.mkdir()
    for name in ("same", "edited", "gpuext.toml", "out.txt"):
        (project / name).write_text("sent")
    with open(tmp_path / "sent.tar", "wb") as file, archive.open_stream(file, writes=True) as stream:
        digests = pack_project(stream, project, IgnoreFile(project), project / "out.txt")
    for name in ("edited", "new"):
        (project / name).write_text("the user's")
    made.write_text("the run's")
    with open(tmp_path / "back.tar", "wb") as file, archive.open_stream(file, writes=True) as stream:
        for name in ("same", "edited", "new", "gpuext.toml", "deep/file", ".git/hooks/pre-commit"):
            archive.add(stream, made, f"project/{name}")
        archive.add(stream, made, "output")
        archive.add(stream, made, "project/../outside")
    for _ in range(2):  # as after a link that dropped
        ours = (tmp_path / name for name in ("trash", "staged", "spare"))
        homecoming = Homecoming(project, project / "out.txt", dict(digests), *ours, [], IgnoreRules())
        with open(tmp_path / "back.tar", "rb") as file, pytest.raises(ProtocolError):
            homecoming.unpack(archive.open_stream(file, writes=False))
    assert list(homecoming.put_aside) == [".git/hooks/pre-commit"] and not (tmp_path / "outside").exists()
    assert (tmp_path / "spare/.git/hooks/pre-commit").read_text() == "the run's"
    copies = ("edited.conflict-via", "new.conflict-via", "gpuext.conflict-via.toml")
    assert {str(path.relative_to(project)): path.read_text() for path in project.rglob("*") if path.is_file()} == {
        **dict.fromkeys(("same", "deep/file", "out.txt", *copies), "the run's"),
        "edited": "the user's",
        "new": "the user's",
        "gpuext.toml": "sent",
    }
