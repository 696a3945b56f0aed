"""The pod that we ask for, and what its status says."""

from __future__ import annotations

import math
import re
from collections.abc import Mapping
from typing import Any

from ....link.agent_commands import START_AGENT
from ....model.box_files import AGENT_PID, ENDED_ITSELF, OF_ONE_RUN, UNCLAIMED
from ....model.text import last_lines
from ....settings import Settings
from ... import images
from ...base import Box
from ...first_stage import patience_s

CONTAINER = "gpuext"
SCRATCH = "/gpuext"
VOLUME = "/volume"
#: For the last checkpoint, after an eviction.
GRACE_S = 120
IMAGES = {
    "pytorch": "pytorch/pytorch:2.8.0-cuda12.8-cudnn9-runtime",
    "tensorflow": "tensorflow/tensorflow:2.19.0-gpu",
    "jax": images.JAX_CONTAINER,
    "cuda": "nvidia/cuda:12.8.1-runtime-ubuntu24.04",
    "rocm": images.ROCM_CONTAINER,
}
#: Kubernetes would go on trying these for ever.
_HOPELESS = ("InvalidImageName", "ErrImageNeverPull", "ImagePullBackOff", "CreateContainerConfigError")
#: A sidecar would outlive our container, and keep the GPU.
_NO_SIDECARS = {"sidecar.istio.io/inject": "false", "linkerd.io/inject": "disabled"}
# The pod lasts as long as this does: while there is an agent, or may yet be one. It passes a SIGTERM on.
_HOLDER = f"""\
umask 077; mkdir -p "$1" && cd "$1" && rm -f {OF_ONE_RUN} || exit
has_agent() {{ read -r pid 2>/dev/null <{AGENT_PID} && kill -0 "$pid" 2>/dev/null; }}
trap 'told=yes; has_agent && kill "$pid"' TERM
left=$2
while has_agent && left=$2 || {{ [ -z "$told" ] && [ ! -e {ENDED_ITSELF} ] && [ $left -gt 0 ]; }}; do
  left=$((left - 1))
  has_agent || [ ! -e {AGENT_PID} ] || {{ rm {AGENT_PID}; {START_AGENT} & }}
  sleep 1 & wait $!
done
[ -n "$told" ] || {{ cat {ENDED_ITSELF} 2>/dev/null || echo {UNCLAIMED}; }} >/dev/termination-log
"""

Pod = Mapping[str, Any]


def manifest(box: Box, settings: Settings) -> dict[str, Any]:
    gpus = settings.gpus
    resource = _resource(settings)
    patience = str(int(patience_s(settings.boot_timeout)))
    pod = _pod(box, box.label, ["sh", "-c", _HOLDER, "sh", f"{box.root}/state", patience], settings)
    spec = pod["spec"]
    if settings.k8s_scheduler:
        spec["schedulerName"] = settings.k8s_scheduler
    if gpus.count:
        spec["containers"][0]["resources"]["limits"][resource] = str(gpus.count)
        if gpus.kind and gpus.kind != resource:
            spec["nodeSelector"] = {"nvidia.com/gpu.product": gpus.kind, **spec["nodeSelector"]}
    return pod


def cleanup_pod(box: Box, settings: Settings) -> dict[str, Any]:
    """Removes the box's folder from its volume. It needs no GPU, but may go where the box was."""
    return _pod(box, f"{box.label}-sweep", ["rm", "-rf", box.root], settings)


def is_over(pod: Pod) -> bool:
    return pod.get("status", {}).get("phase") in ("Succeeded", "Failed") or "terminated" in _state(pod)


def is_running(pod: Pod) -> bool:
    return "running" in _state(pod) and not is_over(pod)


def is_placed(pod: Pod) -> bool:
    return bool(pod["spec"].get("nodeName"))


def has_succeeded(pod: Pod) -> bool:
    return bool(_state(pod).get("terminated", {}).get("exitCode") == 0)


def was_unclaimed(pod: Pod) -> bool:
    return bool(_state(pod).get("terminated", {}).get("message", "").strip() == UNCLAIMED)


def is_hopeless(pod: Pod) -> bool:
    return _state(pod).get("waiting", {}).get("reason") in _HOPELESS


def why(pod: Pod) -> str:
    """Why it waits or has ended, in the cluster's words."""
    status = pod.get("status", {})
    state = _state(pod)
    conditions = {one["type"]: one for one in status.get("conditions", [])}
    unscheduled = conditions.get("PodScheduled") if not is_placed(pod) else None
    for source in (status, conditions.get("DisruptionTarget"), *state.values(), unscheduled):
        if source and source.get("reason"):
            message = re.split("(?: no new claims to deallocate,)? preemption: ", source.get("message") or "")[0]
            return last_lines(": ".join(filter(None, [source["reason"], message])))
    return "it is starting" if is_placed(pod) else f"no word from {last_lines(pod['spec'].get('schedulerName', ''))}"


def _resource(settings: Settings) -> str:
    return settings.gpus.kind if "/" in settings.gpus.kind else "nvidia.com/gpu"


def _state(pod: Pod) -> Mapping[str, Any]:
    containers = pod.get("status", {}).get("containerStatuses", [])
    return next((one.get("state", {}) for one in containers if one["name"] == CONTAINER), {})


def _pod(box: Box, name: str, command: list[str], settings: Settings) -> dict[str, Any]:
    disks: dict[str, dict[str, Any]] = {SCRATCH: {"emptyDir": {}}, "/dev/shm": {"emptyDir": {"medium": "Memory"}}}
    if box.offer.volume:
        disks[VOLUME] = {"persistentVolumeClaim": {"claimName": box.offer.volume.id}}
    wanted = {"cpu": settings.min_cpus and f"{math.ceil(settings.min_cpus * 1000)}m"}
    wanted["memory"] = settings.min_ram and f"{math.ceil(settings.min_ram * 1024)}Mi"
    amounts = {name: amount for name, amount in wanted.items() if amount}
    container = {
        "name": CONTAINER,
        "image": box.offer.image,
        "command": command,
        "resources": {"requests": amounts, "limits": dict(amounts)},
        "volumeMounts": [{"name": path.rpartition("/")[2], "mountPath": path} for path in disks],
        "terminationMessagePolicy": "FallbackToLogsOnError",
    }
    tolerations = [
        {
            "key": one.key,
            "operator": "Exists" if one.value is None else "Equal",
            "value": one.value,
            "effect": one.effect,
        }
        for one in settings.k8s_tolerations
    ]
    if settings.gpus.count:
        tolerations.append({"key": _resource(settings), "operator": "Exists", "effect": "NoSchedule"})
    labels = {
        "sidecar.istio.io/inject": "false",
        **settings.k8s_labels,
        "app.kubernetes.io/managed-by": "jupyter-gpuext",
    }
    return {
        "apiVersion": "v1",
        "kind": "Pod",
        "metadata": {"name": name, "labels": labels, "annotations": _NO_SIDECARS | settings.k8s_annotations},
        "spec": {
            "containers": [container],
            "volumes": [{"name": path.rpartition("/")[2], **source} for path, source in disks.items()],
            "nodeSelector": settings.k8s_selector,
            "tolerations": tolerations,
            "restartPolicy": "Never",
            "terminationGracePeriodSeconds": GRACE_S,
            "automountServiceAccountToken": False,
            "enableServiceLinks": False,
        },
    }
