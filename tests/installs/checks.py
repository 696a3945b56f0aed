"""What must hold in an environment once it has the package, and once it no longer has."""

import contextlib
import json
import os
import re
import shutil
import tempfile

import nbformat

from tests.browser.lab import Server, Tab, chromium, expect
from tests.conftest import new_laptop

from .ways import call

#: They need only the package, pytest and OpenSSH.
TESTS = [
    "tests/checkpoint",
    "tests/compatibility",
    "tests/link",
    "tests/protocol",
    "tests/parsers",
    "tests/sync/test_barrier.py",
    "tests/notebook/test_cells.py",
    "tests/agent/checkpoints/test_library_settings.py",
    "tests/providers/test_login.py",
]
#: For the libraries of the extras.
SLOW_TESTS = [
    "tests/hub/checkpoints/test_store.py::test_checkpoints_go_through_the_bucket_and_its_key_stays_home",
    "tests/providers/test_contract.py::test_a_box_is_made_reached_listed_and_destroyed[aws]",
]
FOR_TESTS = ["pytest", "pytest-timeout", "hypothesis", "tqdm", "jsonschema", "moto[ec2,s3]", "flask", "flask-cors"]


@contextlib.contextmanager
def laptop_with(environment):
    with tempfile.TemporaryDirectory() as scratch, new_laptop(scratch) as laptop:
        laptop.env["PATH"] = environment.path
        yield laptop


def quickstart(environment, sources):
    with laptop_with(environment) as laptop:
        for name in ("quickstart.ipynb", "spirals.csv"):
            shutil.copy(sources.clone / "examples" / name, laptop.folder)
        findings = {one["name"]: one for one in laptop.json("doctor", program=environment.bin / "gpuext")}
        assert findings["magic"]["status"] == "ok", findings["magic"]
        laptop.cli("gpuext", "run", "quickstart.ipynb", "--gpu", "local", program=environment.bin / "jupyter")
        ran = nbformat.read(laptop.folder / "quickstart.out.ipynb", as_version=4)
        outputs = json.dumps([cell.get("outputs") for cell in ran.cells])
        assert re.search(r"points: (9[0-9]|100)%", outputs) and "image/png" in outputs, outputs[:2000]
        assert "Running on the laptop" not in outputs and (laptop.folder / "model.npz").exists()
        assert laptop.boxes() == []
        return findings["versions"]["detail"]


def tests(environment, sources):
    """The clone's tests, on the installed package."""
    copy = environment.prefix / "suite"
    shutil.copytree(sources.clone, copy, ignore=shutil.ignore_patterns("jupyter_gpuext", "node_modules", ".git"))
    if (tools := sources.tools).exists():
        (copy / ".tools").symlink_to(tools)
    env = {**os.environ, "PATH": environment.path}
    runs = (["-m", "not slow", "-k", "not -plain", *TESTS], SLOW_TESTS)  # those try ipykernel alone
    return "; ".join(call(environment.bin / "pytest", "-q", *run, cwd=copy, env=env).splitlines()[-1] for run in runs)


def uninstall(environment):
    environment.pip("uninstall", "jupyter-gpuext")
    left = [path for path in environment.prefix.rglob("*gpuext*") if path.is_file()]
    assert left + list(environment.prefix.glob("etc/ipython/*")) == []
    with laptop_with(environment) as laptop:
        kernel = laptop.kernel(python=environment.python)
        assert kernel.run("1 + 1").result == "2"
        missing = kernel.fail("%gpu status")
        assert "`%gpu` not found" in missing.stderr + missing.error
        listed = call(environment.bin / "jupyter", "server", "extension", "list", env=laptop.env)
        assert "gpuext" not in listed


def sidebar(lab, kernel):
    """JupyterLab from one environment, and the notebook's kernel from another."""
    with laptop_with(lab) as laptop, chromium() as browser:
        call(kernel.python, "-m", "ipykernel", "install", "--prefix", lab.prefix, "--display-name", "Python 3")
        server = Server(laptop, lab.bin)
        laptop.cli("hub", "start", program=lab.bin / "gpuext")  # so that it is not the kernel's own Python
        server.write("a.ipynb", "%gpu attach local", "import sys, matplotlib\nprint(sys.version, sys.prefix)")
        tab = Tab(browser, server, "lab/tree/a.ipynb")
        tab.until_kernel_is_idle()
        tab.run(0)
        version = call(kernel.python, "-c", "import platform; print(platform.python_version())").strip()
        expect(tab.run(1, version)).to_contain_text(str(laptop.boxes()[0]))
        tab.where.click()
        expect(tab.sidebar).to_contain_text("ready")
        assert not [fault for fault in tab.faults if "gpuext" in fault]
        laptop.cli("down", program=lab.bin / "gpuext")
