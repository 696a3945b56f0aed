"""Requests to a Kubernetes API server, with the credentials of the user's kubeconfig."""

from __future__ import annotations

import asyncio
import contextlib
import importlib
import json
import os
import shutil
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any
from urllib.parse import urlsplit

import yaml

from ....link.tasks import within
from ....model.errors import AccessDenied, GpuextError, NotFound, Refused, Transient, UsageError
from ....model.targets import Target
from ....model.text import last_lines, printable, quoted, some, suggestion
from ...base import Access
from ...endpoints import check_allowed, proxy_for
from ...keys import user_home

TIMEOUT_S = 30
QUOTA_TRIES = 3
#: The first that can end a command's input. Kubernetes has had it on since 1.30.
EXEC_PROTOCOL = "v5.channel.k8s.io"
_BAD_CONFIG = (OSError, ValueError, LookupError, TypeError, AttributeError, AssertionError, yaml.YAMLError)


class Exists(Refused):
    """The API server answered that the object exists already."""


@dataclass(frozen=True)
class Place:
    """A box's context and namespace. They are fixed, so that another current context cannot make its pod look gone."""

    files: str
    context: str
    namespace: str
    server: str


async def _library() -> Any:
    try:
        return await asyncio.to_thread(importlib.import_module, "kubernetes_asyncio")
    except ImportError:
        raise UsageError(
            "k8s:// needs the kubernetes extra. Run `pip install 'jupyter-gpuext[kubernetes]'`, then `gpuext hub stop`."
        ) from None


def _network_errors() -> tuple[type[Exception], ...]:
    return importlib.import_module("aiohttp").ClientError, asyncio.TimeoutError


@contextlib.contextmanager
def _reading(files: str, library: Any) -> Iterator[None]:
    try:
        yield
    except library.config.ConfigException as error:
        step = "Check that `kubectl get pods` works."
        if str(error).startswith("exec: process"):  # as it does while the network is down
            raise Transient(f"The login of {files} failed: {last_lines(str(error))}. {step}") from None
        # Its other messages quote entries of the file, keys and all.
        raise AccessDenied(f"Cannot log in with {files}: an entry is missing or wrong. {step}") from None
    except _network_errors():
        raise
    except _BAD_CONFIG as error:
        why = (
            f"{error.strerror}: {error.filename}"
            if isinstance(error, OSError) and error.filename
            else "it is not valid"
        )
        raise UsageError(f"Cannot use the kubeconfig {files}: {why}. Check that `kubectl get pods` works.") from None


async def find_place(target: Target, access: Access) -> Place:
    library = await _library()
    home = user_home(access.environ)
    files = access.settings.kubeconfig or access.environ.get("KUBECONFIG") or str(home / ".kube" / "config")
    if not any(os.path.isfile(os.path.expanduser(file)) for file in files.split(os.pathsep)):
        raise UsageError(f"There is no kubeconfig at {files}. Get one for your cluster, or name it with --kubeconfig.")
    with _reading(files, library):
        merger = library.config.kube_config.KubeConfigMerger(files)
        contexts, clusters = (
            {str(entry.value["name"]): entry.value[kind] for entry in merger.config.value[f"{kind}s"]}
            for kind in ("context", "cluster")
        )
        # As for kubectl, the first file that names one counts.
        current = next(filter(None, (one.get("current-context") for one in merger.config_files.values())), "")
        name = target.context or current
        if name not in contexts:
            whole = f"{target.context}/{target.place}"
            hint = f" Did you mean k8s://{whole}/?" if whole in contexts else suggestion(name, contexts)
            what = f"no context {quoted(name, 200)}" if name else "no current context"
            raise UsageError(printable(f"{files} has {what}.{hint} It has {some(contexts, 8) or 'none at all'}."))
        namespace = target.place or str(contexts[name].get("namespace") or "default")
        return Place(files, name, namespace, str(clusters[contexts[name]["cluster"]]["server"]).rstrip("/"))


class Cluster:
    """A client of one API server. Close it when done."""

    def __init__(self, place: Place, environ: Mapping[str, str]) -> None:
        self.place = place
        self._environ = environ
        self._rest: Any = None
        self._options: dict[str, Any] = {}

    def path(self, kind: str, name: str = "") -> str:
        return f"/api/v1/namespaces/{self.place.namespace}/{kind}/{name}".rstrip("/")

    async def call(self, method: str, path: str, body: object = None, **query: str) -> dict[str, Any]:
        """Raises `NotFound` only if the API server itself says so, and not a proxy."""
        status, data = await self._send(method, path, body, query)
        if status == 401:  # a plug-in's token lasts some minutes
            await self.close()
            status, data = await self._send(method, path, body, query)
        for _ in range(QUOTA_TRIES):
            if status == 403 and b"exceeded quota" in data:  # a pod that has just gone still counts for a moment
                await asyncio.sleep(1)
                status, data = await self._send(method, path, body, query)
        try:
            reply = json.loads(data)
        except ValueError:
            reply = None
        if not isinstance(reply, dict) or "kind" not in reply:
            raise Transient(f"{self.place.context} answered {status}, and not as Kubernetes does. Try again later.")
        if status >= 300:
            raise self._error(status, last_lines(str(reply.get("message", ""))) or f"status {status}")
        return reply

    async def wait_for_change(self, pod: Mapping[str, Any], seconds: int) -> None:
        about = pod["metadata"]
        query = {"fieldSelector": f"metadata.name={about['name']}", "resourceVersion": about["resourceVersion"]}
        query |= {"watch": "1", "timeoutSeconds": str(seconds)}

        async def first_event(session: Any) -> bool:
            async with session.get(self.place.server + self.path("pods"), params=query, **self._options) as reply:
                return reply.status == 200 and b'"ERROR"' not in (await reply.content.readany())[:20]

        with contextlib.suppress(Transient):
            async with self._sending() as session:
                if await within(first_event(session), seconds + TIMEOUT_S):
                    return
        await asyncio.sleep(1)  # where the user may not watch

    async def open_exec(self, pod: str, container: str, argv: list[str]) -> Any:
        """A WebSocket."""
        query = [("container", container), *(("command", word) for word in argv)]
        query += [(stream, "true") for stream in ("stdin", "stdout", "stderr")]
        url = f"{self.place.server}{self.path('pods', pod)}/exec"
        async with self._sending() as session:
            opening = session.ws_connect(url, params=query, protocols=[EXEC_PROTOCOL], heartbeat=30, **self._options)
            return await within(opening, TIMEOUT_S)

    async def close(self) -> None:
        rest = self._rest
        self._rest = None
        if rest:
            await rest.close()

    async def _send(self, method: str, path: str, body: object, query: dict[str, str]) -> tuple[int, bytes]:
        async with self._sending() as session:
            request = session.request(method, self.place.server + path, json=body, params=query, **self._options)
            return await within(_read(request), TIMEOUT_S)

    @contextlib.asynccontextmanager
    async def _sending(self) -> Any:
        await _library()
        passing: tuple[type[Exception], ...] = (*_network_errors(), OSError)
        try:
            self._rest = self._rest or await self._log_in()
            yield self._rest.pool_manager
        except passing as error:
            status = getattr(error, "status", None)  # the text of such an error has the whole request in it
            why = f"it answered {status}" if status else last_lines(str(error)) or "it does not answer"
            raise Transient(f"Cannot reach {self.place.context}: {why}. Check your network or VPN.") from None

    async def _log_in(self) -> Any:
        library = await _library()
        place = self.place
        host = urlsplit(place.server).hostname or ""
        check_allowed(host, self._environ)
        with _reading(place.files, library):
            merger = library.config.kube_config.KubeConfigMerger(place.files)
            users = {entry.value["name"]: entry.value.get("user") or {} for entry in merger.config.value["users"]}
            context = merger.config["contexts"].get_with_name(place.context)["context"]
            if plug_in := users.get(context.safe_get("user"), {}).get("exec"):
                self._lend_environ(plug_in)
            # A refreshed OIDC token replaces the one that kubectl has, so it must be written back.
            keep = None if plug_in else lambda _: merger.save_changes()
            loader = library.config.kube_config.KubeConfigLoader(merger.config, place.context, None, None, keep)
            settings = library.client.Configuration()
            await within(loader.load_and_set(settings), 4 * TIMEOUT_S)
            if settings.host != place.server:
                raise AccessDenied(f"The context {place.context} no longer points at {place.server}. Put that back.")
            token = settings.api_key.get("BearerToken")
            self._options = {
                "headers": {"Authorization": token} if token else {},
                "proxy": settings.proxy or proxy_for(host, self._environ),
                "server_hostname": settings.tls_server_name,
            }
            # Many clusters' certificates lack extensions that Python 3.13 began to ask for, and kubectl does not.
            settings.disable_strict_ssl_verification = True
            return library.client.rest.RESTClientObject(settings)

    def _lend_environ(self, plug_in: dict[str, Any]) -> None:
        """The hub's own variables are those of whichever client started it."""
        ours = [{"name": name, "value": value} for name, value in self._environ.items() if "GPUEXT" not in name]
        plug_in["env"] = [*ours, *(plug_in.get("env") or [])]
        plug_in["command"] = shutil.which(plug_in["command"], path=self._environ.get("PATH")) or plug_in["command"]
        if not plug_in.get("args"):
            plug_in.pop("args", None)

    def _error(self, status: int, said: str) -> GpuextError:
        where = self.place.context
        if status == 401:
            return AccessDenied(f"{where} refused your credentials. Log in again, until `kubectl get pods` works.")
        if status == 404:
            return NotFound(f"{where} says: {said}. Check the name with kubectl.")
        if status == 409:
            return Exists(f"{where} says: {said}. Try again.")
        if status == 429 or status >= 500:
            return Transient(f"{where} failed: {said}. Try again later.")
        if "quota" in said:
            step = "Change --gpus, --min-cpus or --min-ram, or ask the cluster's administrator."
        else:
            step = "Ask the cluster's administrator." if status == 403 else "Correct the flag that it names."
        return Refused(f"{where} refuses: {said}. {step}")


async def _read(request: Any) -> tuple[int, bytes]:
    async with request as reply:
        return reply.status, await reply.read()
