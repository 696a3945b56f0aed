"""A notebook on a real Kubernetes. The tests that do not ask for `with_node` need only its control plane."""

import asyncio
import json
import os
import re
import sys

import pytest

from jupyter_gpuext.model.errors import Transient
from jupyter_gpuext.providers.clusters.kubernetes.api import Cluster, Place
from tests.support.clusters.kubernetes import RULES, TOKENS
from tests.support.waiting import until

pytestmark = pytest.mark.slow
UID = "__import__('socket').gethostname()"
# A pod sees nothing of the test's folders, so these wait for a file in the synced one.
WAIT = "import os, time\nwhile not os.path.exists('go'): time.sleep(0.05)\n"
LOOP = """
import os, time
from jupyter_gpuext import resumable
steps = []
for i in resumable(range(6), every=100):
    steps.append(i)
    if i == 2:
        print('waiting', flush=True)
        while not os.path.exists('../../state/notice'): time.sleep(0.05)
print(steps)
"""


def only_pod(namespace):
    (pod,) = namespace.pods().values()
    return pod


def test_a_notebook_attaches_sleeps_wakes_and_survives_an_eviction(laptop, with_node, namespace, on_k8s):
    data = os.urandom(20 << 20)
    (laptop.folder / "data.bin").write_bytes(data)
    namespace.limit_gpus(2)
    kernel = laptop.kernel()
    kernel.run("x = 1")
    assert "if its work is home" in kernel.run(f"%gpu attach {on_k8s} --gpus A100:2").stdout
    first = only_pod(namespace)["metadata"]["name"]
    kernel.run(f"%gpu attach {on_k8s} --idle 1h")  # with the quota used up by its own pod
    kernel.run("import os; x += 1; open('copy.bin', 'wb').write(open('data.bin', 'rb').read())")
    assert kernel.value(f"{UID}, os.environ['FROM_IMAGE']") == (first, "yes")
    assert laptop.cli("shell", "--", "cat /proc/1/comm; exit 3", status=3).stdout == "sh\n"

    kernel.run("%gpu sleep")
    assert namespace.pods() == {} and (laptop.folder / "copy.bin").read_bytes() == data
    namespace.cluster.kubeconfig(laptop.user_home / ".kube" / "config", "default")  # as `kubens` would
    assert kernel.value("x") == 2

    cell = kernel.start(LOOP)
    kernel.wait(lambda: cell.stdout)
    namespace.evict(second := only_pod(namespace)["metadata"]["name"])
    assert kernel.finish(cell).stdout == "waiting\n[0, 1, 2, 3, 4, 5]\n"
    assert kernel.value(UID) == only_pod(namespace)["metadata"]["name"] != second
    kernel.run("%gpu down")
    assert namespace.pods() == {}


def test_with_the_laptop_away_a_pod_ends_itself_once_its_work_is_home(laptop, with_node, namespace, on_k8s):
    kernel = laptop.attached(on_k8s)
    kernel.run("x = 1")
    until(lambda: laptop.session().guard.work_is_home)
    laptop.cli("set", "--idle", "15s")
    (hub := laptop.hub).suspend()
    try:
        until(lambda: only_pod(namespace)["status"]["phase"] == "Succeeded")
    finally:
        hub.resume()
    until(lambda: not namespace.pods())
    laptop.cli("set", "--idle", "1h")
    assert kernel.value("x") == 1


def test_a_claim_keeps_the_work_of_a_night_and_is_swept_at_the_end(laptop, with_node, namespace, on_k8s, tmp_path):
    (disk := tmp_path / "disk").mkdir()
    (disk / "theirs.txt").write_text("kept")
    namespace.add_claim("data", disk)
    kernel = laptop.attached(f"{on_k8s} --volume data")
    cell = kernel.start(f"print('began', flush=True)\n{WAIT}x = open('/volume/theirs.txt').read(); print('at night')")
    kernel.wait(lambda: cell.stdout)
    laptop.cli("set", "--idle", "5s")
    (hub := laptop.hub).suspend()
    try:
        (next(disk.glob(".gpuext/gpuext-*/work/project")) / "go").touch()
        until(lambda: only_pod(namespace)["status"]["phase"] == "Succeeded")
    finally:
        hub.resume()
    assert kernel.finish(cell).stdout == "began\nat night\n" and kernel.value("x") == "kept"
    kernel.run("%gpu down")
    assert (namespace.pods(), list(disk.glob(".gpuext/gpuext-*")), (disk / "theirs.txt").exists()) == ({}, [], True)


def test_an_image_that_cannot_be_had_is_named(laptop, with_node, namespace, on_k8s):
    assert "InvalidImageName" in laptop.refused("attach", *on_k8s.split(), "--image", "localhost/UPPER:1")
    assert namespace.pods() == {}


def test_a_pod_is_accepted_watched_and_deleted(laptop, namespace, on_k8s):
    flags = "--gpus 3 --k8s-selector pool=research --k8s-tolerations team=ml:NoSchedule,spot --min-ram 2 --min-cpus 0.5"
    flags += " --k8s-labels kueue.x-k8s.io/queue-name=lab --k8s-annotations scheduling.volcano.sh/queue-name=lab"
    kernel = laptop.kernel()
    cell = kernel.start(f"%gpu attach {on_k8s} {flags}")
    kernel.wait(
        lambda: re.search("Unschedulable: (no nodes available|.*Insufficient nvidia.com/gpu)", str(cell.messages))
    )
    about, spec = (only_pod(namespace)[part] for part in ("metadata", "spec"))
    assert spec["containers"][0]["resources"]["requests"] == {"cpu": "500m", "memory": "2Gi", "nvidia.com/gpu": "3"}
    assert spec["nodeSelector"] == {"pool": "research"} and not spec["automountServiceAccountToken"]
    assert {"key": "team", "operator": "Equal", "value": "ml", "effect": "NoSchedule"} in spec["tolerations"]
    assert about["labels"]["kueue.x-k8s.io/queue-name"] == about["annotations"]["scheduling.volcano.sh/queue-name"]
    kernel.interrupt()
    kernel.finish(cell)
    until(lambda: not namespace.pods())

    waited = laptop.refused("attach", *on_k8s.split(), "--k8s-scheduler", "volcano", "--wait", "1s")
    assert "no word from volcano" in waited and namespace.pods() == {}


def test_a_refusal_has_the_clusters_reason_and_leaves_nothing(laptop, namespace, on_k8s, tmp_path):
    cluster = namespace.cluster
    no_exec = cluster.add_namespace(f"{namespace.name}-x", RULES[:1])
    namespace.limit_gpus(1)
    admin = f"--kubeconfig {cluster.admin_config}"
    expired = cluster.kubeconfig(tmp_path / "expired", namespace.name, login={"token": "hunter2"})
    (tmp_path / "broken").write_text("users: [{token: hunter2")
    for words, said in {
        "k8s://labs": "no context 'labs'. Did you mean lab\\?",
        "k8s:///kube-system": 'User "researcher" cannot create resource "pods".*administrator',
        f"k8s:///nowhere {admin}": 'namespaces "nowhere" not found',
        f"k8s://lab/{no_exec.name}": "does not let you get pods/exec",
        "k8s:// --gpus 2": "exceeded quota: gpus, requested: requests.nvidia.com/gpu=2",
        "k8s:// --volume absent": 'persistentvolumeclaims "absent" not found',
        "k8s:// --k8s-labels a=b!": 'Invalid value: "b!"|Correct the flag',
        f"k8s:// --kubeconfig {expired}": "refused your credentials",
        f"k8s:// --kubeconfig {tmp_path}/broken": "is not valid",
        f"k8s:// --kubeconfig {tmp_path}/absent": "There is no kubeconfig",
    }.items():
        refusal = laptop.refused("attach", *words.split(), status=None)
        assert re.search(said, refusal) and "hunter2" not in refusal, refusal
    assert namespace.pods() == no_exec.pods() == {} and not laptop.state_files_holding(b"hunter2")


def test_a_credential_plug_in_is_found_on_the_clients_path(laptop, namespace, tmp_path):
    laptop.cli("hub", "start")
    version = "client.authentication.k8s.io/v1"
    answer = {"apiVersion": version, "kind": "ExecCredential", "status": {"token": TOKENS["researcher"]}}
    (tmp_path / "cloud-login").write_text(f"#!{sys.executable}\nprint({json.dumps(answer)!r})")
    (tmp_path / "cloud-login").chmod(0o755)
    context, login = "arn:aws:eks:eu-west-1:1:cluster/lab", {"exec": {"apiVersion": version, "command": "cloud-login"}}
    config = namespace.cluster.kubeconfig(tmp_path / "config", namespace.name, context=context, login=login)
    before, environ = config.read_text(), {"KUBECONFIG": str(config), "PATH": f"{tmp_path}:{laptop.env['PATH']}"}
    assert f"Did you mean k8s://{context}/?" in laptop.refused("attach", f"k8s://{context}", status=2, **environ)
    assert "Would attach" in laptop.cli("attach", f"k8s://{context}/", "--dry-run", **environ).stdout
    assert config.read_text() == before
    (tmp_path / "cloud-login").write_text("#!/bin/sh\necho Network is unreachable >&2; exit 1")
    with pytest.raises(Transient, match="Network is unreachable"):  # so a link keeps trying
        asyncio.run(
            Cluster(Place(str(config), context, "default", namespace.cluster.server), environ).call("GET", "/api")
        )
