"""A Slurm job and a pod, beside `ssh://` to the same machine. It needs what `scripts/clusters` installs."""

import contextlib
import statistics
import sys
import time

from tests.support.clusters import kubernetes, node, slurm
from tests.support.proxy import Proxy
from tests.support.sshd import Sshd

from .cells import compare
from .measure import new_laptop, ratio, within

ROUNDS, ROUND_TRIP_S = 3, 0.05


def first_cell(kernel, arguments, runs):
    """From when `runs` first holds. The session is awake afterwards."""
    times = []
    for line in [f"%gpu attach {arguments}", *["%gpu wake"] * ROUNDS]:
        if times:
            kernel.run("%gpu sleep")
        kernel.start(line)
        cell = kernel.start("x = 1")
        kernel.wait(runs)
        began = time.perf_counter()
        assert kernel.finish(cell).status == "ok"
        times.append(time.perf_counter() - began)
    return statistics.median(times[1:])


def beside_ssh(name, laptop, ours, proxies, config):
    peer = laptop.attached(f"ssh://box --ssh-config {config} --env {sys.executable}", notebook="peer.ipynb")
    for round_trip_s, rounds in ((0, 200), (ROUND_TRIP_S, 60)):
        for proxy in proxies:
            proxy.round_trip_s = round_trip_s
        delay = f"{round_trip_s * 1000:.0f} ms round trip" if round_trip_s else "no added delay"
        yield ratio(
            f"{name}: empty cell, {delay} (peer: `ssh://`)", *compare([ours.client, peer.client], rounds, "pass"), 1.25
        )
    laptop.cli("down", "--all")


def slurm_job():
    for way in ("ssh to the node", "srun"):
        yield from _slurm_job(way)


def _slurm_job(way):
    with new_laptop() as laptop, contextlib.ExitStack() as stack:
        (root := laptop.root / "slurm").mkdir()
        (queue := stack.enter_context(contextlib.closing(slurm.Slurm(root)))).start()
        if way != "srun":
            queue.allow_jumps()
        proxy = stack.enter_context(contextlib.closing(Proxy(queue.sshd.port)))
        config, ours = queue.sshd.config_file(port=proxy.port), laptop.kernel()

        def runs():
            return any(state == "RUNNING" for _, state in queue.ours().values())

        seconds = first_cell(ours, f"slurm://box --ssh-config {config} --env {sys.executable}", runs)
        yield within(f"Slurm by {way}: from a running job to the end of the first cell", seconds, None, 5)
        yield from beside_ssh(f"Slurm by {way}", laptop, ours, [proxy], config)


def pod():
    with new_laptop() as laptop, contextlib.ExitStack() as stack:
        (root := laptop.root / "k8s").mkdir()
        (cluster := stack.enter_context(contextlib.closing(kubernetes.Kubernetes(root)))).start()
        node.start_node(cluster)
        namespace, sshd = (
            cluster.add_namespace("bench"),
            stack.enter_context(contextlib.closing(Sshd(laptop.root / "host"))),
        )
        ports = (int(cluster.server.rpartition(":")[2]), sshd.port)
        to_api, to_ssh = proxies = [stack.enter_context(contextlib.closing(Proxy(port))) for port in ports]
        cluster.kubeconfig(laptop.user_home / ".kube" / "config", "bench", server=f"https://127.0.0.1:{to_api.port}")
        ours = laptop.kernel()

        def runs():
            return any(one["status"]["phase"] == "Running" for one in namespace.pods().values())

        seconds = first_cell(ours, f"k8s:// --image {node.IMAGE} --env {sys.executable}", runs)
        yield within("Kubernetes: from a running pod to the end of the first cell", seconds, None, 5)
        yield from beside_ssh("Kubernetes", laptop, ours, proxies, sshd.config_file(port=to_ssh.port))
