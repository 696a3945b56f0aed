"""One request to SkyPilot, in SkyPilot's own Python: a line of JSON comes in, and one goes out.

It imports nothing of ours. SkyPilot is called in this process and not through its API server, a daemon that would
outlive the hub. It reads its config on import, so the imports come late.
"""

from __future__ import annotations

import base64
import contextlib
import importlib
import importlib.metadata
import json
import math
import os
import re
import shutil
import signal
import sys
import threading
import time
import traceback
from collections.abc import Iterator
from pathlib import Path
from typing import Any

MAX_LOG_BYTES = 5 << 20
#: With these a box has no address that the laptop can reach.
_UNUSABLE_OPTIONS = ("use_internal_ips", "ssh_proxy_command", "ssh_tunnel", "remote_identity")
_COLOURS = re.compile(r"\x1b\[[0-9;]*m")


class Failure(Exception):
    """An expected failure, with a kind that `engine.py` turns into one of our errors."""

    def __init__(self, kind: str, reason: object) -> None:
        self.kind = kind
        self.reason = _COLOURS.sub("", str(reason))


class Driver:
    """One method for each request that `engine.py` can send."""

    def __init__(self, cloud: str) -> None:
        from sky.utils import registry

        self._name = cloud
        self._cloud = registry.CLOUD_REGISTRY.from_str(cloud)

    def check(self) -> bool:
        from sky.clouds import cloud

        try:
            works, reason = self._cloud.check_credentials(cloud.CloudCapability.COMPUTE)
        except Exception as error:
            works = False
            reason = error
        if not works:
            raise Failure("credentials", reason)
        return True

    def prices(self) -> list[dict[str, Any]]:
        from sky import catalog

        listed = catalog.list_accelerators(clouds=self._name, all_regions=True).values()
        rows = [row for named in listed for row in named if isinstance(row.instance_type, str)]
        # For a machine with several GPUs, some lists give the memory of one and some the sum.
        memory = {row.accelerator_name: _number(row.device_memory) for row in rows if row.accelerator_count == 1}
        return [
            {
                "instance_type": row.instance_type,
                "gpu": row.accelerator_name,
                "count": int(row.accelerator_count),
                "region": row.region,
                "gpu_memory_gb": memory.get(row.accelerator_name),
                "cpus": _number(row.cpu_count),
                "ram_gb": _number(row.memory),
                "price": _number(row.price),
                "spot_price": _number(row.spot_price),
            }
            for row in rows
            if row.accelerator_count >= 1 and not row.accelerator_name.startswith("tpu")
        ]

    def launch(
        self,
        cluster: str,
        region: str,
        instance_type: str,
        gpus: dict[str, int],
        spot: bool,
        disk_gb: int,
        **setup: Any,
    ) -> dict[str, Any]:
        import sky
        from sky import execution

        self.check()
        if setup["guard"]:
            _guard_before_set_up(setup["guard"], setup["set_up_file"])
        resources = sky.Resources(
            infra=f"{self._name}/{region}",
            instance_type=instance_type,
            accelerators=gpus,
            use_spot=spot,
            disk_size=disk_gb,
        )
        with self._provisioning(cluster, setup["share_credentials"]):
            execution.launch(sky.Task().set_resources(resources), cluster, stream_logs=False)
        return self._machine(cluster)

    def start(self, cluster: str, **setup: Any) -> dict[str, Any]:
        from sky import core

        with self._provisioning(cluster, setup["share_credentials"]):
            core.start(cluster, force=True)
        return self._machine(cluster)

    def states(self, clusters: list[str]) -> dict[str, str]:
        return {cluster: self._state(cluster) for cluster in clusters}

    def stop(self, cluster: str) -> str:
        from sky import core

        if self._state(cluster) in ("booting", "running"):
            core.stop(cluster)
        return self._state(cluster)

    def down(self, cluster: str, settle_s: float) -> bool:
        """Returns whether SkyPilot knew it, which it does from before it asks the cloud."""
        from sky import core, global_user_state

        if known := bool(global_user_state.get_handle_from_cluster_name(cluster)):
            time.sleep(settle_s)
            core.down(cluster)  # which holds its work against the cloud's list
        shutil.rmtree(Path.home() / ".sky" / "clients" / _user_of(cluster), ignore_errors=True)
        return known

    def _state(self, cluster: str) -> str:
        """Ask the cloud itself. SkyPilot's status would also ask its runtime on the box, which is not running."""
        from sky import global_user_state
        from sky.backends import backend_utils

        if not (handle := global_user_state.get_handle_from_cluster_name(cluster)):
            return "ending"
        backend_utils.check_owner_identity(cluster)
        nodes = backend_utils._query_cluster_status_via_cloud_api(handle, retry_if_missing=False)
        status = next((status.name for status, _ in nodes.values() if status), None)
        return {None: "ending", "UP": "running", "STOPPED": "stopped"}.get(status, "booting")

    def _machine(self, cluster: str) -> dict[str, Any]:
        from sky import global_user_state
        from sky.backends import backend_utils

        handle = global_user_state.get_handle_from_cluster_name(cluster)
        login = backend_utils.ssh_credential_from_yaml(handle.cluster_yaml, ssh_user=handle.ssh_user)
        return {
            "host": handle.head_ip,
            "port": handle.head_ssh_port,
            "user": login["ssh_user"],
            "private_key": Path(login["ssh_private_key"]).expanduser().read_text(),
            "price": handle.launched_resources.get_cost(3600),
        }

    @contextlib.contextmanager
    def _provisioning(self, cluster: str, share_credentials: bool) -> Iterator[None]:
        from sky import check, exceptions, global_user_state
        from sky.provision import instance_setup, provisioner

        if not share_credentials:
            check.get_cloud_credential_file_mounts = lambda excluded: {}
        # Its job queue has no work here, and both daemons listen on every address with no password.
        instance_setup.start_ray_on_head_node = instance_setup.start_skylet_on_head_node = lambda *_, **__: None
        refusals: list[str] = []
        provision = provisioner.bulk_provision

        def noting_refusals(*arguments: Any, **options: Any) -> Any:
            try:
                return provision(*arguments, **options)
            except Exception as error:
                refusals.extend([*(str(one.get("message")) for one in getattr(error, "errors", ())), str(error)])
                raise

        provisioner.bulk_provision = noting_refusals  # the error that SkyPilot raises says only that all was tried
        try:
            yield
        except exceptions.ResourcesUnavailableError as error:
            reason = str([*refusals, *error.failover_history, error][0])
            if global_user_state.get_handle_from_cluster_name(cluster):
                raise Failure("other", reason) from None
            raise Failure("quota" if "quota" in reason.lower() else "capacity", reason) from None


def _guard_before_set_up(guard: str, set_up_file: str) -> None:
    """Its set-up takes minutes, and is driven from the laptop. So the box first gets a copy of it, and our timer."""
    from sky.provision import instance_setup

    set_up = instance_setup.setup_runtime_on_cluster

    def piped(text: str, command: str) -> str:
        return f"echo {base64.b64encode(text.encode()).decode()} | base64 -d | {command}"

    def guarded(cluster: str, commands: list[str], *arguments: Any, **options: Any) -> None:
        copy = piped("".join(f"(\n{one}\n)\n" for one in commands), f"(umask 077; cat >~/{set_up_file})")
        set_up(cluster, [copy, piped(guard, "sh -s gpuext-guard"), *commands], *arguments, **options)

    instance_setup.setup_runtime_on_cluster = guarded


def _number(value: Any) -> float | None:
    return float(value) if value is not None and math.isfinite(value) and value > 0 else None


def _user_of(cluster: str) -> str:
    """SkyPilot has one SSH key for each user, so each box gets a user of its own."""
    return cluster[-8:]


def _configure(request: dict[str, Any]) -> None:
    """Of the user's own config, only the cloud's section counts, as for a VPC or a compartment."""
    import yaml

    cloud = request["cloud"]
    arguments = request["arguments"]
    section: dict[str, Any] = {}
    try:
        section = dict((yaml.safe_load(Path(request["user_config"]).read_text()) or {}).get(cloud) or {})
    except FileNotFoundError:
        pass
    except (OSError, ValueError, TypeError, AttributeError, yaml.YAMLError):
        raise Failure("credentials", f"{request['user_config']} cannot be read") from None
    section = {name: value for name, value in section.items() if name not in _UNUSABLE_OPTIONS}
    if arguments.get("identity"):
        section["remote_identity"] = "SERVICE_ACCOUNT"
    path = Path.home() / f"config-{os.getpid()}.yaml"
    path.write_text(json.dumps({"allowed_clouds": [cloud], **({cloud: section} if section else {})}))
    os.environ.update(SKYPILOT_GLOBAL_CONFIG=str(path), SKYPILOT_USER_ID=_user_of(arguments.get("cluster", "00000000")))


def _answer(request: dict[str, Any]) -> Any:
    try:
        found = importlib.metadata.version("skypilot")
    except importlib.metadata.PackageNotFoundError:
        raise Failure("engine", "it has no SkyPilot") from None
    if found != request["version"]:
        raise Failure("engine", f"it has SkyPilot {found}")
    _configure(request)
    import filelock
    from sky.skylet import constants

    if request["catalog_url"]:
        constants.HOSTED_CATALOG_DIR_URL = constants.HOSTED_CATALOG_DIR_URL_S3_MIRROR = request["catalog_url"]
    if request["url"]:
        module, name = request["url_constant"].split(":")
        setattr(importlib.import_module(module), name, request["url"] + "/")
    cluster = request["arguments"].get("cluster")
    # A release must not overtake a launch that is still dying.
    with filelock.FileLock(f"{cluster}.lock") if cluster else contextlib.nullcontext():
        return getattr(Driver(request["cloud"]), request["verb"])(**request["arguments"])


def _end(*_: object) -> None:
    with contextlib.suppress(Exception):
        import psutil

        for child in psutil.Process().children(recursive=True):
            with contextlib.suppress(psutil.Error):
                child.kill()
    (Path.home() / f"config-{os.getpid()}.yaml").unlink(missing_ok=True)
    os._exit(0)


def main() -> None:
    request = json.loads(sys.stdin.readline())
    hub = os.dup(0)
    reply = os.fdopen(os.dup(1), "w")
    os.chdir(Path.home())  # SkyPilot would read a `.sky.yaml` wherever the hub happens to be
    log = Path(request["log"])
    with open(log, "w" if log.exists() and log.stat().st_size > MAX_LOG_BYTES else "a") as file:
        os.dup2(file.fileno(), 1)
        os.dup2(file.fileno(), 2)
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    signal.signal(signal.SIGTERM, _end)
    threading.Thread(target=lambda: _end(os.read(hub, 1)), daemon=True).start()
    try:
        answer = {"result": _answer(request)}
    except Failure as failure:
        answer = {"failure": failure.kind, "reason": failure.reason}
    except Exception as error:
        traceback.print_exc()
        answer = {"failure": "other", "reason": Failure("other", str(error) or repr(error)).reason}
    json.dump(answer, reply)
    for stream in (reply, sys.stdout):
        stream.flush()
    _end()


if __name__ == "__main__":
    main()
