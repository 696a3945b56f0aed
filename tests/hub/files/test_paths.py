"""The laptop's paths on a box: the project's, those that `--include` names, and those that are missing."""

import os
from pathlib import Path, PurePosixPath, PureWindowsPath

import pytest

from jupyter_gpuext.home import Home
from jupyter_gpuext.hub.files import includes
from jupyter_gpuext.hub.files.box_paths import names_on_box
from jupyter_gpuext.model.errors import UsageError
from jupyter_gpuext.settings import resolve
from tests.support.clouds import Stock
from tests.support.pair import write


def read(kernel, path):
    return kernel.value(f"open(__import__('os').path.expanduser({str(path)!r})).read()")


def in_home(laptop, path="work/project"):
    laptop.folder = laptop.user_home / path
    write(laptop.folder / "data/x.csv", "1,2")
    return laptop.folder


def test_the_names_of_a_path_on_a_box():
    home, disk = PurePosixPath("/Users/me"), PurePosixPath("/Volumes/d")
    assert names_on_box([disk / "p"], home, {home / "work": disk}) == ["/Volumes/d/p", "/Users/me/work/p", "~/work/p"]
    home = PureWindowsPath("C:/Users/me")
    assert names_on_box([home / "a/p", PureWindowsPath("D:/p")], home, {}) == ["~/a/p"]


@pytest.mark.parametrize(
    ("path", "why"),
    [
        ("home/absent", "no such file"),
        ("home", "is your home directory"),
        ("home/shortcut", "is your home directory"),
        ("/", "holds your home directory"),
        ("home/work", "holds the project"),
        ("home/.aws", "holds keys"),
        ("home/.aws/credentials", "holds keys"),
        ("home/.kube", "holds keys"),
        ("home/.cache/huggingface/token", "holds keys"),
        ("state", "holds keys"),
    ],
)
def test_what_cannot_be_included(tmp_path, path, why):
    for file in ("home/work/project/a", "home/.aws/credentials", "state/hub.json"):
        write(tmp_path / file, "")
    for file in ("home/.kube/config", "home/.cache/huggingface/token"):
        write(tmp_path / file, "")
    (tmp_path / "home/shortcut").symlink_to(tmp_path / "home")
    home = Home(tmp_path / "state", tmp_path / "config.toml")
    with pytest.raises(UsageError, match=why):
        includes.check_include(str(tmp_path / path), tmp_path / "home/work/project", tmp_path / "home", home)


def test_only_the_users_own_config_can_include_a_path(tmp_path):
    write(tmp_path / "p/gpuext.toml", 'include = ["/etc"]')
    write(tmp_path / "config.toml", 'include = ["a,b", "/c"]')
    values, (warning,) = resolve(tmp_path / "config.toml", tmp_path / "p", {})
    assert values["include"] == f"{tmp_path}/a,b\n/c" and "Ignored include" in warning


def test_a_large_included_folder_is_read_again_only_after_a_change(tmp_path, monkeypatch):
    monkeypatch.setattr(includes, "SCANNED_PATHS", 1)
    for name in ("a/1", "token", "a/.env"):
        write(tmp_path / "huggingface" / name, "one")
    include = includes.Include(str(tmp_path / "huggingface"), Home(tmp_path / "state", tmp_path / "config.toml"))
    assert [path.removeprefix(include.copy) for path in sorted(include.scan())] == ["", "/a", "/a/1"]
    assert include.scan() is include.scan()
    write(tmp_path / "huggingface/a/1", "three")
    assert include.scan()[f"{include.copy}/a/1"][0].size == 5
    include.close()


def test_the_logins_in_an_included_folder_stay_home(tmp_path):
    for name in ("gcloud/credentials.db", "gh/hosts.yml", "tool/.git-credentials", "tool/gh"):
        write(tmp_path / ".config" / name, "one")
    include = includes.Include(str(tmp_path / ".config"), Home(tmp_path / "state", tmp_path / "config.toml"))
    assert [path.removeprefix(include.copy) for path in sorted(include.scan())] == ["", "/tool", "/tool/gh"]


def test_what_cells_set_up_for_an_included_folder_before_attach_holds(laptop, host):
    top = in_home(laptop)
    write(laptop.user_home / "kit/helper.py", "class Thing: size = 7")
    write(laptop.root / "disk/sets/s.txt", "s")
    (top / "sets").symlink_to(laptop.root / "disk/sets")
    kernel = laptop.kernel(PEM="first line of a key\nsecond line")
    kernel.run("import os, sys; sys.path.append('../../kit'); import helper; thing = helper.Thing()")
    kernel.run(f"os.environ.update(TOOLS='{laptop.user_home}/kit', MASTER_ADDR='localhost')")
    kernel.run(f"%gpu attach {host.target} --include ~/kit --secret PEM")
    assert kernel.value("thing.size, os.environ['MASTER_ADDR']") == (7, "localhost")
    assert kernel.value("os.path.samefile(os.environ['TOOLS'], '../../kit')")
    assert set(kernel.run("!printenv PEM").stdout.strip()) == {"*"}
    line = kernel.fail("open('sets/s.txt')").stderr.splitlines()[-1]
    assert line.endswith(f"only on the laptop. `%gpu attach --include {top}/sets` sends it.")
    kernel.run(line.split("`")[1])
    assert read(kernel, "sets/s.txt") == "s" and "--include" not in kernel.fail("open('sets/absent')").stderr
    write(top.parent / "near/n.txt", "n")
    for place, path in (("data", "../../near/n.txt"), ("../..", "near/n.txt")):
        assert f"--include {top.parent}/near/n.txt`" in kernel.fail(f"%cd {place}\nopen({path!r})").stderr
    write(laptop.user_home / "code/c.txt", "c")
    assert "something else at ../../code" in kernel.run("%gpu attach --include ~/code\npass").stderr


def test_the_laptops_paths_work_on_a_host_and_are_taken_away_again(laptop, host):
    top = in_home(laptop)
    shared, single, theirs = top.parent / "shared", laptop.root / "disk/one.txt", laptop.user_home / "theirs"
    for path in (shared / "a/s.txt", shared / "old.txt", shared / "id_rsa", single, theirs / "t", top.parent / "no"):
        write(path, path.name)
    (shared / "big.bin").write_bytes(big := os.urandom(3_000_000))
    (shared / "link").symlink_to("a/s.txt")
    host.run("mkdir theirs && echo mine > theirs/t")
    kernel = laptop.kernel()
    assert "no such file" in kernel.fail(f"%gpu attach {host.target} --include ../absent").error and not host.folders()
    attached = kernel.run(f"%gpu attach {host.target} --include ../shared --include ~/theirs")
    assert f"The box gets {shared}: 3.0 MB" in attached.stdout and "something else at ~/theirs" in attached.stderr

    assert [read(kernel, place + "/data/x.csv") for place in (str(top), "~/work/project")] == ["1,2"] * 2
    kernel.run(f"import os; _ = open('{top}/r.txt', 'w').write('r'); held = [os.path.realpath('r.txt')]")
    assert (top / "r.txt").read_text() == "r"
    assert {read(kernel, f"{place}/link") for place in (shared, "~/work/shared", "../shared")} == {"s.txt"}
    assert host.path("~/work").exists() and next(host.folders()[0].rglob("big.bin")).read_bytes() == big
    assert "read-only" in kernel.fail(f"open('{shared}/old.txt', 'a')").error
    write(shared / "a/s.txt", "edited")
    (shared / "old.txt").unlink()
    assert read(kernel, shared / "a/s.txt") == "edited"
    assert kernel.value(f"sorted(os.listdir('{shared}'))") == ["a", "big.bin", "link"]

    line = f"{single} is only on the laptop. `%gpu attach --include {single}` sends it.\n"
    assert kernel.fail(f"open('{single}')").stderr == line
    assert "--include" not in kernel.fail(f"open('{single}.absent')").stderr
    assert "--include" not in kernel.fail("open(os.path.join('/tmp', 'absent'))").stderr
    kernel.run(line.split("`")[1])
    assert read(kernel, single) == "one.txt"
    write(laptop.user_home / "diary.txt", "")
    probes = [f"open('{laptop.user_home}/' + '{name[::-1]}'[::-1])" for name in ("diary.txt", "dairy.txt")]
    there, not_there = (kernel.fail(code).stderr for code in probes)
    assert there.startswith("If ") and there.replace("diary", "dairy") == not_there

    kernel.run(f"!echo made > {shared}/a/new.txt")
    assert "written-to-included/shared/a/new.txt" in kernel.run("%gpu sleep").stderr
    assert (top / "written-to-included/shared/a/new.txt").read_text() == "made\n"
    assert not (shared / "a/new.txt").exists() and not host.path("~/work").exists()
    assert host.run("cat theirs/t") == "mine\n"
    kernel.run("%gpu down")
    host.wipe()
    kernel.run("%gpu attach --resume")
    assert kernel.value("open(held[0]).read(), held[0] == os.path.realpath('r.txt')") == ("r", False)
    assert read(kernel, shared / "a/s.txt") == "edited" and not host.path(top.parent / "no").exists()
    kernel.run("%gpu down")
    assert not host.folders() and not host.path("~/work").exists() and not host.path(laptop.root).exists()


def test_an_included_link_of_the_project_works_and_a_box_cannot_point_it_elsewhere(laptop, host):
    top = in_home(laptop)
    for name in ("sets/s.txt", "private/diary.txt"):
        write(laptop.user_home / name, name)
    (top / "sets").symlink_to(laptop.user_home / "sets")
    (top / "home").symlink_to(laptop.user_home)
    (top / "plain").mkdir()
    kernel = laptop.attached(f"{host.target} --include sets --include plain")
    assert read(kernel, "sets/s.txt") == "sets/s.txt"
    kernel.run("!rm -r sets plain && ln -s home/private sets && ln -s home/private plain\n%gpu sleep")
    assert (top / "sets/diary.txt").exists() and (top / "plain/diary.txt").exists()
    kernel.run("%gpu attach")
    assert read(kernel, "~/sets/s.txt") == "sets/s.txt" and host.run("find /root -name diary.txt") == ""


@pytest.mark.slow
@pytest.mark.parametrize("provider", ["lambda", "runpod"])
def test_a_rented_box_has_the_paths_after_a_stop_and_a_move(renter, clouds, provider):
    """The first is a virtual machine with sudo. At both, a stop keeps only our own folder."""
    top = in_home(renter)
    write(renter.user_home / "sets/s.txt", "s")
    clouds[provider].stock(Stock("H100", "2.50", disk_price="0.10"))
    kernel = renter.attached(f"H100 --provider {provider} --keep-disk 1h --include ~/sets --yes")
    kernel.run(f"import numpy; m = numpy.memmap('{top}/m.bin', 'u1', 'w+', shape=1)\n%gpu sleep")
    kernel.run("m[0] = 7; m.flush()\n%gpu sync")
    assert (top / "m.bin").read_bytes() == b"\7" and read(kernel, renter.user_home / "sets/s.txt") == "s"
    renter.folder = top.rename(top.with_name("renamed"))
    renter.cli("sync")
    assert {read(kernel, Path(place, "data/x.csv")) for place in (top, renter.folder, "~/work/renamed")} == {"1,2"}
