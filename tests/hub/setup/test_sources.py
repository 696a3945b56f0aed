"""Packages from folders and repositories reach a box that can see neither, and come back after a wake."""

import asyncio
import re
import sys
from types import SimpleNamespace
from unittest.mock import AsyncMock

import pytest

from jupyter_gpuext.environment.declared import read_declared
from jupyter_gpuext.hub.setup.source_consent import agreed_sources, offer_sources
from jupyter_gpuext.hub.state.records import Setup
from jupyter_gpuext.model.api import ClientContext
from tests.support.pythons import small_laptop, uv, write_wheel
from tests.support.sources import git, release, write_source

FOUND = "{m: (__import__(m).who, __import__('importlib.metadata').metadata.version(n)) for m, n in %r.items()}"


def found_by(kernel, *names, **modules):
    return kernel.value(FOUND % ({name: name for name in names} | modules))


def install(world, *what):
    # uv caches a repository by its path, and an earlier run may have had another at the same one.
    uv("pip", "install", "--python", world.environment, "--no-index", "--no-cache", *what)


@pytest.mark.parametrize("is_wiped", [True, pytest.param(False, marks=pytest.mark.slow)])
def test_what_the_laptop_has_from_elsewhere_is_sent_and_named(world, tmp_path, is_wiped):
    project = world.laptop.folder
    below = release(write_source(tmp_path / "below", "acme_below"))
    private = release(
        write_source(tmp_path / "private.git", "acme_git", requires=[f"acme_below @ git+{below.as_uri()}"])
    )
    edited = release(write_source(tmp_path / "edited", "acme_edited", module="other_name"))
    (edited / "notes.txt").write_text("not a part of the package")
    compiled = release(write_source(tmp_path / "compiled", "acme_compiled"))
    beside = write_source(project / "lib", "acme_beside")
    write_source(project / "declared", "acme_declared")
    (project / "requirements.txt").write_text(
        f"git+{private.as_uri()}#egg=acme_git\n-e ./lib\n-e ./declared\n-e {edited}"
    )
    release(project, "3.4")
    install(world, f"git+{private.as_uri()}", f"git+{compiled.as_uri()}", "-e", edited, "-e", beside)
    (wheel,) = world.environment.glob("lib/*/site-packages/acme_compiled-*/WHEEL")
    wheel.write_text(wheel.read_text().replace("none-any", "none-macosx_11_0_arm64"))
    for name in ("acme_git", "acme_below", "acme_edited", "acme_compiled", "acme_beside"):
        write_wheel(world.public.folder, name, "9.0", code="who = 'stranger'")
    (project / "notebooks").mkdir()

    kernel, attached = world.attached("acme_git, other_name", notebook="notebooks/a.ipynb")
    (told,) = attached.stderr.splitlines()
    assert re.findall(r"acme-\w+", told) == ["acme-below", "acme-compiled", "acme-edited", "acme-git"]
    assert f"acme-edited ({edited}, " in told

    def check(edit):
        assert set(found_by(kernel, "acme_git", "acme_below", "acme_compiled").values()) == {("ours", "1.2")}
        assert set(found_by(kernel, "acme_beside", "acme_declared").values()) == {("ours", "3.4")}
        assert found_by(kernel, other_name="acme_edited") == {"other_name": (edit, "1.2")}

    check("ours")
    assert world.host.run("find /root -name notes.txt") == ""
    kernel.run("%gpu sleep")
    (edited / "src/other_name.py").write_text("who = 'edited'")
    if is_wiped:
        world.host.wipe()
    check("edited")
    world.assert_nothing_leaked()


def test_uvs_sources_are_followed_with_no_lock(world, tmp_path):
    remote = release(write_source(world.host.path("/tmp/remote"), "acme_git"))
    world.publish("acme_pinned")
    here = release(write_source(tmp_path / "here", "acme_here"))
    release(write_source(tmp_path / "sibling", "acme_sibling"))
    (world.laptop.folder / "requirements.txt").write_text(f"git+{here.as_uri()}#egg=acme_here\n-e {tmp_path}/sibling")
    (world.laptop.folder / "pyproject.toml").write_text(
        "[project]\ndependencies = ['acme-pinned', 'acme-git']\n[tool.uv.sources]\nacme-pinned = {index = 'acme'}\n"
        f"acme-git = {{git = 'file:///tmp/{remote.name}', tag = 'v1.2'}}\n"
        f"[[tool.uv.index]]\nname = 'acme'\nurl = '{world.private.url_with_login}'\nexplicit = true"
    )
    kernel, _ = world.attached("acme_git", flags="--yes")
    assert set(found_by(kernel, "acme_here", "acme_sibling").values()) == {("ours", "1.2")}
    assert found_by(kernel, "acme_git", "acme_pinned") == {"acme_git": ("ours", "1.2"), "acme_pinned": ("ours", "1.0")}
    assert not [name for name in world.public.fetched if name.startswith("acme")]


def test_a_projects_files_send_nothing_from_outside_it_unasked(laptop, tmp_path):
    outside = release(write_source(tmp_path / "outside", "acme"))
    (laptop.folder / "requirements.txt").write_text(f"{outside}\nacme @ git+{outside.as_uri()}@v1.2")
    setup = Setup("ssh://box", str(laptop.folder), ClientContext(sys.executable, "3.12"))
    for answer in (False, True):
        report = SimpleNamespace(confirm=AsyncMock(return_value=answer))
        asyncio.run(offer_sources(setup, laptop.home, report))
        assert str(outside) in report.confirm.call_args.args[0]
        agreed = agreed_sources(setup, laptop.home, read_declared(laptop.folder), {})
        assert [one.commit for one in agreed.values()] == ["", "v1.2"] * answer


@pytest.mark.slow
def test_what_a_cell_installs_from_a_clone_is_back_on_a_new_box(world, tmp_path, web):
    root, url = web
    names = ["of_url", "of_clone", "of_editable", "of_outside", "of_outside_editable"]
    for name in names:
        git(root, "clone", "--bare", release(write_source(tmp_path / name, name)), f"{name}.git")
        git(root / f"{name}.git", "update-server-info")
    write_wheel(world.public.folder, "of_index", "1.2", code="who = 'ours'")
    kernel, _ = world.attached("os")
    kernel.run(f"!git clone -q {url}/of_clone.git && git clone -q {url}/of_editable.git")
    kernel.run(f"!mkdir /content && cd /content && git clone -q {url}/of_outside.git")
    kernel.run(f"!cd /content && git clone -q {url}/of_outside_editable.git")
    kernel.run("!pip install -q ./of_clone -e of_editable /content/of_outside -e /content/of_outside_editable")
    kernel.run(f"%pip install -q of_index of_url@git+{url}/of_url.git")
    kernel.run("%gpu sleep")
    world.host.wipe()
    assert "Could not" not in kernel.run("pass").stderr
    assert set(found_by(kernel, *names, "of_index").values()) == {("ours", "1.2")}


@pytest.mark.slow
@pytest.mark.index
def test_setuptools_scm_gives_the_box_the_laptops_version(laptop, host, tmp_path):
    for name, folder in {"inside": laptop.folder, "outside": tmp_path / "outside"}.items():
        (folder / "src").mkdir(parents=True)
        (folder / f"src/{name}.py").write_text("who = 'ours'")
        (folder / "pyproject.toml").write_text(
            "[build-system]\nrequires = ['setuptools', 'setuptools-scm']\n"
            f"[project]\nname = '{name}'\ndynamic = ['version']\n[tool.setuptools_scm]\n"
        )
        (folder / "requirements.txt").write_text("-e .")
        release(folder, "5.6")
    uv("venv", "--python", sys.executable, tmp_path / "env")
    uv("pip", "install", "--python", tmp_path / "env", "-e", tmp_path / "outside")
    kernel = small_laptop(laptop.kernel(), tmp_path / "env")
    kernel.run(f"%gpu attach {host.bare_target}")
    assert set(found_by(kernel, "inside", "outside").values()) == {("ours", "5.6")}
