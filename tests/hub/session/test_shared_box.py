"""Sessions that share one box with `attach --with`, on a simulated cloud."""

import json
import os
import sys
import zlib

import pytest

from tests.support.clouds import Stock
from tests.support.pythons import write_wheel
from tests.support.waiting import PATIENCE_S, gate, mark, until

SCRIPT = "import os\nown = 'script'\n{wait}print(own, open('from_a.txt').read())\n"


@pytest.fixture
def vast(clouds):
    clouds["vast"].stock(Stock("A100-40GB", "0.60", disk_price="0.10", spot=True))
    return clouds["vast"]


def info(laptop, name):
    return laptop.client.session(name)


def billed(cloud):
    return [one for one in cloud.instances if one.state in ("booting", "running")]


def assert_one_rental_at_a_time(cloud):
    changes = sorted((at, number, phase) for number, one in enumerate(cloud.instances) for phase, at in one.history)
    phases = {}
    for _, number, phase in changes:
        phases[number] = phase
        assert sum(phase in ("booting", "running") for phase in phases.values()) <= 1, changes


def test_two_notebooks_and_a_script_share_a_spot_box_through_sleeps_and_a_drill(renter, vast, signals):
    a = renter.attached("A100 --spot", notebook="a.ipynb")
    a.run("own = 'a'; open('from_a.txt', 'w').write('written by a')")
    b = renter.kernel("b.ipynb")
    assert "`attach --with a` shares it" in b.run("%gpu attach A100 --spot --dry-run").stderr
    first, second = renter.json("offers", "A100", "--spot")[:2]
    assert (first["session"], first["id"], second["session"]) == ("a", "with:a", None)

    assert "shares the box and its bill with a" in b.run("%gpu attach --with a").stdout
    assert b.value("'own' in dir(), open('from_a.txt').read()") == (False, "written by a")
    b.run("own = 'b'; open('from_b.txt', 'w').write('written by b')")
    assert a.value("own, open('from_b.txt').read()") == ("a", "written by b")
    (renter.folder / "job.py").write_text(SCRIPT.format(wait=mark(signals / "began") + gate(signals / "go")))
    script = renter.spawn("run", "job.py", "--with", "b", "--name", "job")
    until((signals / "began").exists)
    infos = [info(renter, name) for name in ("a", "b", "job")]
    assert len({one.box_id for one in infos}) == len(vast.instances) == 1
    assert sum(one.price_per_hour for one in infos) == pytest.approx(infos[0].offer.price_per_hour)
    assert infos[0].shared_with == ["b", "job"]

    (signals / "began").unlink()
    assert "It was taken from" in renter.cli("drill", "a").stdout
    until((signals / "began").exists)
    assert (a.value("own"), b.value("own")) == ("a", "b")
    assert len({info(renter, name).box_id for name in ("a", "b", "job")} - {infos[0].box_id}) == 1
    (signals / "go").touch()
    assert "script written by a" in script.communicate(timeout=PATIENCE_S)[0] and script.returncode == 0

    # The box was got for the script, which has left it.
    kernel_of_b = b.value("__import__('os').getpid()")
    assert "The box stays up for b" in a.run("%gpu sleep").stdout
    assert b.value("own, __import__('os').getpid()") == ("b", kernel_of_b) and a.value("own") == "a"
    assert len(vast.instances) == 2 and len(billed(vast)) == 1

    renter.set("a", idle="3s")
    until(lambda: {info(renter, name).state for name in "ab"} == {"asleep"} and not billed(vast))
    renter.set("a", idle="1h")
    assert (b.value("own"), info(renter, "a").state, a.value("own")) == ("b", "asleep", "a")
    renter.cli("down", "b")
    assert a.value("own") == "a" and len(vast.instances) == 3
    renter.cli("down", "a")
    until(lambda: not vast.live())
    assert_one_rental_at_a_time(vast)
    report = renter.json("cost")
    assert {row["session"] for row in report["by_session"] if row["total"]} == {"a", "b", "job"}
    assert report["total"] == pytest.approx(sum(sum(vast.billed(one)) for one in vast.instances), rel=0.2)


def test_the_guard_waits_for_all_and_outlives_the_session_that_rented_the_box(renter, clouds, signals):
    vast = clouds["vast"]
    vast.stock(Stock("A100-40GB", "0.60", disk_price="0.10"))
    a = renter.attached("A100", notebook="a.ipynb")
    a.run("open('/tmp/both.txt', 'w').write('old')")
    b = renter.attached("--with a", notebook="b.ipynb")
    a.run("%gpu sleep")
    b.run("open('/tmp/both.txt', 'w').write('new')")
    assert a.value("open('/tmp/both.txt').read()") == "new"
    a.run("%gpu down")
    (instance,) = vast.instances
    assert len(list(instance.home.glob(".gpuext/*/work"))) == 1

    cell = b.start(mark(signals / "began") + gate(signals / "go") + "late = 1; print('at night')")
    until((signals / "began").exists)
    renter.set("b", idle="5s")
    count = next(instance.home.glob(".gpuext/*/state/guard/count.json"))
    until(lambda: json.loads(count.read_text())["terms"]["idle_s"] == 5)
    (hub := renter.hub).suspend()
    try:
        since = json.loads(count.read_text())["terms"]["hub_time"]
        until(lambda: json.loads(count.read_text())["terms"]["hub_time"] > since + 28)  # it knows that the hub is away
        assert instance.phase == "running"
        (signals / "go").touch()
        until(lambda: instance.phase == "stopped")
    finally:
        hub.resume()
    assert b.finish(cell).stdout == "at night\n"
    renter.set("b", idle="1h")
    assert b.value("late") == 1
    b.run("%gpu down")
    until(lambda: not vast.live())


def test_the_strictest_limit_holds_for_the_whole_bill(renter, vast):
    renter.cli("attach", "A100", "--spot", "--name", "a", "--idle", "2h", "--budget", "50")
    b = renter.attached("--with a", notebook="b.ipynb")
    assert (info(renter, "b").idle_seconds, info(renter, "b").budget, info(renter, "b").away_seconds) == (
        7200,
        50,
        None,
    )
    renter.set("a", idle="3h")
    assert info(renter, "b").idle_seconds == 3 * 3600
    b.run("x = 1\n%gpu set --idle 1h --budget 90")
    assert info(renter, "a").idle_seconds == 3600

    renter.cli("sleep", "a")
    renter.set("a", max_time="1s")
    until(lambda: info(renter, "b").state == "asleep" and not billed(vast))
    assert "`gpuext set a --max-time`" in b.fail("x").error
    renter.cli("down", "a")
    assert b.value("x") == 1 and info(renter, "b").shared_with == []

    (frugal := renter.root / "frugal").mkdir()
    (frugal / "gpuext.toml").write_text("budget = 1\nmax_price = 0.10")
    renter.cli("attach", "--with", "b", "--name", "c", cwd=frugal)
    assert info(renter, "c").budget == 1
    for name in "bc":
        renter.cli("sleep", name)
    assert "0.10" in renter.cli("wake", "b", status=1).stderr and not billed(vast)
    renter.cli("down", "--all")


def test_in_one_project_the_files_are_not_sent_again_and_packages_are_shared(laptop, host):
    (laptop.folder / "data.bin").write_bytes(data := os.urandom(8_000_000))
    wheel = write_wheel(laptop.folder / "wheels", "tiny")
    a = laptop.attached(host.target, notebook="a.ipynb")
    before = host.link.bytes_passed
    b = laptop.attached("--with a", notebook="b.ipynb")
    assert b.value("__import__('zlib').crc32(open('data.bin', 'rb').read())") == zlib.crc32(data)
    assert host.link.bytes_passed - before < len(data) / 2
    a.run(f"%pip install -q --no-index wheels/{wheel.name}")
    b.run("import tiny\n%gpu sleep")
    b.run("%gpu down")
    assert a.value("1") == 1 and len(host.folders()) == 1


@pytest.mark.parametrize("place", ["rented", "host"])
def test_what_is_written_by_the_laptops_path_outlives_the_session_whose_copy_that_is(renter, vast, host, place):
    (renter.folder / ".gitignore").write_text("cache/\n")
    a = renter.attached("A100 --spot" if place == "rented" else host.target, notebook="a.ipynb")
    b = renter.attached("--with a", notebook="b.ipynb")
    b.run(f"import os; top = {str(renter.folder)!r}; log = open(top + '/log.txt', 'w', 1); log.write('one\\n')")
    b.run("os.mkdir(top + '/cache'); open(top + '/cache/kept', 'w').write('ignored'); os.chdir(top)")
    assert b.value("os.getcwd()") == info(renter, "b").remote_folder
    a.run("%gpu down --yes")
    b.run("log.write('two\\n'); log.close(); open(top + '/after.txt', 'w').write('!')")
    assert b.value("open(top + '/cache/kept').read(), open('after.txt').read()") == ("ignored", "!")
    b.run("%gpu down")
    assert (renter.folder / "log.txt").read_text() == "one\ntwo\n" and not list(renter.folder.glob("*conflict*"))


def test_a_sessions_files_are_its_own_and_none_come_back_from_an_earlier_stay(renter, clouds):
    clouds["vast"].stock(Stock("A100-40GB", "0.60", disk_price="0.10"))
    (old := renter.folder / "old.txt").write_text("old")
    a = renter.attached("A100 --keep-disk 1h --keep-files 0.001", notebook="a.ipynb")
    b = renter.attached("--with a --keep-files 0.001", notebook="b.ipynb")
    a.run("open('/tmp/mine.txt', 'w').write('first')\n%gpu checkpoint")
    first = info(renter, "a").checkpoint.id
    a.run(f"open('/tmp/mine.txt', 'w').write('spoiled')\n%gpu restore {first}")
    assert a.value("open('/tmp/mine.txt').read()") == "first"

    b.run("import os; open('/tmp/large', 'wb').write(os.urandom(3_000_000))\n%gpu checkpoint")
    a.run("%gpu sleep")
    assert info(renter, "a").at_risk == [], "the session that stays sees to that file"
    b.run("os.remove('/tmp/large')")
    a.run("1")
    b.run("%gpu sleep")
    a.run("%gpu down")  # which stops the box for the other, with its own folder still on it
    old.unlink()
    b.run("1")
    a.run("%gpu attach --with b")
    assert a.value("__import__('os').path.exists('old.txt')") is False and not old.exists()
    renter.cli("down", "--all")
    assert len(clouds["vast"].instances) == 1


def test_what_cannot_be_shared_is_refused_before_anything_is_rented(renter, vast):
    assert "There is no session 'nobody'" in renter.refused("attach", "--with", "nobody")
    renter.cli("attach", "local", "--name", "here", "--env", sys.executable)
    assert "this very session" in renter.refused("attach", "--with", "here", status=2)
    other = ["attach", "--name", "other", "--with", "here"]
    assert "runs on local, not on A100" in renter.refused(*other, "A100", status=2)
    assert "--nodes" in renter.refused(*other, "--nodes", "2", status=2)
    assert "Give one of them" in renter.refused(*other, "--offer", "vast:1", status=2)
    assert "does not apply: --spot" in renter.cli(*other, "--spot").stderr
    assert info(renter, "other").box_id == info(renter, "here").box_id
    renter.cli("down", "--all")
    assert "has ended" in renter.refused(*other)
    assert vast.instances == [] and renter.boxes() == []
