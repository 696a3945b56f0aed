"""A real kubelet, containerd and runc, in mount and process namespaces of their own. It needs root.

There is no registry, so the one image is nearly empty, and this machine's programs are mounted into every container.
Pods have no network. The two "GPUs" are a number that the scheduler counts.
"""

import hashlib
import io
import json
import subprocess
import sys
import tarfile
from pathlib import Path

from tests.support.kernel import ROOT
from tests.support.sshd import free_port

from .daemons import TOOLS
from .kubernetes import PROGRAMS

UNPACKED = TOOLS / "containers"
IMAGE = "localhost/empty:1"
# The kubelet would change the kernel's settings, so it is shown the ones that it wants. /run and /var are scratch.
START = """\
set -e
mount --make-rshared /
mount -o bind,ro /proc/sys /proc/sys
for setting in vm/overcommit_memory=1 kernel/panic=10 kernel/panic_on_oops=1; do
  echo ${{setting#*=}} >expected-${{setting#*=}} && mount -o bind,ro expected-${{setting#*=}} /proc/sys/${{setting%=*}}
done
for folder in /run /var/lib /var/log; do mount -t tmpfs none $folder; done
containerd --config containerd.toml &
until ctr -a containerd.sock -n k8s.io images import --snapshotter native image.tar; do sleep 0.2; done
{kubelet} --config kubelet.json --kubeconfig {kubeconfig} --hostname-override localhost &
wait
"""
CONTAINERD = """\
version = 2
disabled_plugins = ["io.containerd.internal.v1.opt"]
grpc.address = "{root}/containerd.sock"
[plugins."io.containerd.grpc.v1.cri"]
sandbox_image = "{image}"
disable_cgroup = true
disable_apparmor = true
restrict_oom_score_adj = true
cni = {{ bin_dir = "{root}/cni", conf_dir = "{root}/cni" }}
[plugins."io.containerd.grpc.v1.cri".containerd]
snapshotter = "native"
runtimes.runc = {{ runtime_type = "io.containerd.runc.v2", base_runtime_spec = "{root}/spec.json" }}
"""
NO_NETWORK = """\
#!/bin/sh
[ "$CNI_COMMAND" != ADD ] || echo '{"cniVersion": "0.3.1", "interfaces": [{"name": "'$CNI_IFNAME'", "sandbox": "pod"}],
  "ips": [{"version": "4", "interface": 0, "address": "192.0.2.2/24"}]}'
"""


def start_node(cluster):
    root = cluster.root
    env = {"PATH": f"{UNPACKED}/usr/bin:{UNPACKED}/usr/sbin:/usr/sbin:/usr/bin:/sbin:/bin"}
    env["LD_LIBRARY_PATH"] = ":".join(map(str, UNPACKED.glob("usr/lib/*-gnu")))
    _write_image(root / "image.tar")
    (root / "cni").mkdir()
    (root / "cni" / "none.conf").write_text(json.dumps({"cniVersion": "0.3.1", "name": "none", "type": "loopback"}))
    (root / "cni" / "loopback").write_text(NO_NETWORK)
    (root / "cni" / "loopback").chmod(0o755)
    (root / "containerd.toml").write_text(CONTAINERD.format(root=root, image=IMAGE))
    (root / "kubelet.json").write_text(json.dumps(_kubelet(root)))
    (root / "spec.json").write_text(json.dumps(_spec()))
    script = START.format(kubelet=PROGRAMS / "kubelet", kubeconfig=cluster.admin_config)
    cluster.spawn(
        "node", "unshare", "--mount", "--pid", "--fork", "--kill-child", "--mount-proc", "sh", "-c", script, env=env
    )

    def is_ready():
        node = cluster.call("GET", "/api/v1/nodes/localhost", check=False)
        return node and any((one["type"], one["status"]) == ("Ready", "True") for one in node["status"]["conditions"])

    cluster.until(is_ready)
    gpus = {"nvidia.com/gpu": "2"}
    cluster.call("PATCH", "/api/v1/nodes/localhost/status", {"status": {"capacity": gpus, "allocatable": gpus}})
    about = {"metadata": {"labels": {"nvidia.com/gpu.product": "A100", "pool": "research"}}}
    taints = [{"key": "team", "value": "ml", "effect": "PreferNoSchedule"}]
    cluster.call("PATCH", "/api/v1/nodes/localhost", about | {"spec": {"taints": taints}})


def _kubelet(root):
    return {
        "apiVersion": "kubelet.config.k8s.io/v1beta1",
        "kind": "KubeletConfiguration",
        "address": "127.0.0.1",
        "port": free_port(),
        "healthzPort": 0,
        "containerRuntimeEndpoint": f"unix://{root}/containerd.sock",
        "authentication": {
            "anonymous": {"enabled": False},
            "webhook": {"enabled": False},
            "x509": {"clientCAFile": str(root / "client.crt")},
        },
        "authorization": {"mode": "AlwaysAllow"},
        "featureGates": {"KubeletInUserNamespace": True},
        "cgroupsPerQOS": False,
        "enforceNodeAllocatable": [],
        "failSwapOn": False,
        "failCgroupV1": False,
        "makeIPTablesUtilChains": False,
        "localStorageCapacityIsolation": False,
        "evictionHard": {"memory.available": "1Mi"},
        "imageGCHighThresholdPercent": 100,
        "volumePluginDir": str(root / "plugins"),
        "resolvConf": "",
    }


def _spec():
    lent = {"/usr", str(ROOT), sys.base_prefix, str(Path(sys.prefix).resolve()), "/etc/alternatives"}
    own = {"/proc": "proc", "/dev": "tmpfs", "/dev/pts": "devpts"}
    mounts = [{"destination": path, "type": kind, "source": kind} for path, kind in own.items()]
    mounts += [
        {"destination": path, "type": "bind", "source": path, "options": ["rbind", "ro"]} for path in sorted(lent)
    ]
    namespaces = [{"type": kind} for kind in ("pid", "ipc", "uts", "mount", "network")]
    return {
        "ociVersion": "1.0.2",
        "process": {"cwd": "/", "capabilities": {}},
        "root": {"path": "rootfs"},
        "mounts": mounts,
        "linux": {"namespaces": namespaces},
    }


def _write_image(path):
    layer = io.BytesIO()
    with tarfile.open(fileobj=layer, mode="w") as files:
        files.add(UNPACKED / "bin" / "busybox", "busybox")
        files.add("/etc/passwd", "etc/passwd")
        for name in ("bin", "lib", "lib64", "sbin", "tmp", "root"):
            entry = tarfile.TarInfo(name)
            entry.mode, entry.type = 0o777, tarfile.DIRTYPE if name in ("tmp", "root") else tarfile.SYMTYPE
            entry.linkname = f"usr/{name}" * entry.issym()
            files.addfile(entry)
    config = {
        "os": "linux",
        "architecture": subprocess.check_output(["dpkg", "--print-architecture"], text=True).strip(),
        "config": {"Cmd": ["/busybox", "sleep", "inf"], "Env": ["PATH=/usr/bin:/bin", "FROM_IMAGE=yes"]},
        "rootfs": {"type": "layers", "diff_ids": [f"sha256:{hashlib.sha256(layer.getvalue()).hexdigest()}"]},
    }
    manifest = [{"Config": "config.json", "RepoTags": [IMAGE], "Layers": ["layer.tar"]}]
    parts = {"layer.tar": layer.getvalue(), "config.json": json.dumps(config).encode()}
    with tarfile.open(path, "w") as image:
        for name, data in {**parts, "manifest.json": json.dumps(manifest).encode()}.items():
            entry = tarfile.TarInfo(name)
            entry.size = len(data)
            image.addfile(entry, io.BytesIO(data))
