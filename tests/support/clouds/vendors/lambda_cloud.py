"""Lambda Cloud: VMs, on demand only, that cannot be stopped."""

import base64
import re
import secrets
import shutil

import asyncssh

from tests.support.clouds.api.listener import Refusal
from tests.support.clouds.api.service import route
from tests.support.clouds.api.shapes import Shape, is_public_key, text
from tests.support.clouds.catalog import catalog_row
from tests.support.clouds.cloud import Cloud
from tests.support.clouds.stock import obtainable

#: The end of the type's name, and the form factor in its description.
VARIANTS = {
    "A100-40GB": ("a100_sxm4", " SXM4"),
    "A100-80GB": ("a100_80gb_sxm4", " SXM4"),
    "H100": ("h100_sxm5", " SXM5"),
    "A10": ("a10", " PCIe"),
}
CODES = {400: "invalid-parameters", 401: "invalid-api-key", 404: "object-does-not-exist", 429: "rate-limited"}
ACTIONS = ("migrate", "rebuild", "restart", "cold_reboot", "terminate")
STATUSES = {
    "booting": "booting",
    "running": "active",
    "halted": "unhealthy",
    "deleting": "terminating",
    "gone": "terminated",
}
LAUNCH = Shape(
    {"region_name": str, "instance_type_name": str, "ssh_key_names": [str]},
    {
        "name": text(64),
        "hostname": re.compile("[a-z0-9][0-9a-z-]{0,62}"),
        "user_data": text(2**20),
        "image": Shape(optional={"id": str, "family": str}, closed=True),
        "file_system_names": [str],
        "tags": [Shape({"key": re.compile("[a-z][a-z0-9:-]{1,54}"), "value": text(128)})],
    },
)
GB_PER_GIB = 1.074
#: Each family's processors.
FAMILIES = {"lambda-stack-24-04": ("x86_64", "arm64"), "gpu-base-22-04": ("x86_64",)}
#: It bills what a filesystem holds. That is taken to be an environment with PyTorch, where it holds anything.
USED_GB, PER_GB_MONTH = 15, 0.20
MADE = "2026-01-01T00:00:00Z"


def refusal(status, code, message):
    return Refusal(status, {"error": {"code": code, "message": message}})


class Lambda(Cloud):
    name = "lambda"
    base = "/api/v1"
    billing_step_s, billed_states = 60, ("running",)
    key_variable = "LAMBDA_API_KEY"
    default_region = "us-east-1"
    names_port = False

    def __init__(self, *arguments):
        self.ssh_keys, self._made = {}, []
        super().__init__(*arguments)

    def stock(self, stock):
        if stock.spot:
            raise ValueError("Lambda sells no spot")
        return super().stock(stock)

    def catalog_rows(self):
        """Every type in every region, whatever the stock."""
        return [
            catalog_row(stock, name)
            | {"location": region, "memory": stock.ram_gb * GB_PER_GIB, "disk_size": stock.disk_gb * GB_PER_GIB}
            for name, (stock, *_) in self._types().items()
            for region in self._regions()
        ]

    def refusals(self):
        return {
            "rate_limit": self.error(429, "Too many requests."),
            "error": refusal(503, "provider/internal-unavailable", "The service is unavailable."),
            "no_credit": refusal(400, "global/quota-exceeded", "Quota exceeded."),
        }

    def error(self, status, message):
        return refusal(status, f"global/{CODES[status]}", message)

    def presented_key(self, request):
        basic = "Basic " + base64.b64encode(f"{self.key}:".encode()).decode()
        return self.key if request.headers.get("Authorization") == basic else super().presented_key(request)

    def belongings(self):
        made = [f"filesystem {volume.name}" for volume in self.volumes if volume in self._made]
        return [f"SSH key {key['name']}" for key in self.ssh_keys.values()] + made

    def destroy(self, instance):
        for volume in self._volumes_of(instance.asked):
            if volume in self._made and not volume.bill and any(volume.folder.iterdir()):
                volume.bill = instance.bill_storage(USED_GB * PER_GB_MONTH / 720)
        super().destroy(instance)

    def equip(self, instance):
        for volume in self._volumes_of(instance.asked):
            instance.box.mount(volume, _mount_point(volume))

    def boot(self, instance):
        instance.box.serve_ssh()
        if instance.boots == 1 and (instance.boot_script or "").startswith("#!"):
            instance.box.run_script(instance.boot_script)

    @route("GET", "/instance-types", "offers")
    def instance_types(self, request):
        return {
            "data": {
                name: {
                    "instance_type": _instance_type(stocks[0]),
                    "regions_with_capacity_available": [*map(_region, dict.fromkeys(each.region for each in stocks))],
                }
                for name, stocks in self._types().items()
            }
        }

    @route("GET", "/regions", "other")
    def regions(self, request):
        return {"data": [*map(_region, self._regions())]}

    @route("GET", "/images", "other")
    def images(self, request):
        rows = [
            {"id": f"{family}-{kind}-{region}", "family": family, "architecture": kind, "region": _region(region)}
            for family, kinds in FAMILIES.items()
            for kind in kinds
            for region in self._regions()
        ]
        same = {"created_time": MADE, "updated_time": MADE, "name": "image", "description": "", "version": "1"}
        return {"data": [row | same for row in rows]}

    @route("GET", "/file-systems", "other")
    def file_systems(self, request):
        return {"data": [*map(self._filesystem, self.volumes)]}

    @route("POST", "/filesystems", "other")
    def add_filesystem(self, request):
        body = self.checked(request.body, Shape({"name": re.compile("[a-zA-Z][0-9a-zA-Z-]{0,59}"), "region": str}))
        if any(each.name == body["name"] for each in self.volumes):
            raise refusal(400, "global/duplicate", "A filesystem with this name already exists.")
        self._made.append(self.add_volume(body["name"], body["region"]))
        return {"data": self._filesystem(self._made[-1])}

    @route("DELETE", "/filesystems/{id}", "other")
    def delete_filesystem(self, request, id):
        if not (volume := next((each for each in self.volumes if each.id == id), None)):
            raise self.error(404, "Filesystem was not found.")
        if self._filesystem(volume)["is_in_use"]:
            raise refusal(400, "filesystems/filesystem-in-use", "The filesystem is mounted.")
        self.volumes.remove(volume)
        shutil.rmtree(volume.folder)
        if volume.bill:
            volume.bill.end()
        return {"data": {"deleted_ids": [id]}}

    @route("POST", "/instance-operations/launch", "create")
    def launch(self, request):
        body = self.checked(request.body, LAUNCH)
        if len(body["ssh_key_names"]) != 1:
            raise self.error(400, "Exactly one SSH key must be specified.")
        keys = [key for key in self.ssh_keys.values() if key["name"] == body["ssh_key_names"][0]]
        stocks = self._types().get(body["instance_type_name"])
        if not keys or not stocks:
            raise self.error(404, f"The {'instance type' if keys else 'SSH key'} does not exist.")
        stock = obtainable(each for each in stocks if each.region == body["region_name"])
        if not stock or stock.gone:
            message = "Not enough capacity to fulfill launch request."
            raise refusal(400, "instance-operations/launch/insufficient-capacity", message)
        place = (_region(stock.region), "arm64" if stock.is_arm else "x86_64")
        suitable = [row for row in self.images(request)["data"] if (row["region"], row["architecture"]) == place]
        if not any(body.get("image", {}).items() <= row.items() for row in suitable):
            raise self.error(404, "The image does not exist.")
        if len(volumes := self._volumes_of(body)) != len(body.get("file_system_names", [])):
            raise self.error(404, "The filesystem does not exist.")
        if any(each.region != stock.region for each in volumes):
            raise refusal(400, "instance-operations/launch/file-system-in-wrong-region", "It is in another region.")
        instance = self.rent(stock, body.get("name"), body, boot_script=body.get("user_data"))
        instance.box.authorize(keys[0]["public_key"])
        return {"data": {"instance_ids": [instance.id]}}

    @route("GET", "/instances", "list")
    def list_instances(self, request):
        return {"data": [*map(_row, self.listed())]}

    @route("GET", "/instances/{id}", "list")
    def show(self, request, id):
        if not (instance := self.read(id)):
            raise self.error(404, "Specified instance does not exist.")
        return {"data": _row(instance)}

    @route("POST", "/instance-operations/terminate", "destroy")
    def terminate(self, request):
        instances = [*map(self.find, self.checked(request.body, Shape({"instance_ids": [str]}))["instance_ids"])]
        if not all(instances):
            raise self.error(404, "Specified instance does not exist.")
        for instance in instances:
            self.destroy(instance)
        return {"data": {"terminated_instances": [*map(_row, instances)]}}

    @route("GET", "/ssh-keys", "keys")
    def list_keys(self, request):
        return {"data": [*self.ssh_keys.values()]}

    @route("POST", "/ssh-keys", "keys")
    def add_key(self, request):
        body = self.checked(request.body, Shape({"name": text(64, 1)}, {"public_key": text(4096, 1)}))
        if any(key["name"] == body["name"] for key in self.ssh_keys.values()):
            raise refusal(400, "global/duplicate", "An SSH key with this name already exists.")
        public, secret = body.get("public_key"), {}
        if public is None:
            pair = asyncssh.generate_private_key("ssh-ed25519")
            public, secret = pair.export_public_key().decode(), {"private_key": pair.export_private_key().decode()}
        if not is_public_key(public):
            raise self.error(400, "Invalid public key.")
        id = secrets.token_hex(16)
        self.ssh_keys[id] = {"id": id, "name": body["name"], "public_key": public}
        return {"data": self.ssh_keys[id] | secret}

    @route("DELETE", "/ssh-keys/{id}", "keys")
    def delete_key(self, request, id):
        if not self.ssh_keys.pop(id, None):
            raise self.error(404, "The SSH key does not exist.")
        return {"data": {}}

    def _filesystem(self, volume):
        return {
            "id": volume.id,
            "name": volume.name,
            "mount_point": _mount_point(volume),
            "created": MADE,
            "created_by": {"id": "1", "email": "someone@example.com", "status": "active"},
            "is_in_use": any(
                each.phase != "gone" and volume in self._volumes_of(each.asked) for each in self.instances
            ),
            "region": _region(volume.region),
        }

    def _volumes_of(self, asked):
        return [each for each in self.volumes if each.name in asked.get("file_system_names", [])]

    def _types(self):
        types = {}
        for stock in self.stocks:
            types.setdefault(_instance_type(stock)["name"], []).append(stock)
        return types

    def _regions(self):
        return sorted({stock.region for stock in self.stocks})


def _mount_point(volume):
    return f"/lambda/nfs/{volume.name}"


def _region(name):
    return {"name": name, "description": name.replace("-", " ").title()}


def _instance_type(stock):
    suffix, form = VARIANTS.get(stock.gpu, (stock.gpu.lower().replace(" ", ""), ""))
    gpu = f"{stock.model} ({stock.card.gb} GB{form})" if stock.count else "N/A"
    return {
        "name": stock.name or f"gpu_{stock.count}x_{suffix}",
        "description": f"{stock.count}x {gpu}",
        "gpu_description": gpu,
        "price_cents_per_hour": stock.cents,
        "specs": {"vcpus": stock.cpus, "memory_gib": stock.ram_gb, "storage_gib": stock.disk_gb, "gpus": stock.count},
    }


def _row(instance):
    row = {
        "id": instance.id,
        "status": "preempted" if instance.preempted else STATUSES.get(instance.phase, "unhealthy"),
        "ssh_key_names": instance.asked.get("ssh_key_names", ["theirs"]),
        "file_system_names": instance.asked.get("file_system_names", []),
        "region": _region(instance.stock.region),
        "instance_type": _instance_type(instance.stock),
        "tags": instance.asked.get("tags", []),
        "actions": {action: {"available": instance.state == "running"} for action in ACTIONS},
    }
    if instance.label is not None:
        row["name"] = instance.label
    if instance.state == "running":
        row |= {"ip": instance.box.host, "jupyter_token": instance.key}
    return row
