"""A box on Kubernetes: a pod that is named by its label, and with `--volume` a folder on a claim that outlasts it."""

from __future__ import annotations

import asyncio
import contextlib
import re
import time
from dataclasses import asdict, replace
from decimal import Decimal
from pathlib import Path
from typing import Any

from ....link.tasks import polls, uninterrupted
from ....link.transport import Transport
from ....model.capabilities import Capabilities
from ....model.errors import (
    AccessDenied,
    BoxGone,
    BoxStopped,
    NoCapacity,
    NotFound,
    Refused,
    Transient,
    Unreachable,
    UsageError,
)
from ....model.offers import Offer, Volume
from ....model.targets import Target
from ....model.text import quoted
from ....model.units import format_duration
from ....retry import retry
from ....system import private_dir
from ... import images
from ...abilities import Stop, Volumes
from ...base import LABEL_PREFIX, Access, Box, Provider
from . import pod as pods
from .api import Cluster, Exists, Place, find_place
from .pod_exec import PodExec

CONFIRM_S = pods.GRACE_S + 30
WATCH_S = 10
RETRY_S = 2
#: Besides `create`, which a dry run proves.
_NEEDED = (("get", ""), ("delete", ""), ("get", "exec"))


class Kubernetes(Stop, Volumes, Provider):
    """The provider for `k8s://` targets."""

    title = "Kubernetes"
    capabilities = Capabilities("pod", spot=True, can_stop=True, volumes=True)

    def __init__(self, state: Path) -> None:
        self._state = state

    async def settle(self, target: Target, access: Access) -> Target:
        place = await find_place(target, access)
        return replace(target, context=place.context, place=place.namespace)

    async def offers(self, target: Target, access: Access) -> list[Offer]:
        settings = access.settings
        place = await find_place(target, access)
        if settings.volume and not re.fullmatch(r"[a-z0-9][a-z0-9.-]{0,252}", settings.volume):
            raise UsageError(f"{quoted(settings.volume)} is not a claim's name. Take one from `kubectl get pvc`.")
        image = images.normal(settings.image) or ("rocm" if settings.gpus.kind.startswith("amd.com/") else "pytorch")
        volume = Volume("k8s", settings.volume, settings.volume, place.namespace) if settings.volume else None
        image = pods.IMAGES.get(image, image)
        offer = Offer("k8s", Decimal(0), spot=True, terms=asdict(place), image=image, volume=volume)
        trial = pods.manifest(Box("", target, offer, f"{LABEL_PREFIX}trial", pods.SCRATCH), settings)
        async with contextlib.AsyncExitStack() as stack:
            cluster = Cluster(place, access.environ)
            stack.push_async_callback(cluster.close)
            await cluster.call("POST", cluster.path("pods"), trial, dryRun="All")
            for verb, part in _NEEDED:
                await _check_allowed(cluster, verb, part)
            if volume:
                with contextlib.suppress(Refused):  # one may be allowed to use a claim, and not to read it
                    await cluster.call("GET", cluster.path("persistentvolumeclaims", volume.id))
        return [offer]

    def root(self, label: str, session: str, access: Access) -> str:
        return f"{pods.VOLUME}/.gpuext/{label}" if access.settings.volume else f"{pods.SCRATCH}/{LABEL_PREFIX}{session}"

    def volume_path(self, box: Box) -> str | None:
        return pods.VOLUME if box.offer.volume else None

    async def create(self, box: Box, access: Access) -> None:
        async with _Pods(box, access) as own:
            while True:
                pod = await own.find(box.label)
                if pod and (pods.is_over(pod) or "deletionTimestamp" in pod["metadata"]):
                    await own.remove(box.label)
                await own.make(pods.manifest(box, access.settings))
                pod = await own.wait(box.label)
                if pods.is_running(pod):
                    (private_dir(self._state) / box.id).touch()
                    return
                if not pods.was_unclaimed(pod):  # else its turn came and went while the laptop was away
                    raise Refused(f"The pod did not start: {pods.why(pod)}. Check --image, which needs sh.")

    start = create

    async def connect(self, box: Box, access: Access) -> Transport:
        async with _Pods(box, access) as own:
            try:
                pod = await own.find(box.label)
            except Transient as error:
                raise Unreachable(str(error)) from None
            if not pod or pods.is_over(pod):
                how = f"has ended ({pods.why(pod)})" if pod else "was deleted or evicted"
                raise (BoxStopped if box.offer.volume else BoxGone)(f"Its pod {how}.")
            return PodExec(own.hand_over(), box.label)

    async def stop(self, box: Box, access: Access) -> None:
        async with _Pods(box, access) as own:
            await own.remove(box.label, grace_s=pods.GRACE_S)

    async def destroy(self, box: Box, access: Access) -> None:
        has_run = self._state / box.id
        async with _Pods(box, access) as own:
            await own.remove(box.label)
            if box.offer.volume and (has_run.exists() or box.has_folder):
                await own.remove_folder()
        has_run.unlink(missing_ok=True)


class _Pods:
    """Those of one box."""

    def __init__(self, box: Box, access: Access) -> None:
        self._box = box
        self._access = access
        self._cluster = Cluster(Place(**(box.offer.terms or {})), access.environ)
        self._is_ours = True

    async def __aenter__(self) -> _Pods:
        return self

    async def __aexit__(self, *_: object) -> None:
        if self._is_ours:
            await self._cluster.close()

    def hand_over(self) -> Cluster:
        self._is_ours = False
        return self._cluster

    async def find(self, name: str) -> pods.Pod | None:
        with contextlib.suppress(NotFound):
            pod = await self._cluster.call("GET", self._cluster.path("pods", name))
            if pod["kind"] != "Pod":
                raise Transient(f"{self._cluster.place.context} did not answer with a pod. Try again later.")
            return pod
        return None

    async def make(self, manifest: dict[str, Any]) -> None:
        """The pod's name is fixed, so it is safe to ask again."""

        async def attempt() -> None:
            try:
                await uninterrupted(self._cluster.call("POST", self._cluster.path("pods"), manifest))
            except Exists:
                if not await self.find(manifest["metadata"]["name"]):  # it was a quota's counter that clashed
                    raise

        await retry(attempt, (Exists, Transient), (RETRY_S, RETRY_S))

    async def wait(self, name: str, *, until_over: bool = False) -> pods.Pod:
        """Until it runs or is over."""
        settings = self._access.settings
        began = time.monotonic()
        placed_at = None
        wait_s = CONFIRM_S if until_over else settings.wait
        reason = ""
        while placed_at or not wait_s or time.monotonic() - began < wait_s:
            try:
                pod = await self.find(name)
            except Transient as error:  # the place in the queue outlasts a dropped network
                if until_over:
                    raise
                self._access.progress(f"Looking for the pod again: {error}")
                await asyncio.sleep(WATCH_S)
                continue
            if not pod:
                raise NoCapacity(f"The pod was deleted before it ran{f' ({reason})' * bool(reason)}. Try again.")
            if pods.is_over(pod) or (pods.is_running(pod) and not until_over):
                return pod
            reason = pods.why(pod)
            now = time.monotonic()
            placed_at = placed_at or (now if pods.is_placed(pod) else None)
            if pods.is_hopeless(pod) or (placed_at and now - placed_at > settings.boot_timeout):
                raise Refused(f"The pod cannot start: {reason}. Check --image and --volume.")
            self._access.progress(f"Waiting for the pod: for {format_duration(now - began)}, {reason}")
            await self._cluster.wait_for_change(pod, min(1 + int(now - began), WATCH_S))
        raise NoCapacity(f"The pod did not start within {format_duration(wait_s)}: {reason}. Try again later.")

    async def remove(self, name: str, grace_s: int = 1) -> None:
        """With a grace of 0, the API would forget the pod without waiting for its end."""
        async for _ in polls(CONFIRM_S):
            with contextlib.suppress(NotFound, Transient):  # only a look confirms it
                await self._cluster.call("DELETE", self._cluster.path("pods", name), gracePeriodSeconds=str(grace_s))
            if not await self.find(name):
                return
        raise Transient(f"{self._cluster.place.context} still lists the pod {name}.")

    async def remove_folder(self) -> None:
        manifest = pods.cleanup_pod(self._box, self._access.settings)
        name = manifest["metadata"]["name"]
        try:
            await self._cluster.call("GET", self._cluster.path("persistentvolumeclaims", self._claim))
        except NotFound:
            return
        except (Refused, AccessDenied):
            pass
        try:
            await self.make(manifest)
            pod = await self.wait(name, until_over=True)
            if not pods.has_succeeded(pod):
                raise Transient(f"Could not remove {self._box.root} from {self._claim}: {pods.why(pod)}.")
        finally:
            await uninterrupted(self.remove(name))

    @property
    def _claim(self) -> str:
        return self._box.offer.volume.id if self._box.offer.volume else ""


async def _check_allowed(cluster: Cluster, verb: str, part: str) -> None:
    """So that no pod is made that we could not enter or end."""
    place = cluster.place
    about = {"namespace": place.namespace, "verb": verb, "resource": "pods", "subresource": part}
    review = {"kind": "SelfSubjectAccessReview", "spec": {"resourceAttributes": about}}
    try:
        reply = await cluster.call("POST", "/apis/authorization.k8s.io/v1/selfsubjectaccessreviews", review)
    except (Refused, NotFound):
        return
    if not reply.get("status", {}).get("allowed"):
        raise Refused(
            f"{place.context} does not let you {verb} pods{f'/{part}' * bool(part)} in {place.namespace}. "
            "Ask its administrator for create, get and delete on pods, and create and get on pods/exec."
        )
