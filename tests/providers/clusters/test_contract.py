"""The providers' contract, as far as it is not about keys, prices and boot scripts, on the real schedulers."""

import asyncio
import contextlib
import secrets
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest

from jupyter_gpuext.environment.provision import Plan, provision
from jupyter_gpuext.environment.recipe import Recipe
from jupyter_gpuext.link.shell import quote_path
from jupyter_gpuext.model.errors import Transient
from jupyter_gpuext.model.targets import parse_target
from jupyter_gpuext.providers.base import Box
from jupyter_gpuext.providers.clusters.kubernetes import api as kubernetes_api
from tests.providers import test_contract as contract
from tests.support.clusters.node import IMAGE
from tests.support.harness import Harness
from tests.support.waiting import until

pytestmark = pytest.mark.slow


class Thing:
    """A job or a pod with its folder, as the contract's tests see a cloud's machine."""

    spot = True

    def __init__(self, engine, label):
        self._engine, self.label, self.home = engine, label, engine.home
        self.box = SimpleNamespace(sandbox=SimpleNamespace(home=str(engine.home)))

    @property
    def state(self):
        return "running" if self.label in self._engine.running() else "stopped"

    phase = state


class Engine:
    lock, key_env = contextlib.nullcontext(), {}

    def live(self):
        labels = {*self.existing(), *(folder.name for folder in self.folders())}
        return [Thing(self, label) for label in sorted(labels) if label.startswith("gpuext-")]

    leftovers = live

    def add_foreign(self, name):
        self.occupy("colleague")
        until(lambda: "colleague" in self.running())
        return Thing(self, "colleague")

    def stop(self, thing):
        self.preempt(thing)
        until(lambda: thing.state == "stopped")


class OnSlurm(Engine):
    target = "slurm://box"

    def __init__(self, queue):
        self.home, self.folders, self.existing = queue.sshd.home, queue.sshd.folders, queue.jobs
        self.occupy, self.heal, self._queue = queue.occupy, queue.heal, queue
        self.settings = {"ssh_config": str(queue.sshd.config_file())}

    def running(self):
        return [name for name, (_, state) in self._queue.jobs().items() if state == "RUNNING"]

    def count(self):
        return len(self._queue.run("squeue -h").splitlines())

    def preempt(self, thing):
        self._queue.run(f"scancel -n {thing.label}")

    def fail(self, op, fault, times=1):
        self._queue.spoil(
            {"create": "sbatch", "list": "squeue", "destroy": "scancel"}[op], fault + " always" * (not times)
        )


class OnKubernetes(Engine):
    """Its faults are made in the client, as the API server has no way to be told to fail."""

    target, home = "k8s://", "/root"

    def __init__(self, namespace, folder, monkeypatch):
        self._namespace, self._disk, self._faults, self.existing = namespace, folder / "disk", {}, namespace.pods
        self._disk.mkdir()
        namespace.add_claim("data", self._disk)
        config = namespace.cluster.kubeconfig(folder / "kubeconfig", namespace.name)
        self.settings = {"kubeconfig": str(config), "image": IMAGE, "volume": "data"}
        self.heal, real = self._faults.clear, kubernetes_api.Cluster._send

        async def send(cluster, method, *rest):
            fault, times = self._faults.get(method, (None, None))
            if times:
                del self._faults[method]
            if fault in ("empty", "error", "error_body"):
                return {"empty": (404, b""), "error": (503, b"<html>"), "error_body": (200, b'{"kind": "Status"}')}[
                    fault
                ]
            reply = await real(cluster, method, *rest)
            if fault:
                raise Transient("The answer was lost.")
            return reply

        monkeypatch.setattr(kubernetes_api.Cluster, "_send", send)

    def folders(self):
        return self._disk.glob(".gpuext/*")

    def running(self):
        return [name for name, pod in self.existing().items() if pod["status"]["phase"] == "Running"]

    def count(self):
        return len(self.existing())

    def occupy(self, name):
        containers = [{"name": "theirs", "image": IMAGE}]
        self._namespace.add("pods", name, {"containers": containers, "automountServiceAccountToken": False})

    def preempt(self, thing):
        self._namespace.evict(thing.label)

    def fail(self, op, fault, times=1):
        self._faults[{"create": "POST", "list": "GET", "destroy": "DELETE"}[op]] = fault, times


class ClusterHarness(Harness):
    urls = {}  # noqa: RUF012

    def __init__(self, name, engine, root):
        self._engine = engine
        super().__init__(name, self, root)
        self.configure()

    def __getitem__(self, name):
        return self._engine

    def configure(self, **settings):
        super().configure(**self.sim.settings, **settings)

    def box(self, **_):
        target, id = parse_target(self.sim.target), f"{self.name}-{secrets.token_hex(4)}"
        label, (offer,) = f"gpuext-0a0a0a0a-{id}", self.do("offers", target)
        box = Box(id, target, offer, label, self.provider.root(label, "session", self.access))
        if self.can.kind == "job":
            self.wait(self._build(box))
        return box

    def sh(self, box, command):
        done = super().sh(box, f"cd {quote_path(box.root)} && {command}")
        return done._replace(output=done.output.removeprefix("Welcome to the cluster\n"))

    def labels(self):
        return sorted(name for name in self.sim.running() if name.startswith("gpuext-"))

    def close(self):
        for task in asyncio.all_tasks(self._loop):
            self.wait(asyncio.wait([task], timeout=1))
        super().close()

    async def _build(self, box):
        async def nothing(platform):
            return Recipe()

        async def settle(shell):
            pass

        allocation = {"kind": "job", "way": "stop"}
        plan = Plan(box.root, box.id, "folder", sys.executable, "3", nothing, settle, False, False, False, allocation)
        with contextlib.closing(await self.provider.connect_login_node(box, self.access)) as transport:
            await provision(transport, plan, print)


@pytest.fixture(params=["slurm", "k8s"])
def harness(request, tmp_path, monkeypatch):
    if request.param == "slurm":
        engine = OnSlurm(request.getfixturevalue("queue"))
    else:
        request.getfixturevalue("with_node")
        engine = OnKubernetes(request.getfixturevalue("namespace"), Path(tmp_path), monkeypatch)
    with contextlib.closing(ClusterHarness(request.param, engine, tmp_path)) as harness:
        yield harness


@pytest.mark.parametrize(
    "test",
    [
        contract.test_a_box_is_made_reached_listed_and_destroyed,
        contract.test_a_delete_whose_answer_is_lost_is_confirmed,
        contract.test_spot_is_rented_as_spot_and_its_loss_is_noticed,
        contract.test_stop_and_start,
    ],
)
def test_as_for_a_cloud(harness, test):
    test(harness)


@pytest.mark.parametrize("fault", ["empty", "error_body", "error"])
def test_a_list_that_fails_never_means_gone(harness, fault):
    contract.test_a_list_that_fails_never_means_gone(harness, fault)


def test_a_create_whose_answer_is_lost_makes_one_box(harness):
    box = harness.box()
    harness.sim.fail("create", "lost_answer")
    harness.do("create", box)
    harness.restart()
    harness.do("create", box)
    assert (harness.sim.count(), harness.labels()) == (1, [box.label])


def test_a_create_that_is_cancelled_can_be_released(harness):
    box = harness.box()

    async def cancel_when_made():
        creating = asyncio.ensure_future(harness.provider.create(box, harness.access))
        while not harness.sim.existing():
            await asyncio.sleep(0.01)
        creating.cancel()
        await asyncio.wait([creating])

    harness.wait(cancel_when_made())
    harness.release(box)
    assert harness.sim.leftovers() == []
