"""The least that rents a box at each cloud, written without the product's adapters."""

import asyncio
import base64
import json
import ssl
from types import SimpleNamespace

import asyncssh

from tests.support import web
from tests.support.waiting import until

KEY = asyncssh.generate_private_key("ssh-ed25519", comment="ours")
PUBLIC_KEY = KEY.export_public_key().decode().strip()
NO_TLS = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)  # saves loading certificates for every client


def ssh(address, command, key=KEY, input=None):
    async def run():
        user, host, port = address
        options = {"known_hosts": None, "agent_path": None, "config": None, "gss_host": None}
        async with asyncssh.connect(host, port, username=user, client_keys=[key], **options) as connection:
            result = await connection.run(command, input=input)
            told = {name: getattr(result, name) for name in ("exit_status", "returncode", "stdout", "stderr")}
            return SimpleNamespace(**told, host_key=connection.get_server_host_key())

    return asyncio.run(run())


def answers(address):
    try:
        return ssh(address, "true").exit_status == 0
    except (OSError, asyncssh.Error):
        return False


class Customer:
    def __init__(self, clouds, name):
        self.cloud, self.port = clouds[name], int(clouds.urls["GPUEXT_SSH_PORT"])
        key = {"X-API-KEY": self.cloud.key} if name == "shadeform" else {"Authorization": f"Bearer {self.cloud.key}"}
        self.http = web.client(base_url=self.cloud.url, headers=key, verify=NO_TLS)

    def call(self, method, path, body=None, **query):
        response = self.http.request(method, path, json=body, params=query).raise_for_status()
        return response.json() if response.content else None

    def reach(self, id):
        address = until(lambda: self.address(id), 20)
        until(lambda: answers(address), 20)
        return address

    def tidy(self):
        """Deletes what `create` made besides the instance."""


class VastCustomer(Customer):
    def offers(self, **filters):
        return self.call("POST", "/api/v0/bundles/", filters)["offers"]

    def create(self, script="true", **fields):
        offer = self.offers(type="bid" if "price" in fields else "on-demand")[0]
        body = {"image": "ubuntu", "label": "ours", "runtype": "ssh_direct", "onstart": script, "disk": 100}
        id = self.call("PUT", f"/api/v0/asks/{offer['id']}/", body | fields)["new_contract"]
        self.call("POST", f"/api/v0/instances/{id}/ssh/", {"ssh_key": PUBLIC_KEY})
        return id

    def address(self, id):
        row = self.call("GET", f"/api/v0/instances/{id}/")["instances"]
        return "ports" in row and ("root", row["public_ipaddr"].strip(), int(row["ports"]["22/tcp"][0]["HostPort"]))

    def ids(self, **query):
        page = self.call("GET", "/api/v1/instances/", **query)
        rest = self.ids(after_token=page["next_token"]) if page["next_token"] else []
        return [row["id"] for row in page["instances"]] + rest

    def power(self, id, on):
        self.call("PUT", f"/api/v0/instances/{id}/", {"state": "running" if on else "stopped"})

    def destroy(self, id):
        self.call("DELETE", f"/api/v0/instances/{id}/")


class RunPodCustomer(Customer):
    def offers(self):
        return self.call("GET", "/catalog/gpus", include="AVAILABILITY", product="POD", count=1)["gpus"]

    def create(self, script="true", **fields):
        body = {
            "name": "ours",
            "image": "runpod/pytorch",
            "gpu": {"id": self.offers()[0]["id"]},
            "disk": 100,
            "ports": ["22/tcp"],
            "env": {"PUBLIC_KEY": PUBLIC_KEY},
            "args": json.dumps({"entrypoint": ["sh", "-c"], "cmd": [f"{script}\nexec /start.sh"]}),
        }
        return self.call("POST", "/pods", body | fields)["id"]

    def address(self, id):
        direct = self.call("GET", f"/pods/{id}")["ssh"]["direct"]
        return direct and (direct["username"], direct["host"], direct["port"])

    def ids(self, **query):
        page = self.call("GET", "/pods", **query)
        cursor = page["pagination"]["nextCursor"]
        return [row["id"] for row in page["pods"]] + (self.ids(cursor=cursor) if cursor else [])

    def power(self, id, on):
        self.call("POST", f"/pods/{id}/action", {"action": "start" if on else "stop"})

    def destroy(self, id):
        self.call("DELETE", f"/pods/{id}")


class LambdaCustomer(Customer):
    def offers(self):
        return [*self.call("GET", "/instance-types")["data"].values()]

    def create(self, script="true", **fields):
        offer = self.offers()[0]
        self.call("POST", "/ssh-keys", {"name": "ours", "public_key": PUBLIC_KEY})
        body = {
            "name": "ours",
            "region_name": offer["regions_with_capacity_available"][0]["name"],
            "instance_type_name": offer["instance_type"]["name"],
            "ssh_key_names": ["ours"],
            "user_data": f"#!/bin/sh\n{script}",
        }
        return self.call("POST", "/instance-operations/launch", body | fields)["data"]["instance_ids"][0]

    def address(self, id):
        row = self.call("GET", f"/instances/{id}")["data"]
        return "ip" in row and ("ubuntu", row["ip"], self.port)

    def ids(self):
        return [row["id"] for row in self.call("GET", "/instances")["data"]]

    def destroy(self, id):
        self.call("POST", "/instance-operations/terminate", {"instance_ids": [id]})

    def tidy(self):
        for key in self.call("GET", "/ssh-keys")["data"]:
            self.call("DELETE", f"/ssh-keys/{key['id']}")


class PaperspaceCustomer(Customer):
    def offers(self):
        self.call("GET", "/auth/session")
        assert self.call("GET", "/machine-availability", machineType="H100", region="ny2")["available"]
        templates = self.call("GET", "/os-templates")["items"]
        return [each for each in templates if each["availableMachineTypes"][0]["machineTypeLabel"] == "H100"]

    def create(self, script="true", **fields):
        authorize = f"mkdir -p /home/paperspace/.ssh; echo '{PUBLIC_KEY}' >>/home/paperspace/.ssh/authorized_keys"
        script = self.call("POST", "/startup-scripts", {"name": "ours", "script": f"{authorize}\n{script}"})
        body = {"name": "ours", "machineType": "H100", "region": "ny2", "diskSize": 100}
        body |= {"templateId": self.offers()[0]["id"], "startupScriptId": script["id"]}
        reply = self.call("POST", "/machines", body | fields)
        self.event = lambda: self.call("GET", f"/machine-events/{reply['event']['id']}")
        return reply["data"]["id"]

    def address(self, id):
        ip = self.call("GET", f"/machines/{id}")["publicIp"]
        return ip and self.event()["state"] == "done" and ("paperspace", ip, self.port)

    def ids(self, **query):
        page = self.call("GET", "/machines", **query)
        return [row["id"] for row in page["items"]] + (self.ids(after=page["nextPage"]) if page["hasMore"] else [])

    def power(self, id, on):
        self.call("PATCH", f"/machines/{id}/{'start' if on else 'stop'}", {})

    def destroy(self, id):
        self.call("DELETE", f"/machines/{id}")

    def tidy(self):
        for script in self.call("GET", "/startup-scripts")["items"]:
            self.call("DELETE", f"/startup-scripts/{script['id']}")


class ThunderCustomer(Customer):
    def offers(self):
        self.call("GET", "/v1/auth/validate")
        prices, status = self.call("GET", "/v2/pricing")["pricing"], self.call("GET", "/v2/status")["specs"]
        return [key for key in self.call("GET", "/v2/specs")["specs"] if prices[key] and status[key] == "available"]

    def create(self, script=None, **fields):
        body = {"gpu_type": self.offers()[0].split("_x")[0], "num_gpus": 1, "cpu_cores": 8, "disk_size_gb": 100}
        body |= {"template": "base", "public_key": PUBLIC_KEY}
        return str(self.call("POST", "/v1/instances/create", body | fields)["identifier"])

    def address(self, id):
        row = self.call("GET", "/v1/instances/list")[id]
        return "ip" in row and ("ubuntu", row["ip"], row["port"])

    def ids(self):
        return [*self.call("GET", "/v1/instances/list")]

    def destroy(self, id):
        self.call("POST", f"/v1/instances/{id}/delete")


class ShadeformCustomer(Customer):
    def offers(self):
        return self.call("GET", "/instances/types", available="true", sort="price")["instance_types"]

    def create(self, script="true", **fields):
        offer = self.offers()[0]
        encoded = {"base64_script": base64.b64encode(script.encode()).decode()}
        body = {
            "name": "ours",
            "cloud": offer["cloud"],
            "region": offer["availability"][0]["region"],
            "shade_instance_type": offer["shade_instance_type"],
            "shade_cloud": True,
            "ssh_key_id": self.call("POST", "/sshkeys/add", {"name": "ours", "public_key": PUBLIC_KEY})["id"],
            "launch_configuration": {"type": "script", "script_configuration": encoded},
        }
        return self.call("POST", "/instances/create", body | fields)["id"]

    def address(self, id):
        row = self.call("GET", f"/instances/{id}/info")
        return row["status"] == "active" and (row["ssh_user"], row["ip"], row["ssh_port"])

    def ids(self):
        return [row["id"] for row in self.call("GET", "/instances")["instances"]]

    def destroy(self, id):
        self.call("POST", f"/instances/{id}/delete")

    def tidy(self):
        for key in self.call("GET", "/sshkeys")["ssh_keys"]:
            if not key["is_default"]:
                self.call("POST", f"/sshkeys/{key['id']}/delete")


CUSTOMERS = {
    "vast": VastCustomer,
    "runpod": RunPodCustomer,
    "lambda": LambdaCustomer,
    "paperspace": PaperspaceCustomer,
    "thunder": ThunderCustomer,
    "shadeform": ShadeformCustomer,
}
