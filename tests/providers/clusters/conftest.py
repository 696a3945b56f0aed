"""`scripts/clusters` installs what these tests need. Each cluster is started once, and emptied after each test."""

import contextlib
import importlib.util
import os
import secrets
import shutil
import sys

import pytest

from tests.support.clusters import kubernetes, node, slurm

MISSING = "`scripts/clusters` installs it"


@contextlib.contextmanager
def started(kind, root):
    with contextlib.closing(kind(root)) as cluster:
        cluster.start()
        yield cluster


@pytest.fixture(scope="session")
def slurm_cluster(tmp_path_factory):
    if not slurm.UNPACKED.exists():
        pytest.skip(f"there is no Slurm; {MISSING}")
    with started(slurm.Slurm, tmp_path_factory.mktemp("slurm")) as cluster:
        yield cluster


@pytest.fixture
def queue(slurm_cluster):
    yield slurm_cluster
    slurm_cluster.clear()
    logs = "".join(log.read_text() for log in slurm_cluster.sshd.home.glob(".gpuext/*/state/agent.log"))
    for folder in slurm_cluster.sshd.folders():
        shutil.rmtree(folder)
    assert "Traceback" not in logs


@pytest.fixture
def on_slurm(queue):
    """Arguments for `attach`."""
    return f"slurm://box --ssh-config {queue.sshd.config_file()} --env {sys.executable}"


@pytest.fixture(scope="session")
def control_plane(tmp_path_factory):
    if not kubernetes.PROGRAMS.exists() or not importlib.util.find_spec("kubernetes_asyncio"):
        pytest.skip(f"there is no Kubernetes; {MISSING}")
    with started(kubernetes.Kubernetes, tmp_path_factory.mktemp("k8s")) as cluster:
        yield cluster


@pytest.fixture(scope="session")
def with_node(control_plane):
    if os.geteuid() or not node.UNPACKED.exists():
        pytest.skip(f"a node needs root, and containerd; {MISSING}")
    node.start_node(control_plane)


@pytest.fixture
def namespace(control_plane):
    namespace = control_plane.add_namespace(f"team-{secrets.token_hex(3)}")
    yield namespace
    namespace.clear()


@pytest.fixture
def on_k8s(namespace, laptop):
    """Arguments for `attach`, on a laptop that has a kubeconfig."""
    namespace.cluster.kubeconfig(laptop.user_home / ".kube" / "config", namespace.name)
    return f"k8s:// --image {node.IMAGE} --env {sys.executable}"
