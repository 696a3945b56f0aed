import contextlib
import functools
import http.server
import io
import re
import shutil
import sys
import threading
import zipfile
from importlib import metadata

import pytest
from packaging.requirements import Requirement
from packaging.tags import sys_tags
from packaging.utils import canonicalize_name

from jupyter_gpuext.environment import wheels
from jupyter_gpuext.environment.provision import AGENT_NEEDS
from tests.hub.setup.world import PASSWORD, World
from tests.support.host import Host
from tests.support.index import Index
from tests.support.laptop import BIN


@pytest.fixture(scope="session")
def agents_wheels(tmp_path_factory):
    """What the agent needs, made from the tests' own environment, so that no real index is asked."""
    folder, installed = tmp_path_factory.mktemp("wheels"), wheels.installed_for(sys.executable)
    names = [*AGENT_NEEDS, "pip"]
    for name in names:
        assert wheels.repack(installed[name].info, list(sys_tags()), folder, 1 << 30)
        for need in map(Requirement, metadata.requires(name) or []):
            if canonicalize_name(need.name) not in names and (not need.marker or need.marker.evaluate({"extra": ""})):
                names.append(canonicalize_name(need.name))
    (jedi,) = folder.glob("jedi-*.whl")
    leave_out(jedi, "jedi/third_party/")  # stubs for completion, which are most of the files that a box would unpack
    return folder


def leave_out(wheel, prefix):
    with zipfile.ZipFile(io.BytesIO(wheel.read_bytes())) as old, zipfile.ZipFile(wheel, "w") as new:
        for name in (name for name in old.namelist() if not name.startswith(prefix)):
            data = old.read(name)
            new.writestr(name, re.sub(rf"(?m)^{prefix}.*\n", "", data.decode()) if name.endswith("/RECORD") else data)


@pytest.fixture
def world(namespaces, laptop, tmp_path, agents_wheels):
    shutil.copytree(agents_wheels, tmp_path / "public")
    with (
        contextlib.closing(Index(tmp_path / "public")) as public,
        contextlib.closing(Index(tmp_path / "private", f"me:{PASSWORD}")) as private,
    ):
        own = {"UV_DEFAULT_INDEX": public.url, "PIP_INDEX_URL": public.url, "PATH": f"{BIN}:/usr/bin:/bin"}
        with contextlib.closing(Host(tmp_path / "host", **own)) as host:
            yield World(laptop, host, public, private)


@pytest.fixture
def web(tmp_path):
    (root := tmp_path / "web").mkdir()
    handler = functools.partial(http.server.SimpleHTTPRequestHandler, directory=root)
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield root, f"http://127.0.0.1:{server.server_port}"
        server.shutdown()
