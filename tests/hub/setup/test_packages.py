"""The laptop's packages on a box that has none, and what the user adds there."""

import contextlib
import hashlib
import json
import shutil
import subprocess
import sys

import pytest

from tests.support.clouds import Stock
from tests.support.host import Host
from tests.support.kernel import OLD_PYTHON
from tests.support.pythons import laptop_python, uv, write_wheel
from tests.support.waiting import until

pytestmark = pytest.mark.index
VERSIONS = "{name: __import__('importlib.metadata').metadata.version(name) for name in %r}"
PROJECT = """
[project]
name = "mylib"
version = "0.3"
dependencies = ["inflection"]
scripts = {hello = "mylib:main"}
"""


def write_notebook(path, *cells):
    path.write_text(json.dumps({"cells": [{"cell_type": "code", "source": cell} for cell in cells]}))


def installed_on(host):
    return {path.name.partition("-")[0] for path in host.folders()[0].glob("env/lib/*/site-packages/*.dist-info")}


@pytest.mark.slow
def test_a_notebook_runs_with_the_laptops_versions_on_a_host_with_another_python(namespaces, laptop, tmp_path):
    (laptop.folder / "src/mylib").mkdir(parents=True)
    (laptop.folder / "src/mylib/__init__.py").write_text("import inflection\ndef main(): print('hello from', __file__)")
    (laptop.folder / "pyproject.toml").write_text(PROJECT)
    (laptop.folder / "train.py").write_text("print(__import__('tabul' + 'ate').__version__)")
    pinned = ["scikit-learn==1.6.1", "pandas==2.2.3", "numpy==2.1.3", "tabulate==0.8.10", "toolz==0.12.0"]
    python = laptop_python(tmp_path / "env", *pinned, "-e", laptop.folder)
    uv(
        "pip",
        "install",
        "--python",
        python,
        "--find-links",
        write_wheel(tmp_path / "w", "gpuextnowhere").parent,
        "gpuextnowhere",
    )
    imports = "import sklearn.linear_model, pandas, mylib"
    write_notebook(laptop.folder / "notebook.ipynb", imports)
    other = OLD_PYTHON.resolve().parent if OLD_PYTHON.exists() else "/usr/bin"
    path = f"{other}:/usr/bin:/bin"
    with contextlib.closing(Host(tmp_path / "host", PATH=path)) as host:
        kernel = laptop.kernel(python=python)
        kernel.run("import sys")
        names, minor = ["scikit-learn", "pandas", "numpy", "scipy", "mylib", "inflection"], "sys.version_info[:2]"
        here = kernel.value(f"{VERSIONS % names}, {minor}")
        kernel.run(f"%gpu attach {host.bare_target}")
        assert {"scikit_learn", "pandas", "inflection"} <= installed_on(host)
        assert kernel.run(imports).stderr.count("Installing") == 0
        assert kernel.value(f"{VERSIONS % names}, {minor}") == here
        assert kernel.value("mylib.__file__").startswith("/root/.gpuext/")
        assert "hello from /root/.gpuext/" in kernel.run("!hello").stdout
        assert "0.8.10" in kernel.run("!python train.py").stdout

        failed = kernel.fail("import gpuextnowhere")
        assert "Could not install gpuextnowhere" in failed.stderr and "was not found" in failed.stderr
        assert "Installing" not in kernel.fail("import sklearnx").stderr
        until(lambda: "toolz" in installed_on(host), what="a package that nothing imports")
        assert not {"jupyter_server", "jupyter_gpuext"} & installed_on(host)

        kernel.run("%pip install -q humanize==4.9.0 toolz==0.12.1")
        kernel.run("import humanize\nsize = humanize.naturalsize")
        kernel.run("%gpu sleep")
        host.wipe()  # so that the next box is a new one
        assert kernel.value(f"size(1000), {VERSIONS % ['humanize', 'toolz']}") == (
            "1.0 kB",
            {"humanize": "4.9.0", "toolz": "0.12.1"},
        )
        assert any(line["text"].startswith("Packages took") for line in laptop.json("logs"))


@pytest.mark.slow
def test_two_notebooks_on_one_hub_get_their_own_packages_and_secrets(laptop, host, tmp_path):
    kernels = {}
    for name, version in (("first", "0.8.10"), ("second", "0.9.0")):
        python = laptop_python(tmp_path / name, f"tabulate=={version}")
        kernel = kernels[version] = laptop.kernel(f"{name}.ipynb", python, TOKEN=f"token-of-{version}", OTHER="x")
        kernel.run(f"%gpu attach {host.bare_target} --secret TOKEN")
    for version, kernel in kernels.items():
        kernel.run("import os, tabulate")
        found = kernel.value("tabulate.__version__, os.environ['TOKEN'][::-1], 'OTHER' in os.environ")
        assert found == (version, f"token-of-{version}"[::-1], False)
    assert len(laptop.hubs()) == 1


@pytest.mark.slow
def test_a_batch_that_sleep_cut_short_is_installed_anew(laptop, host):
    kernel = laptop.attached(host.bare_target)
    kernel.run("import tqdm\ndel tqdm\n%gpu sleep")
    (site,) = host.folders()[0].glob("env/lib/*/site-packages")
    (site / "tqdm" / "__init__.py").unlink()
    before = {name.lower().replace("_", "-").replace(".", "-"): "1" for name in installed_on(host) - {"tqdm"}}
    (host.folders()[0] / "state/packages/before.json").write_text(json.dumps(before))
    assert kernel.value("hasattr(__import__('tqdm'), 'trange')") and "matplotlib_inline" in installed_on(host)


@pytest.mark.slow
def test_an_addition_is_noted_while_our_installer_is_busy(laptop):
    write_wheel(laptop.folder / "wheels", "tiny")
    kernel = laptop.attached("local --checkpoint off")
    kernel.run("%pip install -q wheels/tiny-1.0-py3-none-any.whl")
    kernel.run(
        "from jupyter_gpuext.environment.box import box_root, site_packages\n"
        "box_root.remember('before', site_packages.installed())\n"
        "box_root.busy = box_root.locked(); box_root.busy.__enter__()\n%gpu sleep"
    )
    kernel.run("import tiny")


@pytest.mark.slow
def test_extras_early_pips_and_path_files(namespaces, laptop, tmp_path):
    wheels = write_wheel(tmp_path / "w", "gpuextcore", requires=["gpuextcuda; extra == 'gpu'"]).parent
    for name, needs in {
        "gpuextcuda": [],
        "gpuextopt": ["gpuextcore"],
        "gpuextlib": [],
        "gpuextapp": ["gpuextlib"],
    }.items():
        write_wheel(wheels, name, requires=needs)
    python = laptop_python(tmp_path / "env", "--find-links", wheels, "gpuextopt", "gpuextlib")
    write_wheel(wheels, "gpuextlib", "2.0")
    (laptop.folder / "requirements.txt").write_text("gpuextcore[gpu]\n-e ./pkg")
    (laptop.folder / "pkg/src").mkdir(parents=True)
    (laptop.folder / "pkg/src/declared.py").touch()
    (laptop.folder / "pkg/pyproject.toml").write_text("[project]\nname = 'declared'\nversion = '1'")
    write_notebook(laptop.folder / "notebook.ipynb", "import gpuextopt")
    links = {"UV_FIND_LINKS": wheels, "PIP_FIND_LINKS": wheels}
    with contextlib.closing(Host(tmp_path / "host", read_only=[wheels], **links)) as host:
        kernel = laptop.attached(host.bare_target, python=python)
        kernel.run("%pip install -q gpuextapp\nimport gpuextcore, gpuextcuda, gpuextlib, declared")
        assert kernel.value("gpuextlib.__version__") == "1.0"


@pytest.mark.slow
def test_a_folders_script_needs_consent_and_what_it_installs_is_its_own(laptop):
    wheel = write_wheel(laptop.root / "w", "tool")
    (laptop.folder / "gpuext.toml").write_text(f"setup = 'pip install -q {wheel}; touch ran'")
    assert "touch ran" in laptop.cli("attach", "local", status=1).stderr and not laptop.boxes()
    for consent in (["--yes"], []):
        laptop.cli("attach", "local", *consent)
        laptop.cli("down")
    assert (laptop.folder / "ran").exists()
    assert not any("tool" in path.read_text() for path in laptop.home.state.glob("sessions/*/additions.json"))
    assert "--max-time" in laptop.cli("attach", "local", "--max-time", "3s", "--setup", "sleep 1000", status=1).stderr
    assert not laptop.boxes()


@pytest.mark.slow
def test_the_images_framework_is_used_and_not_fetched(namespaces, laptop, tmp_path):
    """Neither of these wheels is on any index."""
    wheels = write_wheel(tmp_path / "w", "torch", "0.0.7", requires=["gpuextkernels"]).parent
    write_wheel(wheels, "gpuextkernels")
    python = laptop_python(tmp_path / "env", "--find-links", wheels, "torch==0.0.7")
    with contextlib.closing(Host(tmp_path / "host", PATH="/image/bin:/usr/bin:/bin")) as host:
        image = host.path("/image")
        uv("venv", "--python", sys.executable, image)
        uv("pip", "install", "--python", image, "--no-index", "--find-links", wheels, "torch")
        kernel = laptop.attached(host.bare_target, python=python)
        assert kernel.value("__import__('torch').__file__").startswith("/image/")
        kernel.run("%pip uninstall -qy torch")
    assert list(image.glob("lib/*/site-packages/torch.py"))


@pytest.mark.slow
def test_what_was_added_is_back_before_the_variables(clouds, renter):
    path = "/image/bin:/usr/bin:/bin"
    clouds["vast"].image_environ = {"LD_LIBRARY_PATH": "/image/lib", "IMAGE_NAME": "cuda", "PATH": path}
    clouds["vast"].stock(Stock("L4", "0.40"))
    write_wheel(renter.folder / "wheels", "tiny", code="class Thing: pass")
    (renter.folder / "gpuext.toml").write_text("setup = 'echo ran >> ~/setups; test -d wheels'")
    kernel = renter.attached("L4")
    assert kernel.value("[__import__('os').environ[name] for name in ('LD_LIBRARY_PATH', 'IMAGE_NAME')]") == [
        "/image/lib",
        "cuda",
    ]
    assert "/image/bin" in kernel.value("__import__('os').environ['PATH']").split(":")
    kernel.run("%pip install -q wheels/tiny-1.0-py3-none-any.whl\n!apt-get install -y ffmpeg")
    kernel.run("import tiny\nthing = tiny.Thing()")
    kernel.run("%gpu sleep")
    assert kernel.value("type(thing).__module__") == "tiny" and len(clouds["vast"].instances) == 2
    assert "ffmpeg" in kernel.run("!apt-mark showmanual").stdout
    assert (clouds["vast"].live()[0].home / "setups").read_text() == "ran\n"

    kernel.run("%gpu sleep")
    (renter.folder / "wheels").rename(renter.folder / "moved")
    failure = kernel.fail("%gpu attach --setup 'echo no luck >&2; exit 3'")
    assert "failed with status 3" in failure.error and "no luck" in failure.error and clouds["vast"].live() == []
    assert "Could not install again: tiny" in kernel.run("%gpu attach --setup ''").stderr
    kernel.run("%gpu sleep")
    (renter.folder / "moved").rename(renter.folder / "wheels")
    kernel.run("import tiny")


@pytest.mark.slow
@pytest.mark.skipif(not shutil.which("micromamba"), reason="needs micromamba")
def test_conda_packages(laptop, tmp_path):
    """From a channel in a folder, so that nothing is fetched."""
    write_conda_package(tmp_path / "channel", "gpuexttool")
    laptop.env["PATH"] += f":{shutil.which('micromamba').rpartition('/')[0]}"
    kernel = laptop.attached()
    assert "only `%conda install" in kernel.fail("%conda list").error
    kernel.run(f"%conda install -y --override-channels -c file://{tmp_path}/channel gpuexttool")
    kernel.run("%gpu sleep")
    assert "from conda" in kernel.run("!gpuexttool").stdout


def write_conda_package(channel, name):
    tree, record = channel / "tree", {"name": name, "version": "1", "build": "0", "build_number": 0, "depends": []}
    for path, text in {
        f"bin/{name}": "#!/bin/sh\necho from conda",
        "info/files": f"bin/{name}\n",
        "info/index.json": json.dumps(record),
    }.items():
        (tree / path).parent.mkdir(parents=True, exist_ok=True)
        (tree / path).write_text(text)
        (tree / path).chmod(0o755)
    (channel / "noarch").mkdir()
    archive = channel / "noarch" / f"{name}-1-0.tar.bz2"
    subprocess.run(["tar", "-C", tree, "-cjf", archive, "bin", "info"], check=True)
    packages = {
        archive.name: {
            **record,
            "size": archive.stat().st_size,
            "sha256": hashlib.sha256(archive.read_bytes()).hexdigest(),
            "subdir": "noarch",
        }
    }
    (channel / "noarch" / "repodata.json").write_text(json.dumps({"info": {"subdir": "noarch"}, "packages": packages}))
