"""RunPod's REST v2: containers, on demand only."""

import json
import re
import secrets
import shlex
import time
from decimal import Decimal
from http import HTTPStatus

from tests.support.clouds.api.listener import Refusal, Reply
from tests.support.clouds.api.service import route
from tests.support.clouds.api.shapes import Shape, problems, text
from tests.support.clouds.catalog import catalog_row
from tests.support.clouds.cloud import Cloud, timestamp
from tests.support.clouds.stock import obtainable

IDS = {"MI300X": "AMD Instinct MI300X OAM"}  # the others go by the driver's name
SHORT_NAMES = {
    "A100-40GB": "A100 SXM 40GB",
    "A100-80GB": "A100 SXM",
    "H100": "H100 SXM",
    "RTX4090": "RTX 4090",
    "A6000": "RTX A6000",
}
STATUSES = {"booting": "PROVISIONING", "running": "RUNNING", "stopped": "EXITED", "gone": "TERMINATED"}
ACTIONS = {
    "booting": ["stop", "terminate"],
    "running": ["stop", "restart", "terminate"],
    "stopped": ["start", "terminate"],
    "gone": [],
}
CLOUDS = {"SECURE", "COMMUNITY"}
VERSION = re.compile(r"\d+(\.\d+)?")
CATALOG = Shape(
    optional={
        "include": {"AVAILABILITY"},
        "product": {"POD", "CLUSTER", "SERVERLESS"},
        "cloud": CLOUDS,
        "count": re.compile(r"[1-9]\d*"),
        "minCudaVersion": VERSION,
        "countryCodes": re.compile("[A-Z]{2}(,[A-Z]{2})*"),
    }
)
CREATE = Shape(
    {
        "name": text(191, 1),
        "image": text(1024, 1),
        "gpu": Shape({"id": str}, {"count": range(1, 65), "minCudaVersion": VERSION}, closed=True),
    },
    {
        "args": str,
        "disk": range(1, 2**31),
        "env": dict,
        "ports": [re.compile(r"\d+/(tcp|http)")],
        "cloud": CLOUDS,
        "dataCenterIds": [str],
        "mounts": Shape(
            optional={
                "persistent": Shape({"size": range(10, 2**31), "path": str}),
                "network": [Shape({"volumeId": str, "path": re.compile("/.+")}, closed=True)],
            },
            closed=True,
        ),
        "registry": (str, type(None)),
        "globalNetworking": bool,
        "startJupyter": bool,
        "startSsh": bool,
    },
    closed=True,
)
MUTATION = re.compile(r'mutation\{(podStop|podTerminate|podResume)\(input:\{podId:"(\w+)"(,gpuCount:0)?\}\)(\{id\})?\}')
#: USD per GB-month for a pod's own volume disk, running and stopped. The price without GPUs is made up.
KEPT_RATES, WITHOUT_GPU = (0.10, 0.20), 0.2
NO_CAPACITY = "There are no instances currently available with the requested specifications."


class RunPod(Cloud):
    name = "runpod"
    base = "/v2"
    key_variable = "RUNPOD_API_KEY"
    login = "root"
    default_region = "US-KS-2"
    disk_rates = (0.10, 0)
    #: RunPod does not document whether a pod's own key may stop it.
    pod_key_stops = True
    #: Whether a pod whose GPU was taken starts without one, or is refused. Both are reported.
    starts_without_gpu = False

    def __init__(self, *arguments):
        #: By instance, its GPUs in each run.
        self._counts = {}
        super().__init__(*arguments)

    def stock(self, stock):
        if stock.spot:
            raise ValueError("RunPod sells no spot")
        stock.region = stock.region or (None if stock.secure else "US")
        return super().stock(stock)

    def catalog_rows(self):
        return [catalog_row(stock, _gpu_id(stock)) for stock in self.stocks if _version(stock.cuda) >= (12, 8)]

    def refusals(self):
        limited = self.error(429, "rate limit exceeded for the minute window")
        limited.reply.headers["Retry-After"] = 1
        return {
            "rate_limit": limited,
            "error": self.error(500, "internal error"),
            "no_credit": self.error(402, "insufficient balance"),
        }

    def error(self, status, message):
        body = {"title": HTTPStatus(status).phrase, "status": status, "detail": message}
        if status == 422:
            body |= {"detail": "Request validation failed.", "errors": message.split("; ")}
        return Refusal(status, body, {"Content-Type": "application/problem+json"})

    def admit(self, request, keyless):
        if request.headers.get("User-Agent", "Python-urllib").startswith("Python-urllib"):
            raise Refusal(403, b"error code: 1010", {"Content-Type": "text/plain"})
        if (holder := self.key_holder(request)) and request.path == "/graphql":
            if f'"{holder.id}"' not in request.body["query"]:
                raise self.error(403, "access denied")
        elif holder:
            own = request.path.removesuffix("/action") == f"/v2/pods/{holder.id}"
            if not own or (request.op == "stop" and not self.pod_key_stops):
                raise self.error(403, "access denied")
        else:
            super().admit(request, keyless)
        if request.method in ("GET", "DELETE") and request.raw:
            raise self.error(422, "a request body is not allowed")

    def new_id(self):
        return secrets.token_hex(7)

    def hourly(self, instance):
        return _per_gpu(instance.stock) * instance.box.count or WITHOUT_GPU

    def billed(self, instance):
        kept_gb = _kept(instance).get("size", 0)
        disks = (self.disk_rates[0] * instance.box.disk_gb + KEPT_RATES[0] * kept_gb) / 720
        runs = zip(instance.stretches(*self.billed_states), self._counts[instance], strict=True)
        compute = sum(seconds * ((_per_gpu(instance.stock) * count or WITHOUT_GPU) + disks) for seconds, count in runs)
        return compute / 3600, sum(instance.stretches("stopped")) / 3600 * KEPT_RATES[1] * kept_gb / 720

    def rent(self, *arguments, **options):
        instance = super().rent(*arguments, **options)
        self._counts[instance] = [instance.box.count]
        return instance

    def start(self, instance, *, with_gpus=True):
        instance.box.count = self._counts[instance][0] * (with_gpus and not instance.stock.gone)
        self._counts[instance].append(instance.box.count)
        super().start(instance)

    def find_handler(self, request):
        respond = super().find_handler(request)
        if (request.method, request.path) != ("POST", "/graphql"):
            return respond
        found = MUTATION.fullmatch(request.body["query"])
        request.op = {"podStop": "stop", "podResume": "start", "podTerminate": "destroy"}[found[1]]
        return lambda: self._mutate(request, *found.groups())

    def _mutate(self, request, name, id, without_gpus, fields):
        """Its errors come with status 200."""
        self.admit(request, False)
        instance = self.find(id)
        if bool(fields) == (name == "podTerminate") or (name == "podResume" and not without_gpus):
            raise self.error(400, "the mutation's fields are not as its guide has them")
        if not instance or instance.state == "gone" or (name == "podResume" and instance.phase != "stopped"):
            return {"errors": [{"message": "pod not found"}], "data": {name: None}}
        if name == "podResume":
            self.start(instance, with_gpus=False)
        else:
            getattr(self, request.op)(instance)
        return {"data": {name: fields and {"id": id}}}

    def equip(self, instance):
        for volume, path in self._mounts(instance.asked):
            instance.box.mount(volume, path)

    def boot(self, instance):
        if instance.asked["image"].startswith("runpod/"):
            instance.box.add_start_script()
        own = {"RUNPOD_POD_ID": instance.id, "RUNPOD_API_KEY": instance.key}
        instance.box.run_command(_command(instance.asked), instance.asked.get("env", {}) | own)

    def watch(self, instance):
        if instance.box.boot_has_ended():
            self.reboot(instance)
        else:
            instance.box.serve_ssh(_publishes_ssh(instance) and instance.box.asked_for_sshd())

    def stop(self, instance):
        super().stop(instance)
        instance.box.wipe(_kept(instance).get("path"))

    def reboot(self, instance):
        super().reboot(instance)
        instance.box.wipe(_kept(instance).get("path"))

    @route("GET", "/account/ssh-keys", "auth")
    def account_keys(self, request):
        return {"keys": []}

    @route("GET", "/catalog/gpus", "offers")
    def gpus(self, request):
        query = self.checked(request.query, CATALOG, 422)
        if ("include" in query) != ("product" in query):
            raise self.error(400, "include and product must be given together")
        return {"gpus": [self._gpu(id, query) for id in dict.fromkeys(map(_gpu_id, self.stocks))]}

    @route("GET", "/network-volumes", "other")
    def network_volumes(self, request):
        rows = [{"id": each.id, "name": each.name, "dataCenter": each.region} for each in self.volumes]
        return {"networkVolumes": [row | {"size": 100, "type": "STANDARD"} for row in rows]}

    @route("POST", "/pods", "create")
    def create(self, request):
        body = self.checked(request.body, CREATE, 422)
        self.checked(list(body.get("env", {}).values()), [str], 422)
        if len(body.get("env", {})) > 50:
            raise self.error(422, "body.env has more than 50 entries")
        try:
            command = _command(body)
        except ValueError as error:
            raise self.error(400, f"invalid args: {error}") from None
        if len(body.get("mounts", {})) > 1:
            raise self.error(400, "persistent and network mounts are mutually exclusive")
        gpu, count = body["gpu"], body["gpu"].get("count", 1)
        fitting = self._fitting(gpu["id"], body.get("cloud", "SECURE"), count, gpu.get("minCudaVersion"))
        for volume, _ in self._mounts(body):
            fitting = [stock for stock in fitting if stock.secure and stock.region == volume.region]
        stock = obtainable(sorted(fitting, key=lambda stock: stock.region not in body.get("dataCenterIds", [])))
        if not stock or stock.gone or body.get("disk", 0) > stock.disk_gb:
            raise self.error(400, NO_CAPACITY)
        script = command[-1] if body.get("args") else None
        instance = self.rent(stock, body["name"], body, count=count, disk_gb=body.get("disk", 20), boot_script=script)
        return Reply(201, self._pod(instance))

    @route("GET", "/pods", "list")
    def pods(self, request):
        query = self.checked(request.query, Shape(optional={"limit": re.compile(r"[1-9]\d{0,2}|1000")}), 422)
        page, cursor = self.page(self.listed(), query.get("cursor"), query.get("limit", 1000), 422)
        return {"pods": [*map(self._pod, page)], "pagination": {"nextCursor": cursor, "hasNextPage": bool(cursor)}}

    @route("GET", "/pods/{id}", "list")
    def pod(self, request, id):
        instance = self.read(id)
        if not instance or instance.phase == "gone":
            raise self.error(404, "pod not found")
        return self._pod(instance)

    @route(
        "POST",
        "/pods/{id}/action",
        lambda body: {"stop": "stop", "start": "start", "terminate": "destroy"}.get(str(body.get("action")), "other"),
    )
    def act(self, request, id):
        actions = {"start": self.start, "stop": self.stop, "restart": self.reboot, "terminate": self.destroy}
        action = self.checked(request.body, Shape({"action": set(actions)}, closed=True), 422)["action"]
        instance = self._existing(id)
        if action not in ACTIONS[instance.state]:
            raise self.error(409, f"cannot {action} a pod that is {STATUSES[instance.state]}")
        if action == "start" and instance.stock.gone and not self.starts_without_gpu:
            raise self.error(400, "There are not enough free GPUs on the host machine to start this pod.")
        actions[action](instance)
        return Reply(204) if action == "terminate" else self._pod(instance)

    @route("DELETE", "/pods/{id}", "destroy")
    def delete(self, request, id):
        self.destroy(self._existing(id))
        return Reply(204)

    def _mounts(self, asked):
        volumes, wanted = {each.id: each for each in self.volumes}, asked.get("mounts", {}).get("network", [])
        if any(each["volumeId"] not in volumes for each in wanted):
            raise self.error(400, "network volume not found")
        return [(volumes[each["volumeId"]], each["path"]) for each in wanted]

    def _existing(self, id):
        instance = self.find(id)
        if not instance or instance.state == "gone":
            raise self.error(404, "pod not found")
        return instance

    def _fitting(self, id, cloud, count=1, cuda=None):
        same = [stock for stock in self.stocks if _gpu_id(stock) == id and stock.secure == (cloud == "SECURE")]
        return [stock for stock in same if stock.count >= count and _version(stock.cuda) >= _version(cuda or "0")]

    def _gpu(self, id, query):
        pools = {cloud.lower(): self._fitting(id, cloud) for cloud in sorted(CLOUDS)}
        sample = (pools["secure"] or pools["community"])[0]
        row = {
            "id": id,
            "name": SHORT_NAMES.get(sample.gpu, sample.gpu),
            "pool": None,
            "manufacturer": sample.card.vendor.upper(),
            "memory": sample.card.gb,
            **{cloud: bool(pool) for cloud, pool in pools.items()},
            "price": {cloud: _per_gpu(pool[0]) if pool else 0 for cloud, pool in pools.items()},
            "maxCount": {cloud: max((stock.count for stock in pool), default=0) for cloud, pool in pools.items()},
        }
        if "include" in query:
            fitting = self._fitting(
                id, query.get("cloud", "SECURE"), int(query.get("count", 1)), query.get("minCudaVersion")
            )
            if countries := query.get("countryCodes"):
                fitting = [stock for stock in fitting if stock.region[:2] in countries.split(",")]
            row["availability"] = "HIGH" if fitting else "NONE"
            if centres := dict.fromkeys(stock.region for stock in fitting if stock.secure):
                row["dataCenters"] = [{"id": centre, "name": centre, "availability": "HIGH"} for centre in centres]
        return row

    def _pod(self, instance):
        stock, box, running = instance.stock, instance.box, instance.phase == "running"
        command = f"ssh root@{box.host} -p {box.port}"
        direct = {"host": box.host, "port": box.port, "username": "root", "command": command}
        defaults = {"args": "", "env": {}, "image": "runpod/base", "ports": [], "mounts": {}, "registry": None}
        return {name: instance.asked.get(name, default) for name, default in defaults.items()} | {
            "id": instance.id,
            "name": instance.label,
            "status": STATUSES[instance.state],
            "actions": ACTIONS[instance.state],
            "disk": box.disk_gb,
            "gpu": {"id": _gpu_id(stock), "count": box.count},
            "cloud": "SECURE" if stock.secure else "COMMUNITY",
            "dataCenterId": stock.region if stock.secure else None,
            "cudaVersion": stock.cuda,
            "ssh": {"proxy": None, "direct": direct if running and _publishes_ssh(instance) else None},
            "template": None,
            "cost": self.hourly(instance) if instance.state in ("booting", "running") else 0,
            "locked": False,
            "globalNetworking": {"enabled": False},
            "runtime": {"uptime": int(time.monotonic() - instance.since)} if running else None,
            "createdAt": timestamp(instance.created),
            "startedAt": timestamp(instance.created) if instance.boots else None,
        }


def _kept(instance):
    return instance.asked.get("mounts", {}).get("persistent", {})


def _gpu_id(stock):
    return stock.name or IDS.get(stock.gpu, stock.card.product)


def _per_gpu(stock):
    return float(Decimal(stock.price) / stock.count)


def _version(text):
    return tuple(map(int, text.split(".")))


def _publishes_ssh(instance):
    return "22/tcp" in instance.asked.get("ports", [])


def _command(asked):
    """What the container runs. As in Docker, a new entrypoint drops the image's own command."""
    args = asked.get("args", "")
    if not args.lstrip().startswith("{"):
        return shlex.split(args) or ["/start.sh"]
    given = json.loads(args)
    if found := problems(given, Shape(optional={"entrypoint": [str], "cmd": [str]}, closed=True), "args"):
        raise ValueError(found[0])
    return given.get("entrypoint", []) + given.get("cmd", []) or ["/start.sh"]
