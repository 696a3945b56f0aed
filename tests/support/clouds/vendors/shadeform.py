"""Shadeform: many clouds' VMs behind one key, some as spot, with a deadline instead of a stop."""

import base64
import re
import time
import uuid
from datetime import datetime

from tests.support.clouds.api.listener import Refusal, Reply
from tests.support.clouds.api.service import route
from tests.support.clouds.api.shapes import Shape, is_public_key, text
from tests.support.clouds.cloud import Cloud, timestamp
from tests.support.clouds.stock import obtainable

NAMES = {"A100-40GB": "A100", "A100-80GB": "A100_80G"}
RESOLD = ("hyperstack", "massedcompute", "crusoe", "scaleway", "vultr", "nebius", "latitude", "datacrunch")
SYSTEMS = ["ubuntu22.04_cuda12.8_shade_os", "ubuntu22.04_cuda12.4_shade_os", "ubuntu22.04"]
STATUSES = {
    "booting": "pending_provider",
    "failed": "error",
    "running": "active",
    "halted": "active",
    "deleting": "deleting",
    "gone": "deleted",
}
RFC_3339 = re.compile(r"\d{4}-\d\d-\d\dT\d\d:\d\d:\d\d(\.\d+)?(Z|[+-]\d\d:\d\d)")
THRESHOLDS = Shape(optional={"date_threshold": RFC_3339, "spend_threshold": re.compile(r"\d+(\.\d+)?")})
BASE64 = re.compile(r"([A-Za-z0-9+/]{4})*([A-Za-z0-9+/]{2}==|[A-Za-z0-9+/]{3}=)?")
CHANGEABLE = {"name": text(255, 1), "tags": [str], "auto_delete": THRESHOLDS, "alert": THRESHOLDS}
CREATE = Shape(
    {"cloud": str, "region": str, "shade_instance_type": str, "shade_cloud": bool, "name": str},
    {
        **CHANGEABLE,
        "rental_type": {"on_demand", "spot"},
        "os": set(SYSTEMS),
        "ssh_key_id": str,
        "envs": [Shape({"name": str, "value": str})],
        "launch_configuration": Shape({"type": {"script"}, "script_configuration": Shape({"base64_script": BASE64})}),
    },
)
MANAGED_KEY = {
    "id": "00000000-0000-4000-8000-000000000001",
    "name": "Shadeform Managed Key",
    "public_key": "ssh-ed25519 AAAAC3NzaC1lZDI1NTE5AAAAI" + "A" * 43,
    "is_default": True,
}


def conflict(code, message):
    return Refusal(409, {"error_code": code, "error": message})


class Shadeform(Cloud):
    name = "shadeform"
    base = "/v1"
    key_variable = "SHADEFORM_API_KEY"
    login = "shadeform"
    default_region = "montreal-canada-2"

    def __init__(self, *arguments):
        self.ssh_keys = {}
        super().__init__(*arguments)

    def stock(self, stock):
        """A type has one price in each cloud, so more stock of the same type goes to the next cloud."""
        taken = {each.cloud for each in self.stocks if (_type(each), each.spot) == (_type(stock), stock.spot)}
        stock.cloud = stock.cloud or next((each for each in RESOLD if each not in taken), f"cloud{len(taken)}")
        return super().stock(stock)

    def refusals(self):
        return {
            "rate_limit": self.error(429, "Too many requests"),
            "error": self.error(500, "Internal server error"),
            "no_credit": Refusal(402, {"error_code": "INSUFFICIENT_FUNDS", "error": "Insufficient wallet balance"}),
        }

    def error(self, status, message):
        return Refusal(status, {"message": message})

    def presented_key(self, request):
        return request.headers.get("X-API-KEY")

    def new_id(self):
        return str(uuid.uuid4())

    def belongings(self):
        return [f"SSH key {key['name']}" for key in self.ssh_keys.values()]

    def boot(self, instance):
        instance.box.serve_ssh()
        if instance.boot_script and instance.boots == 1:
            variables = {each["name"]: each["value"] for each in instance.asked.get("envs", [])}
            instance.box.run_script(instance.boot_script, variables)

    def watch(self, instance):
        if instance.box.boot_has_ended():  # systemd ends what is left of a unit
            instance.box.end_boot_processes()
        limits = instance.asked.get("auto_delete") or {}
        late = "date_threshold" in limits and time.time() >= _epoch(limits["date_threshold"])
        if late or self._spent(instance) >= float(limits.get("spend_threshold", "inf")):
            self.destroy(instance)

    def powered_off(self, instance):
        (self.preempt if instance.spot else super().powered_off)(instance)

    @route("GET", "/instances/types", "offers", keyless=True)
    def types(self, request):
        query = self.checked(request.query, Shape(optional={"sort": {"price"}, "available": {"true", "false"}}))
        groups = {}
        for stock in self.stocks:
            fields = {
                "cloud": stock.cloud,
                "region": stock.region,
                "gpu_type": _gpu(stock),
                "num_gpus": str(stock.count),
                "shade_instance_type": _type(stock),
            }
            if all(query.get(name, value) == value for name, value in fields.items()):
                groups.setdefault((stock.cloud, _type(stock)), []).append(stock)
        rows = [*map(_type_row, groups.values())]
        return {"instance_types": sorted(rows, key=lambda row: row["hourly_price"] if "sort" in query else 0)}

    @route("POST", "/instances/create", "create")
    def create(self, request):
        body = self.checked(request.body, CREATE)
        spot, key = body.get("rental_type") == "spot", self.ssh_keys.get(body.get("ssh_key_id"))
        if not body["shade_cloud"]:
            raise self.error(400, "No account is linked for this cloud")
        if not key and body.get("ssh_key_id") not in (None, MANAGED_KEY["id"]):
            raise self.error(404, "SSH key not found")
        wanted = body["cloud"], body["region"], body["shade_instance_type"], spot
        stock = obtainable(each for each in self.stocks if (each.cloud, each.region, _type(each), each.spot) == wanted)
        if not stock or stock.gone not in (False, "late"):
            raise conflict("OUT_OF_STOCK", "The instance type is not available in this region")
        launch = body.get("launch_configuration")
        script = launch and base64.b64decode(launch["script_configuration"]["base64_script"]).decode(errors="replace")
        instance = self.rent(stock, body["name"], dict(body), spot=spot, boot_script=script)
        if key:
            instance.box.authorize(key["public_key"])
        return {"id": instance.id}

    @route("GET", "/instances", "list")
    def list_instances(self, request):
        return {"instances": [*map(self._row, self.listed())]}

    @route("GET", "/instances/{id}/info", "list")
    def info(self, request, id):
        if not (instance := self.read(id)):
            raise self.error(404, "Instance not found")
        not_in_list = ("ssh_key_id", "auto_delete", "alert", "envs")
        return self._row(instance) | {name: instance.asked[name] for name in not_in_list if name in instance.asked}

    @route("POST", "/instances/{id}/update", "update")
    def update(self, request, id):
        instance, body = self._existing(id), self.checked(request.body, Shape())
        given = {name: value for name, value in body.items() if value is not None and name in CHANGEABLE}
        self.checked(given, Shape(optional=CHANGEABLE))
        instance.asked = {name: value for name, value in instance.asked.items() if name not in body} | given
        instance.label = given.get("name", instance.label)
        return Reply(200)

    @route("POST", "/instances/{id}/delete", "destroy")
    def delete(self, request, id):
        self.destroy(self._existing(id))
        return Reply(200)

    @route("GET", "/sshkeys", "keys")
    def list_keys(self, request):
        return {"ssh_keys": [MANAGED_KEY, *self.ssh_keys.values()]}

    @route("POST", "/sshkeys/add", "keys")
    def add_key(self, request):
        body, id = self.checked(request.body, Shape({"name": text(255, 1), "public_key": str})), self.new_id()
        if not is_public_key(body["public_key"]):
            raise self.error(400, "Invalid public key")
        self.ssh_keys[id] = {"id": id, "name": body["name"], "public_key": body["public_key"], "is_default": False}
        return {"id": id}

    @route("POST", "/sshkeys/{id}/delete", "keys")
    def delete_key(self, request, id):
        users = [each for each in self.instances if each.phase != "gone" and each.asked.get("ssh_key_id") == id]
        if users or id == MANAGED_KEY["id"]:
            raise conflict("SSH_KEY_IN_USE", "The SSH key is the default, or is in use by an instance")
        if not self.ssh_keys.pop(id, None):
            raise self.error(404, "SSH key not found")
        return Reply(200)

    def _existing(self, id):
        if not (instance := self.find(id)):
            raise self.error(404, "Instance not found")
        return instance

    def _spent(self, instance):
        return self.hours_running(instance) * instance.stock.usd if instance.state == "running" else 0

    def _row(self, instance):
        stock, asked = instance.stock, instance.asked
        rental = "spot" if instance.spot else "on_demand"
        row = {"tags": asked["tags"]} if "tags" in asked else {}
        if instance.preempted or instance.phase == "failed":
            row["status_details"] = "preempted" if instance.preempted else "The provider is out of capacity"
        return row | {
            "id": instance.id,
            "name": instance.label,
            "cloud": stock.cloud or RESOLD[0],
            "region": stock.region,
            "shade_instance_type": _type(stock),
            "cloud_instance_type": _type(stock).lower(),
            "cloud_assigned_id": instance.id[:8],
            "shade_cloud": True,
            "configuration": _configuration(stock) | {"os": asked.get("os", SYSTEMS[0])},
            "ip": instance.box.host if instance.state == "running" else "",
            "ssh_user": self.login,
            "ssh_port": instance.box.port,
            "status": STATUSES[instance.phase],
            "cost_estimate": f"{self._spent(instance):.4f}",
            "hourly_price": _on_demand_cents(stock),
            "rental_terms": {"rental_type": rental, "hourly_price": stock.price, "ending_at": None},
            "created_at": timestamp(instance.created),
            "deleted_at": timestamp() if instance.phase == "gone" else None,
        }


def _epoch(moment):
    return datetime.fromisoformat(re.sub(r"\.\d+", "", moment).replace("Z", "+00:00")).timestamp()


def _gpu(stock):
    return NAMES.get(stock.gpu, stock.gpu)


def _type(stock):
    return stock.name or _gpu(stock) + (f"x{stock.count}" if stock.count > 1 else "")


def _on_demand_cents(stock):
    """A type that is stocked only as spot still shows an on-demand price."""
    return stock.cents * (2 if stock.spot else 1)


def _configuration(stock):
    return {
        "gpu_type": _gpu(stock),
        "num_gpus": stock.count,
        "vram_per_gpu_in_gb": stock.card.gb,
        "gpu_manufacturer": stock.card.vendor,
        "interconnect": "pcie",
        "nvlink": False,
        "vcpus": stock.cpus,
        "memory_in_gb": stock.ram_gb,
        "storage_in_gb": stock.disk_gb,
    }


def _type_row(stocks):
    first, availability = min(stocks, key=lambda stock: stock.spot), []
    for region in dict.fromkeys(stock.region for stock in stocks):
        here = [stock for stock in stocks if stock.region == region]
        entry = {"region": region, "display_name": region.replace("-", " ").title(), "available": True}
        availability.append(entry | {"rental_type": "on_demand", "available": any(not each.spot for each in here)})
        availability += [entry | {"rental_type": "spot", "hourly_price": each.price} for each in here if each.spot]
    return {
        "cloud": first.cloud,
        "shade_instance_type": _type(first),
        "cloud_instance_type": _type(first).lower(),
        "configuration": _configuration(first) | {"os_options": SYSTEMS},
        "hourly_price": _on_demand_cents(first),
        "deployment_type": "vm",
        "availability": availability,
        "boot_time": {"min_boot_in_sec": 180, "max_boot_in_sec": 300},
    }
