"""Paperspace: VMs with no price list and no SSH keys, whose changes are reported as events."""

import secrets
import uuid
from dataclasses import dataclass

from tests.support.clouds.api.listener import Refusal
from tests.support.clouds.api.service import route
from tests.support.clouds.api.shapes import NUMBER, Shape, text
from tests.support.clouds.cloud import Cloud, Instance, timestamp
from tests.support.clouds.stock import obtainable

LABELS = {"A100-40GB": "A100", "A100-80GB": "A100-80G"}
REGIONS = {"ny2": "East Coast (NY2)", "ca1": "West Coast (CA1)", "ams1": "Europe (AMS1)"}
REGION = {*REGIONS, *REGIONS.values()}
DISK_SIZES = {50, 100, 250, 500, 1000, 2000, 4000, 8000, 12000, 16000}
OLDER_TYPES = [
    *("A100", "V100", "V100-32G", "V100-32Gx2", "V100-32Gx4", "GPU+"),
    *(gpu + several for gpu in ("A4000", "A5000", "A6000") for several in ("", "x2", "x4")),
    *(gpu + several for gpu in ("P4000", "P5000", "P6000", "RTX4000", "RTX5000") for several in ("", "x2", "x4")),
]
PLAIN, GENERAL = "t0nspur5", "tvimtol9"
#: Name, system, smallest disk, and the machine types that it suits. The plain one has no GPU driver.
TEMPLATES = {
    PLAIN: ("prod-u22-cpu-241018", "Ubuntu 22.04 Server", 50, ["C5", "C7", *OLDER_TYPES]),
    "twnlo3zj": ("mliab-u20-241101", "Ubuntu 20.04", 50, OLDER_TYPES),
    GENERAL: ("mliab-u22-241101", "Ubuntu 22.04", 100, ["A100-80Gx8"]),
    "tqqsxr6b": ("mliab-u22-241101-1x-a100", "Ubuntu 22.04", 100, ["A100-80G"]),
    "tilqt47t": ("mliab-u22-241108-1x-h100", "Ubuntu 22.04", 100, ["H100"]),
    "t7vp562h": ("mliab-u22-241108-h100", "Ubuntu 22.04", 100, ["H100x8"]),
}
USUAL_TYPES = {label for *_, labels in TEMPLATES.values() for label in labels}
CODES = {
    400: "BAD_REQUEST",
    401: "UNAUTHORIZED",
    403: "FORBIDDEN",
    404: "NOT_FOUND",
    409: "CONFLICT",
    429: "TOO_MANY_REQUESTS",
    500: "INTERNAL_SERVER_ERROR",
}
STATES = {"running": "ready", "stopping": "stopping", "stopped": "off", "deleting": "off"}
SHUTDOWN = {"autoShutdownEnabled": bool, "autoShutdownTimeout": range(1, 169), "autoShutdownForce": bool}
CREATE = Shape(
    {"name": text(255, 1), "machineType": str, "templateId": str, "region": REGION, "diskSize": DISK_SIZES},
    {
        **SHUTDOWN,
        **dict.fromkeys(("emailPassword", "startOnCreate", "enableNvlink", "takeInitialSnapshot"), bool),
        **dict.fromkeys(("autoSnapshotEnabled", "restorePointEnabled"), bool),
        "autoSnapshotSaveCount": NUMBER,
        "publicIpType": {"static", "dynamic", "none"},
        "startupScriptId": str,
        "networkId": str,
    },
    closed=True,
)
NO_CAPACITY = "We are currently out of capacity for the selected VM type. Try again in a few minutes."


@dataclass
class Event:
    name: str
    instance: Instance
    boots: int  # of the instance when the event began


class Paperspace(Cloud):
    name = "paperspace"
    base = "/v1"
    billing_step_s, disk_rates = 3600, (0.10, 0.10)
    key_variable = "PAPERSPACE_API_KEY"
    login = "paperspace"
    default_region = "ny2"
    names_port = False

    def __init__(self, *arguments):
        self.scripts, self._events = {}, {}
        super().__init__(*arguments)

    def stock(self, stock):
        if stock.spot or stock.region not in (None, *REGION):
            raise ValueError(f"Paperspace sells no spot, and only in {sorted(REGIONS)}")
        return super().stock(stock)

    def refusals(self):
        return {
            "rate_limit": self.error(429, "Too many requests."),
            "error": self.error(500, "Internal server error."),
            "no_credit": self.error(403, "Your team has an unpaid invoice. Update your payment method."),
        }

    def error(self, status, message):
        return Refusal(status, {"code": CODES[status], "message": message})

    def new_id(self):
        return "ps" + secrets.token_hex(5)

    def belongings(self):
        return [f"startup script {script['name']}" for script in self.scripts.values()]

    def boot(self, instance):
        instance.box.serve_ssh(instance.asked.get("publicIpType") != "none")
        if instance.asked["templateId"] == PLAIN:
            with open(instance.box.path("/run/box/facts"), "a") as facts:
                facts.write("vendor=none\n")
        script = self.scripts.get(instance.asked.get("startupScriptId"))
        if script and (instance.boots == 1 or not script.get("isRunOnce")):
            instance.box.run_script(script["script"])

    def watch(self, instance):
        asked = instance.asked
        if asked.get("autoShutdownEnabled") and self.hours_running(instance) >= asked.get("autoShutdownTimeout", 1):
            self.stop(instance)

    def powered_off(self, instance):
        self.stop(instance)

    @route("GET", "/auth/session", "auth")
    def session(self, request):
        unset = dict.fromkeys(("firstName", "lastName", "dtConfirmed"))
        flags = ("isPhoneVerified", "isPasswordAuthEnabled", "isQrCodeBasedMfaEnabled", "isQrCodeBasedMfaConfirmed")
        user = {"id": "u1", "analyticsId": 1, "email": "someone@example.com", "dtCreated": timestamp(), **unset}
        return {
            "user": user | dict.fromkeys(flags, False) | {"teamMemberships": [], "metadata": {}},
            "team": {"id": "t1", "analyticsId": 1, "namespace": "team", "isPrivate": True, "maxMachines": 10},
        }

    @route("GET", "/os-templates", "offers")
    def templates(self, request):
        rows = [
            {
                "id": id,
                "name": name,
                "agentType": "LinuxHeadless",
                "operatingSystemLabel": system,
                "defaultSizeGb": size,
                "availableMachineTypes": [{"machineTypeLabel": each, "isAvailable": True} for each in self._suits(id)],
                "dtCreated": "2024-11-01T00:00:00Z",
            }
            for id, (name, system, size, _) in TEMPLATES.items()
        ]
        return self._page(request, rows)

    @route("GET", "/custom-templates", "other")
    def custom_templates(self, request):
        return self._page(request, [])

    @route("GET", "/machine-availability", "offers")
    def availability(self, request):
        return {
            "available": bool(self._stock(self.checked(request.query, Shape({"machineType": str, "region": REGION}))))
        }

    @route("POST", "/machines", "create")
    def create(self, request):
        body = self.checked(request.body, CREATE)
        template, script = TEMPLATES.get(body["templateId"]), self.scripts.get(body.get("startupScriptId"))
        if not template or ("startupScriptId" in body and not script):
            raise self.error(404, f"{'Startup script' if template else 'Template'} not found.")
        if body["machineType"] not in self._suits(body["templateId"]) or body["diskSize"] < template[2]:
            raise self.error(400, "The template does not support this machine type or disk size.")
        stock = self._stock(body)
        if not stock or stock.gone not in (False, "late"):
            raise self.error(400, NO_CAPACITY)
        instance = self.rent(
            stock, body["name"], dict(body), disk_gb=body["diskSize"], boot_script=script and script["script"]
        )
        if not body.get("startOnCreate", True):
            instance.enter("stopping")
        return self._change("create", instance)

    @route("GET", "/machines", "list")
    def machines(self, request):
        return self._page(request, [*map(_machine, self.listed())])

    @route("GET", "/machines/{id}", "list")
    def machine(self, request, id):
        instance = self.read(id)
        if not instance or instance.phase == "gone":
            raise self.error(404, "Machine not found.")
        return _machine(instance)

    @route("PUT", "/machines/{id}", "update")
    def update(self, request, id):
        body, instance = self.checked(request.body, Shape({}, {"name": str, **SHUTDOWN}, True)), self._existing(id)
        instance.asked |= body
        instance.label = body.get("name", instance.label)
        return {"data": _machine(instance)}

    @route("PATCH", "/machines/{id}/stop", "stop")
    def stop_machine(self, request, id):
        self.stop(instance := self._existing(id))
        return self._change("stop", instance)

    @route("PATCH", "/machines/{id}/start", "start")
    def start_machine(self, request, id):
        instance = self._existing(id)
        if instance.phase != "stopped":
            raise self.error(409, "The machine is not off.")
        if instance.stock.gone:
            raise self.error(400, NO_CAPACITY)
        self.start(instance)
        return self._change("start", instance)

    @route("DELETE", "/machines/{id}", "destroy")
    def delete(self, request, id):
        self.destroy(instance := self._existing(id))
        return self._change("deactivate", instance)

    @route("GET", "/machine-events", "list")
    def events(self, request):
        rows = map(self._event, self._events)
        return self._page(request, [row for row in rows if request.query.get("machineId") in (None, row["machineId"])])

    @route("GET", "/machine-events/{id}", "list")
    def event(self, request, id):
        if id not in self._events:
            raise self.error(404, "Event not found.")
        return self._event(id)

    @route("POST", "/startup-scripts", "keys")
    def add_script(self, request):
        id = "sc" + secrets.token_hex(4)
        self.scripts[id] = self.checked(request.body, Shape({"name": str, "script": str}, {"isRunOnce": bool}, True))
        return self._script(id)

    @route("GET", "/startup-scripts", "keys")
    def list_scripts(self, request):
        return self._page(request, [*map(self._script, self.scripts)])

    @route("DELETE", "/startup-scripts/{id}", "keys")
    def delete_script(self, request, id):
        if id not in self.scripts:
            raise self.error(404, "Startup script not found.")
        row = self._script(id) | {"dtDeleted": timestamp()}
        del self.scripts[id]
        return row

    def _existing(self, id):
        instance = self.find(id)
        if not instance or instance.state == "gone":
            raise self.error(404, "Machine not found.")
        return instance

    def _suits(self, template):
        """Stock of a type that Paperspace does not really have goes with its general image."""
        unusual = sorted(set(map(_label, self.stocks)) - USUAL_TYPES) if template == GENERAL else []
        return TEMPLATES[template][3] + unusual

    def _stock(self, asked):
        wanted = asked["machineType"], REGIONS.get(asked["region"], asked["region"])
        return obtainable(each for each in self.stocks if (_label(each), _region(each)) == wanted)

    def _page(self, request, rows):
        limit = request.query.get("limit", "20")
        if limit.isdigit() and int(limit) > 120:
            raise self.error(400, "limit must be at most 120")
        rows = [row for row in rows if request.query.get("name") in (None, row["name"])]
        items, cursor = self.page(rows, request.query.get("after"), limit)
        return {"items": items, "hasMore": bool(cursor)} | ({"nextPage": cursor} if cursor else {})

    def _change(self, name, instance):
        id = str(uuid.uuid4())
        self._events[id] = Event(name, instance, instance.boots)
        return {"data": _machine(instance), "event": self._event(id)}

    def _event(self, id):
        event, instance = self._events[id], self._events[id].instance
        if event.name in ("create", "start"):
            done = instance.boots > event.boots or instance.phase == "stopped"
        else:
            done = instance.phase not in ("stopping", "deleting")
        failed = event.name == "create" and instance.phase == "failed"
        return {
            "id": id,
            "name": event.name,
            "state": "error" if failed else "done" if done else "in progress",
            "machineId": instance.id,
            "dtCreated": timestamp(instance.created),
            "dtStarted": timestamp(instance.created),
            "dtFinished": timestamp() if done or failed else None,
            "error": NO_CAPACITY if failed else None,
        }

    def _script(self, id):
        return {
            "id": id,
            "name": self.scripts[id]["name"],
            "description": None,
            "isEnabled": True,
            "isRunOnce": self.scripts[id].get("isRunOnce", False),
            "assignedMachineIds": [each.id for each in self.live() if each.asked.get("startupScriptId") == id],
            "dtCreated": timestamp(),
            "dtDeleted": None,
        }


def _label(stock):
    return stock.name or LABELS.get(stock.gpu, stock.gpu) + (f"x{stock.count}" if stock.count > 1 else "")


def _region(stock):
    return REGIONS.get(stock.region, stock.region)


def _machine(instance):
    stock, asked, ip_type = instance.stock, instance.asked, instance.asked.get("publicIpType", "dynamic")
    unused = ("autoSnapshotFrequency", "autoSnapshotSaveCount", "restorePointFrequency", "restorePointSnapshotId")
    return {
        **dict.fromkeys((*unused, "privateIp", "networkId", "reservation")),
        **dict.fromkeys(("autoSnapshotEnabled", "restorePointEnabled", "updatesPending"), False),
        "id": instance.id,
        "name": instance.label,
        "state": STATES.get(instance.phase, "starting" if instance.boots else "provisioning"),
        "os": "Ubuntu 22.04",
        "machineType": _label(stock),
        "agentType": "LinuxHeadless",
        "cpus": stock.cpus,
        "ram": stock.ram_gb * 2**30,
        "storageTotal": instance.box.disk_gb * 2**30,
        "storageUsed": 0,
        "accelerators": [{"name": stock.model, "memory": None, "count": stock.count}],
        "region": _region(stock),
        "publicIp": instance.box.host if instance.phase == "running" and ip_type != "none" else None,
        "publicIpType": ip_type,
        "autoShutdownEnabled": asked.get("autoShutdownEnabled", False),
        "autoShutdownTimeout": asked.get("autoShutdownTimeout"),
        "autoShutdownForce": asked.get("autoShutdownForce"),
        "usageRate": stock.usd,
        "storageRate": float(stock.disk_price) * instance.box.disk_gb,
        "dtCreated": timestamp(instance.created),
        "dtModified": timestamp(),
        "dtDeleted": timestamp() if instance.state == "gone" else None,
    }
