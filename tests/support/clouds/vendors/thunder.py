"""Thunder Compute: instances with no label, no boot script and no stop but a snapshot, addressed by a small index."""

import itertools
import secrets
import shutil
import time
from dataclasses import dataclass
from pathlib import Path

import asyncssh

from tests.support.clouds.api.listener import Refusal, Reply
from tests.support.clouds.api.service import route
from tests.support.clouds.api.shapes import Shape, is_public_key
from tests.support.clouds.cloud import Cloud, Instance, StorageBill, timestamp
from tests.support.clouds.stock import obtainable

#: The type in keys and requests, and the display name.
NAMES = {
    "A100-40GB": ("a100", "NVIDIA A100 (40GB)"),
    "A100-80GB": ("a100xl", "NVIDIA A100 (80GB)"),
    "H100": ("h100", "NVIDIA H100"),
    "A6000": ("a6000", "RTX A6000"),
}
CODES = {
    400: "invalid_request",
    401: "unauthorized",
    402: "payment_required",
    403: "forbidden",
    404: "not_found",
    429: "rate_limited",
    500: "internal_error",
}
STATUSES = {"booting": "STARTING", "running": "RUNNING", "stopped": "STOPPED", "gone": "DELETING"}
TEMPLATES = {"base": {"displayName": "Base", "default": True}, "ollama": {"displayName": "Ollama"}}
CREATE = Shape(
    {"gpu_type": str, "num_gpus": int, "cpu_cores": int, "disk_size_gb": int, "template": str},
    {"public_key": str},
    closed=True,
)


@dataclass
class Snapshot:
    id: str
    name: str
    of: Instance
    folder: Path
    ready_at: float
    bill: StorageBill
    fails: bool

    @property
    def status(self):
        return "CREATING" if time.monotonic() < self.ready_at else "FAILED" if self.fails else "READY"


class Thunder(Cloud):
    name = "thunder"
    billing_step_s = 60
    key_variable = "TNR_API_TOKEN"
    #: How the list shows a create's key, which Thunder does not document: "full", "bare" (no comment) or None.
    echo_keys = "bare"
    #: So many of the next snapshots fail.
    failing_snapshots = 0

    def __init__(self, *arguments):
        self.rates = {"additional_vcpus": 0.04, "disk_gb": 0.0003, "snapshot_gb": 0.00007}
        self._indexes, self.snapshots = {}, []
        super().__init__(*arguments)

    def stock(self, stock):
        if stock.spot:
            raise ValueError("Thunder sells no spot")
        return super().stock(stock)

    def refusals(self):
        return {
            "rate_limit": self.error(429, "Too many requests"),
            "error": self.error(500, "Internal server error"),
            "no_credit": self.error(402, "Add a payment method or credit to create instances"),
        }

    def error(self, status, message):
        return Refusal(status, {"code": status, "error": CODES[status], "message": message})

    def admit(self, request, keyless):
        if not request.headers.get("User-Agent"):
            raise self.error(403, "Forbidden")
        if not keyless:
            super().admit(request, keyless)

    def new_id(self):
        return secrets.token_hex(4)

    def rent(self, *arguments, **options):
        taken = {self._indexes[each] for each in self.instances if each.phase != "gone"}
        instance = super().rent(*arguments, **options)
        self._indexes[instance] = next(index for index in itertools.count() if index not in taken)
        return instance

    def boot(self, instance):
        instance.box.serve_ssh()

    def belongings(self):
        return [f"snapshot {each.name}" for each in self.snapshots]

    def take_snapshot(self, instance, name):
        id, bill = self.new_id(), instance.bill_storage(self.rates["snapshot_gb"] * instance.box.disk_gb)
        ready_at, fails = time.monotonic() + self.transition_s, self.failing_snapshots > 0
        self.failing_snapshots -= fails
        self.snapshots.append(Snapshot(id, name, instance, self._root / f"snapshot-{id}", ready_at, bill, fails))
        instance.box.save_disk(self.snapshots[-1].folder)
        return self.snapshots[-1]

    def remove_snapshot(self, snapshot):
        self.snapshots.remove(snapshot)
        snapshot.bill.end()
        shutil.rmtree(snapshot.folder, ignore_errors=True)

    @route("POST", "/v1/snapshots/create", "other")
    def create_snapshot(self, request):
        body = self.checked(request.body, Shape({"instanceId": str, "name": str}, closed=True))
        if not (instance := self.find(body["instanceId"])) or instance.phase != "running":
            raise self.error(400, "The instance is not running")
        if any(each.name == body["name"] for each in self.snapshots):
            raise self.error(400, "A snapshot with this name exists")
        self.take_snapshot(instance, body["name"])
        return Reply(202, {"message": "Snapshot creation started"})

    @route("GET", "/v1/snapshots/list", "other")
    def list_snapshots(self, request):
        rows = [({"id": each.id, "name": each.name, "status": each.status}, each.of) for each in self.snapshots]
        return [row | {"createdAt": int(of.created), "minimumDiskSizeGb": of.box.disk_gb} for row, of in rows]

    @route("DELETE", "/v1/snapshots/{id}", "other")
    def delete_snapshot(self, request, id):
        if not (snapshot := next((each for each in self.snapshots if each.id == id), None)):
            raise self.error(404, "Snapshot not found")
        self.remove_snapshot(snapshot)
        return {"message": "Snapshot deleted successfully"}

    @route("GET", "/v1/auth/validate", "auth")
    def validate(self, request):
        return {"valid": True}

    @route("GET", "/v1/thunder-templates", "other", keyless=True)
    def templates(self, request):
        return TEMPLATES

    @route("GET", "/v2/pricing", "offers", keyless=True)
    def pricing(self, request):
        prices = {key: stock.usd for key, stock in self._offers().items()}
        aliases = {key.removesuffix("_x1"): price for key, price in prices.items()}
        return {"pricing": self.rates | aliases | prices}

    @route("GET", "/v2/specs", "offers", keyless=True)
    def specs(self, request):
        return {"specs": {key: _spec(stock) for key, stock in self._offers().items()}}

    @route("GET", "/v2/status", "offers", keyless=True)
    def status(self, request):
        return {"gpu_type": {}, "specs": dict.fromkeys(self._offers(), "available")}

    @route("POST", "/v1/instances/create", "create")
    def create(self, request):
        body = self.checked(request.body, CREATE)
        stock = self._offers().get(f"{body['gpu_type']}_x{body['num_gpus']}")
        if not stock:
            raise self.error(400, "Invalid GPU configuration")
        if body["cpu_cores"] not in _spec(stock)["vcpuOptions"] or not 100 <= body["disk_size_gb"] <= stock.disk_gb:
            raise self.error(400, "Invalid cpu_cores or disk_size_gb for this GPU configuration")
        ready = (each for each in self.snapshots if each.status == "READY")
        snapshot = next((each for each in ready if each.name == body["template"]), None)
        if body["disk_size_gb"] < snapshot.of.box.disk_gb if snapshot else body["template"] not in TEMPLATES:
            raise self.error(400, "Invalid template, or a disk that is too small for it")
        public, private = body.get("public_key"), ""
        if not public:
            pair = asyncssh.generate_private_key("ssh-ed25519")
            public, private = pair.export_public_key().decode(), pair.export_private_key().decode()
        if not is_public_key(public):
            raise self.error(400, "Invalid public key")
        if stock.gone:
            raise self.error(400, f"GPU configuration {body['gpu_type']} x{stock.count} is currently unavailable")
        comment = " ".join(public.split()[2:]) or None
        instance = self.rent(stock, comment, body | {"public_key": public}, disk_gb=body["disk_size_gb"])
        if snapshot:
            instance.box.load_disk(snapshot.folder)
        instance.box.authorize(public)
        return Reply(201, {"identifier": self._indexes[instance], "uuid": instance.id, "key": private})

    @route("GET", "/v1/instances/list", "list")
    def list_instances(self, request):
        return {str(self._indexes[each]): self._row(each) for each in self.listed()}

    @route("POST", "/v1/instances/{id}/add_key", "keys")
    def add_key(self, request, index):
        instance, key = self._at(index), self.checked(request.body, Shape({"public_key": str}))["public_key"]
        if not is_public_key(key):
            raise self.error(400, "Invalid public key")
        instance.box.authorize(key)
        return {"success": True, "uuid": instance.id}

    @route("POST", "/v1/instances/{id}/delete", "destroy")
    def delete(self, request, index):
        self.destroy(self._at(index))
        return {"message": "Instance deleted"}

    def _at(self, index):
        for instance in self.instances:
            if str(self._indexes[instance]) == index and instance.state != "gone":
                return instance
        raise self.error(404, "Instance not found")

    def _offers(self):
        keys = dict.fromkeys(map(_key, self.stocks))
        return {key: obtainable(each for each in self.stocks if _key(each) == key) for key in keys}

    def _row(self, instance):
        stock = instance.stock
        row = {
            "uuid": instance.id,
            "name": instance.label if instance.foreign else instance.id,
            "status": STATUSES[instance.state],
            "gpuType": _names(stock)[0],
            "numGpus": str(stock.count),
            "cpuCores": str(instance.asked.get("cpu_cores", stock.cpus)),
            "memory": str(stock.ram_gb),
            "storage": instance.box.disk_gb,
            "template": instance.asked.get("template", "base"),
            "createdAt": timestamp(instance.created),
        }
        if self.echo_keys and (key := instance.asked.get("public_key")):
            row["sshPublicKeys"] = [key.strip() if self.echo_keys == "full" else " ".join(key.split()[:2])]
        if instance.state == "running":
            row |= {"ip": instance.box.host, "port": instance.box.port}
        return row


def _names(stock):
    return NAMES.get(stock.gpu, (stock.gpu.lower().replace(" ", ""), stock.card.product))


def _key(stock):
    return f"{_names(stock)[0]}_x{stock.count}"


def _spec(stock):
    return {
        "displayName": _names(stock)[1],
        "gpuCount": stock.count,
        "vramGB": stock.card.gb,
        "vcpuOptions": [stock.cpus, 2 * stock.cpus],
        "ramPerVCPUGiB": max(stock.ram_gb // stock.cpus, 1),
        "storageGB": {"min": 100, "max": stock.disk_gb},
    }
