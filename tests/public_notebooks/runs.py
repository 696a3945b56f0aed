"""One run of a notebook: in a plain kernel, or on boxes of a simulated cloud that share no file with the laptop."""

import contextlib
import os
import site
import subprocess
import sys
import tempfile
from pathlib import Path

from uv import find_uv_bin

from jupyter_gpuext.model import api
from tests.conftest import new_laptop
from tests.support.clouds import Clouds, Stock

from .catalog import INSTALLS
from .outputs import files_in, notices_of, shown_by

#: With "sleeping", each cell gets a new box.
MODES = ("attached", "sleeping")
#: What lets the Hugging Face clients reach their hub from this machine.
PASSED_ON = ("HF_", "SSL_", "REQUESTS_CA_BUNDLE")


def first_cell(notebook):
    environ = {name: value for name, value in os.environ.items() if name.startswith(PASSED_ON) and name != "HF_TOKEN"}
    environ |= {"HF_HUB_DISABLE_TELEMETRY": "1", "HF_HUB_VERBOSITY": "error"}
    environ["HF_HUB_DISABLE_PROGRESS_BARS"] = "1"  # a new box downloads what the plain run has in its cache
    seeded = ["random", "numpy.random"]
    return "\n".join(
        [
            f"__import__('os').environ.update({environ!r})",
            *(f"__import__({name!r}, fromlist=['seed']).seed(0)" for name in seeded),
            "import torch; torch.manual_seed(0);" * notebook.uses_torch,
        ]
    )


def run(notebook, root, mode):
    """Returns what each cell showed, with the project's files last, and what the product said meanwhile."""
    shown, said, is_attached = [], [], mode in MODES
    checkout = notebook.project.checkout(root)
    with tempfile.TemporaryDirectory() as scratch, _vast(scratch) as cloud, new_laptop(scratch) as laptop:
        laptop.env |= cloud.laptop_environ
        if notebook.installs:
            cloud.box_environ, cloud.lent = _cloning_from(checkout, notebook.project.repository), [checkout]
            laptop.env |= cloud.box_environ
        python, options = sys.executable, {} if is_attached else {"HF_HOME": str(root / "models")}
        if notebook.installs and not is_attached:
            python = _python_of_its_own(laptop.root / "venv")
            options["PATH"] = f"{python.parent}:{laptop.env['PATH']}"
        path = notebook.place(root, laptop.folder)
        kernel = laptop.kernel(path.name, python, path.parent, **options)
        kernel.run(f"%gpu attach H100 --env {sys.executable} --keep-disk off" if is_attached else "pass")
        kernel.run(first_cell(notebook))
        for source in notebook.cells(root):
            if mode == "sleeping":
                laptop.client.act(laptop.session().id, "sleep", api.Action(), lambda event: None)
            cell = kernel.finish(kernel.start(source, allow_stdin=False), timeout=900)
            folders = [laptop.box_folder() if is_attached else laptop.folder, laptop.folder, laptop.root]
            lines = shown_by(cell, folders, is_attached)
            shown.append(lines[:1] if INSTALLS.search(source) else lines)  # pip names what each machine has already
            said.append(notices_of(cell) if is_attached else [])
        if is_attached:
            laptop.cli("down")
            assert mode != "sleeping" or len(cloud.instances) > len(shown), "a box was used again"
        return [*shown, files_in(laptop.folder)], [*said, []]


@contextlib.contextmanager
def _vast(scratch):
    with Clouds(Path(scratch, "clouds")) as clouds:
        cloud = clouds["vast"]
        cloud.stock(Stock("H100", "1.00"))
        cloud.transition_s = 0.05
        cloud.laptop_environ = clouds.urls | cloud.key_env
        yield cloud


def _cloning_from(checkout, repository):
    """The variables that make git take that repository of GitHub's from its checkout, and so at its revision."""
    addresses = [f"https://github.com/{repository}{ending}" for ending in ("", ".git")]
    settings = [*((f"url.{checkout.as_uri()}.insteadOf", one) for one in addresses), ("safe.directory", "*")]
    environ = {"GIT_CONFIG_COUNT": str(len(settings))}
    for number, (key, value) in enumerate(settings):
        environ |= {f"GIT_CONFIG_KEY_{number}": key, f"GIT_CONFIG_VALUE_{number}": value}
    return environ


def _python_of_its_own(folder):
    """It sees this environment's packages, and installs beside them."""
    subprocess.run([find_uv_bin(), "venv", "-q", "--seed", "--python", sys.executable, folder], check=True)
    (packages,) = folder.glob("lib/*/site-packages")
    (packages / "base.pth").write_text(f"import site; site.addsitedir({site.getsitepackages()[0]!r})")
    return folder / "bin" / "python"
