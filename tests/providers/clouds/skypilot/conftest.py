"""SkyPilot's real package, facing a simulated cloud. `scripts/test-bridge` installs it."""

import contextlib
import shutil
import sys
from pathlib import Path

import pytest

from jupyter_gpuext.system import write_launcher
from tests.support.clouds import Stock
from tests.support.clouds.ssh import Network
from tests.support.clouds.vendors.fluidstack import Fluidstack
from tests.support.kernel import ROOT

ENGINE = ROOT / ".venv-skypilot" / "bin" / "python"
UNPACKED = ROOT / ".venv-skypilot" / "rsync"


@pytest.fixture
def engine():
    if not ENGINE.exists():
        pytest.skip("`scripts/test-bridge` installs SkyPilot")
    return ENGINE


@pytest.fixture
def tools(tmp_path):
    """First on every PATH. A real gcloud would look for a metadata service."""
    (folder := tmp_path / "tools").mkdir()
    write_launcher(folder / "gcloud", ["/bin/sh", "-c", "exit 127"])
    if not shutil.which("rsync"):
        libraries = ":".join(map(str, UNPACKED.glob("usr/lib/*-linux-gnu")))
        rsync = ["env", f"LD_LIBRARY_PATH={libraries}", str(UNPACKED / "usr/bin/rsync")]
        write_launcher(folder / "rsync", rsync).chmod(0o755)  # the box's user runs it too
    return folder


@pytest.fixture
def cloud(namespaces, engine, tools, tmp_path):
    with (
        contextlib.closing(Network()) as network,
        contextlib.closing(Fluidstack(tmp_path / "cloud", network, engine)) as cloud,
    ):
        cloud.box_environ = {"PATH": f"{tools}:/usr/bin:/bin"}
        cloud.lent = [tools, engine.parents[1], engine.resolve().parents[1]]
        cloud.stock(Stock("H100", "2.50"))
        cloud.commands = tmp_path / "commands"
        stand_in = [sys.executable, "-I", Path(__file__).with_name("ssh_stand_in.py"), shutil.which("ssh")]
        write_launcher(tools / "ssh", [*map(str, stand_in), str(network.ssh_port), str(cloud.commands)])
        yield cloud
    assert cloud.violations == []


@pytest.fixture
def user(cloud, engine, tools, laptop):
    """Has Fluidstack's key where SkyPilot looks for it, and has not logged in."""
    laptop.env |= {
        "PATH": f"{tools}:{laptop.env['PATH']}",
        "GPUEXT_SKYPILOT_PYTHON": str(engine),
        "GPUEXT_FLUIDSTACK_URL": cloud.url,
        "GPUEXT_SKYPILOT_CATALOG_URL": f"{cloud.url}/catalogs",
    }
    laptop.home.create()
    laptop.home.config_file.write_text(f"env = {sys.executable!r}\n")
    (laptop.user_home / ".fluidstack").mkdir()
    (laptop.user_home / ".fluidstack" / "api_key").write_text(cloud.key)
    return laptop
