"""Fluidstack's API as SkyPilot's client uses it, and SkyPilot's price list for it."""

import csv
import io
import shlex

from tests.support.clouds.api.listener import Refusal, Reply
from tests.support.clouds.api.service import route
from tests.support.clouds.cloud import Cloud

STATUSES = {"booting": "pending", "running": "running", "stopped": "stopped", "gone": "terminated"}
COLUMNS = "InstanceType AcceleratorName AcceleratorCount vCPUs MemoryGiB Price Region GpuInfo SpotPrice"
#: In place of the Python that SkyPilot installs on a box: the same package, aimed at us. Its `ray stop` is left out.
RUNTIME = """#!/bin/sh
[ "$1" = -I ] || exit 0
exec {python} -I -c 'import sys
from sky.provision.fluidstack import fluidstack_utils
fluidstack_utils.ENDPOINT = "{url}/"
sys.argv = sys.argv[3:]
exec(sys.argv[0])' "$@"
"""


def gpu_type(stock):
    return f"{stock.gpu}_PCIE_{stock.card.gb}GB"


class Fluidstack(Cloud):
    name = "fluidstack"
    default_region = "NORWAY"
    names_port = False

    def __init__(self, root, network, python):
        self.ssh_keys, self._python = {}, python
        super().__init__(root, network)
        self.key = f"api_key{self.key}"

    def refusals(self):
        return {
            "error": self.error(500, "Internal server error"),
            "no_credit": self.error(403, "GPU quota exceeded: 0 of H100 allowed"),
        }

    def error(self, status, message):
        return Refusal(status, {"error": message})

    def presented_key(self, request):
        return request.headers.get("api-key")

    def boot(self, instance):
        python = instance.home / "skypilot-python"
        python.write_text(RUNTIME.format(python=shlex.quote(str(self._python)), url=self.url))
        python.chmod(0o755)
        (instance.home / ".sky").mkdir(exist_ok=True)
        (instance.home / ".sky" / "python_path").write_text(f"{instance.box.sandbox.home}/{python.name}\n")
        instance.box.sandbox.give_to_login(instance.home / ".sky")
        instance.box.authorize(self.ssh_keys[instance.asked["ssh_key"]])
        instance.box.serve_ssh()

    @route("GET", "/catalogs/v8/fluidstack/vms.csv", "offers", keyless=True)
    def price_list(self, request):
        writer = csv.writer(text := io.StringIO())
        writer.writerow(COLUMNS.split())
        for one in self.stocks:
            info = {"Gpus": [{"Name": one.gpu, "MemoryInfo": {"SizeInMiB": one.card.gb * 1024}}]}
            shape = [f"{gpu_type(one)}::{one.count}", one.gpu, one.count, one.cpus, one.ram_gb]
            writer.writerow([*shape, one.price, one.region, info, ""])
        return Reply(200, text.getvalue().encode(), {"Content-Type": "text/csv"})

    @route("GET", "/catalogs/v8/common/accelerators.csv", "offers", keyless=True)
    def gpu_names(self, request):
        rows = "".join(f"{one.gpu},['Fluidstack']\n" for one in self.stocks)
        return Reply(200, f"AcceleratorName,Clouds\n{rows}".encode(), {"Content-Type": "text/csv"})

    @route("GET", "/list_available_configurations", "offers")
    def plans(self, request):
        in_stock = [one for one in self.stocks if not one.gone]
        return [{"gpu_type": gpu_type(one), "gpu_counts": [one.count], "regions": [one.region]} for one in in_stock]

    @route("GET", "/ssh_keys", "keys")
    def keys(self, request):
        return [{"name": name, "public_key": key} for name, key in self.ssh_keys.items()]

    @route("POST", "/ssh_keys", "keys")
    def add_key(self, request):
        self.ssh_keys[request.body["name"]] = request.body["public_key"]
        return request.body

    @route("POST", "/instances", "create")
    def create(self, request):
        asked = request.body
        wanted = (asked["gpu_type"], asked["gpu_count"], asked["region"])
        stock = next(one for one in self.stocks if (gpu_type(one), one.count, one.region) == wanted)
        return {"id": self.rent(stock, asked["name"], asked).id}

    @route("GET", "/instances", "list")
    def list_instances(self, request):
        return [
            {
                "id": one.id,
                "name": one.label,
                "status": STATUSES[one.state],
                "ip_address": one.box.host,
                "ssh_port": one.box.port,
            }
            for one in self.listed()
        ]

    @route("DELETE", "/instances/{id}", "destroy")
    def delete(self, request, id):
        if not (instance := self.find(id)):
            raise self.error(404, "Instance not found")
        self.destroy(instance)
        return {}
