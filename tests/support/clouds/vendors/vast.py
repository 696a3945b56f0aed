"""Vast.ai: a marketplace of containers, on demand or by bid."""

import json
import operator
import re
import time

from tests.support.clouds.api.listener import Refusal
from tests.support.clouds.api.service import route
from tests.support.clouds.api.shapes import NUMBER, Shape, is_public_key, text
from tests.support.clouds.cloud import Cloud, timestamp
from tests.support.proxy import Proxy

NAMES = {
    "A100-40GB": "A100 PCIE",
    "A100-80GB": "A100 SXM4",
    "H100": "H100 SXM",
    "RTX4090": "RTX 4090",
    "A6000": "RTX A6000",
    "T4": "Tesla T4",
    "V100": "Tesla V100",
    "RTX5090": "RTX 5090",
}
FIRST_OFFER, FIRST_INSTANCE = 31_000_001, 47_000_001
HOST_SHARE = 4  # an offer is a quarter of its host, whose cores and RAM it reports whole
HOURS_A_MONTH = 720
ROWS_A_DAY, MOST_ROWS = 20_000, 512
COMPARISONS = {
    "eq": operator.eq,
    "neq": operator.ne,
    "gt": operator.gt,
    "gte": operator.ge,
    "lt": operator.lt,
    "lte": operator.le,
    "in": lambda value, values: value in list(values),
    "notin": lambda value, values: value not in list(values),
}
RUNTYPES = {
    *("ssh", "ssh_proxy", "ssh_direct", "ssh_direc ssh_proxy", "args"),
    *("jupyter", "jupyter_proxy", "jupyter_direct", "jupyter_proxy ssh_proxy", "jupyter_direc ssh_direc ssh_proxy"),
}
SEARCH = Shape(
    optional={
        "type": {"on-demand", "ondemand", "bid", "reserved"},
        "order": [[str]],
        "limit": int,
        "allocated_storage": NUMBER,
    }
)
CREATE = Shape(
    {"image": text(1024, 1)},
    {
        "label": text(256),
        "disk": NUMBER,
        "runtype": RUNTYPES,
        "price": NUMBER,
        "env": dict,
        "onstart": text(4048),
        "cancel_unavail": bool,
    },
)


def refusal(status, code, message):
    return Refusal(status, {"success": False, "error": code, "msg": message})


class Vast(Cloud):
    name = "vast"
    #: A key from a second factor, once its session has ended.
    expired_key = "expired"
    key_variable = "VAST_API_KEY"
    login = "root"
    default_region = "Oregon, US"
    disk_rates = (None, None)
    billed_states = ("running",)

    def __init__(self, *arguments):
        self.ssh_keys = {}
        #: How many offers its searches have returned today.
        self.rows_returned = 0
        #: While this is off, an instance is listed with the proxy alone.
        self.lists_direct_ports = True
        #: By instance, the proxy that leads to it.
        self.proxies = {}
        self.offline, self._lost_a_key = set(), set()
        super().__init__(*arguments)

    def refusals(self):
        return {
            "rate_limit": Refusal(429, b"API requests too frequent", {"Content-Type": "text/plain"}),
            "search_quota": refusal(429, "search_quota_exceeded", "Daily search quota exceeded"),
            "error": refusal(500, "server_error", "Something went wrong"),
            "no_credit": refusal(400, "insufficient_credit", "Your account lacks credit; see the billing page."),
        }

    def error(self, status, message):
        return refusal(status, {401: "auth_error", 404: "not_found"}.get(status, "invalid_args"), message)

    def find_handler(self, request):
        sent, request.path = request.path, request.path.removesuffix("/")
        respond = super().find_handler(request)
        request.path = sent
        return respond

    def admit(self, request, keyless):
        if self.presented_key(request) == self.expired_key:
            raise refusal(404, "auth_error", "Session expired. Please log in again.")
        holder = self.key_holder(request)
        own = holder and request.path.removesuffix("/") == f"/api/v0/instances/{holder.id}"
        if not (own or request.account_key or (keyless and self.presented_key(request) is None)):
            raise self.error(401, "Invalid user key")

    def new_id(self):
        return FIRST_INSTANCE + len(self.instances)

    def belongings(self):
        return [f"SSH key {id}" for id in self.ssh_keys]

    def hourly(self, instance):
        return instance.first_bid if instance.spot else _on_demand(instance.stock)

    def preempt(self, instance):
        """Outbid: the disk stays, and is charged for. `resume` lets the bid win again."""
        with self.lock:
            instance.preempted = True
            self.stop(instance)

    def go_offline(self, instance):
        """Its host is cut off, and starts nothing until the instance is taken out of `offline`."""
        with self.lock:
            self.offline.add(instance)
            instance.box.power_off()

    def close(self):
        super().close()
        for proxy in self.proxies.values():
            proxy.close()

    def _tick(self, instance):
        is_stuck = instance in self.offline or instance.stock.boot == "bad_image"
        if not is_stuck or instance.phase not in ("booting", "running"):
            super()._tick(instance)

    def resume(self, instance):
        with self.lock:
            if instance.state == "stopped" and instance.asked["price"] >= instance.stock.usd:
                self.start(instance)

    def boot(self, instance):
        instance.box.serve_ssh(instance.asked.get("runtype") != "args")
        if instance.stock.boot == "bad_modes":
            instance.box.authorize(re.search(r"'(ssh-ed25519 [^']+)'", instance.boot_script)[1])
            (instance.home / ".ssh/authorized_keys").chmod(0o666)
        if instance.boot_script and instance.stock.boot != "loses_key":
            variables = {name: str(value) for name, value in instance.asked.get("env", {}).items() if name[:1] != "-"}
            own = {"CONTAINER_ID": str(instance.id), "CONTAINER_API_KEY": instance.key}
            instance.box.run_script(instance.boot_script, variables | own)

    @route("GET", "/api/v0/users/current", "auth")
    def user(self, request):
        return {"id": 7, "email": "someone@example.com", "balance": 0.0, "credit": 25.0}

    @route("POST", "/api/v0/bundles", "offers", keyless=True)
    def search(self, request):
        body = self.checked(request.body, SEARCH)
        filters = {name: rule for name, rule in body.items() if name not in SEARCH.rules}
        if self.rows_returned >= ROWS_A_DAY:
            raise self.refusals()["search_quota"]
        rows = []
        for number, stock in enumerate(self.stocks, FIRST_OFFER):
            if stock.spot == (body.get("type") == "bid"):
                row = self._offer(number, stock, body.get("allocated_storage", 8))
                # A search knows an offer by this name only.
                known = {"ask_contract_id": number, "id": -1, "verified": stock.verified, "datacenter": stock.secure}
                known["geolocation"] = stock.region.rpartition(",")[2].strip()
                if self._matches(row | known, filters):
                    rows.append(row)
        for name, *direction in reversed(body.get("order", [])):
            if rows and name not in rows[0]:
                raise self.error(400, f"cannot order by {name}")
            rows.sort(key=operator.itemgetter(name), reverse=direction == ["desc"])
        rows = rows[: min(body.get("limit", 64), MOST_ROWS)]
        self.rows_returned += len(rows)
        return {"offers": rows}

    @route("PUT", "/api/v0/asks/{id}", "create")
    def create(self, request, id):
        body = self.checked(request.body, Shape())
        body = self.checked({name: value for name, value in body.items() if value is not None}, CREATE)
        stock = {str(number): stock for number, stock in enumerate(self.stocks, FIRST_OFFER)}.get(id)
        bid, disk = body.get("price"), max(body.get("disk", 10), 8)
        if bid is not None and not 0.001 <= bid <= 128:
            raise refusal(400, "invalid_price", "The bid must be between 0.001 and 128")
        if stock is None or disk > stock.disk_gb:
            raise refusal(404, "invalid_args", f"error 404/3603: no_such_ask Instance type by id {id} is not available")
        lost = bool(stock.gone) or (bid is not None and bid < stock.usd)
        if lost and (bid is None or (body.get("cancel_unavail") and stock.gone != "late")):
            raise refusal(410, "no_such_ask", f"error 410/3907: no_such_ask Instance type {id} is no longer available")
        instance = self.rent(
            stock, body.get("label"), body, disk_gb=disk, spot=bid is not None, boot_script=body.get("onstart")
        )
        instance.first_bid = bid  # a lower one never runs
        for key in self.ssh_keys.values():
            instance.box.authorize(key)
        if lost:
            instance.enter("stopped")
        return {"success": not lost, "new_contract": instance.id, "instance_api_key": instance.key}

    @route("GET", "/api/v1/instances", "list")
    def list_instances(self, request):
        try:
            filters = dict(json.loads(request.query.get("select_filters", "{}")))
            limit = min(int(request.query.get("limit", 25)), 25)
        except (ValueError, TypeError):
            raise self.error(400, "invalid select_filters or limit") from None
        rows = [row for row in map(self._row, self.listed()) if self._matches(row, filters)]
        page, token = self.page(rows, request.query.get("after_token"), limit)
        counts = {"instances_found": len(page), "total_instances": len(rows)}
        return {"success": True, **counts, "next_token": token, "instances": page}

    @route("GET", "/api/v0/instances/{id}", "list")
    def show(self, request, id):
        instance = self.read(id)
        return {"instances": self._row(instance) if instance and instance.phase != "gone" else None}

    @route(
        "PUT",
        "/api/v0/instances/{id}",
        lambda body: {"stopped": "stop", "running": "start"}.get(str(body.get("state")), "update"),
    )
    def manage(self, request, id):
        body = self.checked(request.body, Shape(optional={"state": {"stopped", "running"}, "label": text(256)}))
        instance = self._existing(id)
        instance.label = body.get("label", instance.label)
        if body.get("state") == "stopped":
            self.stop(instance)
        elif body.get("state") == "running" and instance.state == "stopped":
            if instance.stock.gone or (instance.spot and instance.asked["price"] < instance.stock.usd):
                return {"success": False, "msg": "Required resources are currently unavailable, state change queued."}
            self.start(instance)
        return {"success": True}

    @route("PUT", "/api/v0/instances/bid_price/{id}", "update")
    def change_bid(self, request, id):
        body = self.checked(request.body, Shape({"client_id": {"me"}, "price": float}))
        if not 0.001 <= body["price"] <= 32:
            raise refusal(400, "invalid_args", "The bid must be between 0.001 and 32")
        self._existing(id).asked["price"] = body["price"]
        return {"success": True}

    @route("DELETE", "/api/v0/instances/{id}", "destroy")
    def delete(self, request, id):
        self.destroy(self._existing(id))
        return {"success": True}

    @route("POST", "/api/v0/instances/{id}/ssh", "keys")
    def attach_key(self, request, id):
        instance, key = self._existing(id), self._public_key(request)
        if instance.stock.boot != "loses_key" or instance in self._lost_a_key:
            instance.box.authorize(key)
        self._lost_a_key.add(instance)
        return {"success": True, "msg": "SSH key added to instance."}

    @route("POST", "/api/v0/ssh", "keys")
    def add_key(self, request):
        id, key = max(self.ssh_keys, default=0) + 1, self._public_key(request)
        self.ssh_keys[id] = key
        return {"success": True, "key": {"id": id, "user_id": 7, "public_key": key, "created_at": timestamp()}}

    @route("GET", "/api/v0/ssh", "keys")
    def list_keys(self, request):
        return [{"id": id, "user_id": 7, "key": key} for id, key in self.ssh_keys.items()]

    @route("DELETE", "/api/v0/ssh/{id}", "keys")
    def delete_key(self, request, id):
        if not id.isdigit() or not self.ssh_keys.pop(int(id), None):
            raise refusal(400, "no_ssh_key", "No ssh key found")
        return {"success": True}

    def _public_key(self, request):
        key = self.checked(request.body, Shape({"ssh_key": str}))["ssh_key"]
        if not is_public_key(key):
            raise self.error(400, "Invalid SSH key")
        return key

    def _existing(self, id):
        instance = self.find(id)
        if not instance or instance.state == "gone":
            raise refusal(404, "no_such_instance", f"Instance {id} not found.")
        return instance

    def _matches(self, row, filters):
        try:
            return all(
                COMPARISONS[op](row[name], _as_kind_of(row[name], value))
                for name, rule in filters.items()
                for op, value in rule.items()
            )
        except (KeyError, TypeError, ValueError, AttributeError) as error:
            raise self.error(400, f"invalid filter: {error}") from None

    def _machine(self, stock, disk_gb, hourly):
        """The fields that an offer and an instance share."""
        disk_hourly = float(stock.disk_price) * disk_gb / HOURS_A_MONTH
        return {
            "machine_id": stock.machine or 5000 + (self.stocks.index(stock) if stock in self.stocks else -1),
            "host_id": 900,
            "gpu_name": NAMES.get(stock.gpu, stock.gpu),
            "gpu_arch": stock.card.vendor,
            "gpu_ram": stock.card.mib,
            "gpu_frac": 1 / HOST_SHARE,
            "num_gpus": stock.count,
            "cpu_arch": "arm64" if stock.is_arm else "amd64",
            "cpu_cores": stock.cpus * HOST_SHARE,
            "cpu_cores_effective": float(stock.cpus),
            "cpu_ram": stock.ram_gb * 1000 * HOST_SHARE,
            "direct_port_count": stock.direct_ports,
            "geolocation": stock.region,
            "verification": "verified" if stock.verified else "unverified",
            "reliability2": stock.reliability,
            "external": False,
            "rentable": True,
            "static_ip": True,
            "duration": 30 * 86400.0,
            "end_date": time.time() + 30 * 86400,
            "dlperf": 50.0,
            "score": 50 / (hourly + 0.01),
            "min_bid": stock.usd,
            "dph_base": hourly,
            "dph_total": hourly + disk_hourly,
            "storage_cost": float(stock.disk_price),
            "storage_total_cost": disk_hourly,
        }

    def _offer(self, id, stock, disk_gb):
        return self._machine(stock, disk_gb, _on_demand(stock)) | {
            "id": id,
            "ask_contract_id": id,
            "rented": False,
            "is_bid": stock.spot,
            "gpu_total_ram": stock.card.mib * stock.count,
            "compute_cap": round(float(stock.card.capability or 0) * 100),
            "cuda_max_good": float(stock.cuda),
            "disk_space": float(stock.disk_gb),
            "hosting_type": int(stock.secure),
            "reliability": stock.reliability,
            "vms_enabled": False,
            "inet_up": float(stock.net_mbit),
            "inet_down": float(stock.net_mbit),
            "inet_up_cost": float(stock.transfer_price),
            "inet_down_cost": float(stock.transfer_price),
        }

    def _row(self, instance):
        asked, box, runtype = instance.asked, instance.box, instance.asked.get("runtype", "ssh")
        intended = "running" if instance.state in ("booting", "running") else "stopped"
        loading = "loading" if time.monotonic() - instance.since > self.transition_s / 2 else None
        actual = {"booting": loading, "running": "running", "stopping": "running"}.get(instance.phase, "exited")
        row = self._machine(instance.stock, box.disk_gb, asked.get("price") or _on_demand(instance.stock)) | {
            "id": instance.id,
            "label": instance.label,
            "actual_status": actual,
            "intended_status": intended,
            "cur_state": intended,
            "next_state": intended,
            "status_msg": None,
            "is_bid": instance.spot,
            "image_uuid": asked.get("image", "ubuntu:24.04"),
            "image_runtype": runtype,
            "extra_env": [[name, str(value)] for name, value in asked.get("env", {}).items()],
            "onstart": instance.boot_script or "",
            "disk_space": float(box.disk_gb),
            "start_date": instance.created,
            "public_ipaddr": box.host + "\n",
            "ssh_host": box.host,
            "ssh_port": box.port - ("jupyter" in runtype),
        }
        if instance in self.offline:
            row["actual_status"] = "offline"
        if instance.stock.boot == "bad_image":
            row["status_msg"] = "Error response from daemon: pull access denied, repository does not exist"
        if not self.lists_direct_ports and instance not in self.proxies:
            self.proxies[instance] = Proxy(box.port)
        if instance in self.proxies:
            row["ssh_port"] = self.proxies[instance].port
        if instance.phase == "running" and "direc" in runtype and self.lists_direct_ports:
            row["ports"] = {"22/tcp": [{"HostIp": "0.0.0.0", "HostPort": str(box.port)}]}
        return row


def _as_kind_of(field, value):
    """Vast's SDK sends most numbers in a filter as text."""
    if isinstance(value, list):
        return [_as_kind_of(field, item) for item in value]
    return float(value) if isinstance(value, str) and type(field) in NUMBER else value


def _on_demand(stock):
    """Spot stock names the lowest bid. Without a bid, the same machine costs more."""
    return stock.usd * (2 if stock.spot else 1)
