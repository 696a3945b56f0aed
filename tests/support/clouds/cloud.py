"""What every simulated cloud has: stock, an account, and instances that take a moment to change state."""

import base64
import itertools
import math
import secrets
import threading
import time
from dataclasses import dataclass, field
from datetime import datetime, timezone
from typing import Any

from .api.service import Service
from .api.shapes import problems
from .box import Box
from .stock import Stock
from .volumes import Volume

TICK_S = 0.02
FAST = 1000
#: What a phase means for the bill. A halted box was powered off from inside, and is still charged for.
STATES = {
    "booting": "booting",
    "failed": "booting",
    "running": "running",
    "halted": "running",
    "stopping": "stopped",
    "stopped": "stopped",
    "deleting": "gone",
    "gone": "gone",
}


@dataclass
class StorageBill:
    """For what outlasts an instance."""

    hourly: float
    began: float = field(default_factory=lambda: time.monotonic())
    ended: float | None = None

    def end(self):
        self.ended = self.ended or time.monotonic()

    @property
    def usd(self):
        return self.hourly * ((self.ended or time.monotonic()) - self.began) / 3600


@dataclass(eq=False, repr=False)
class Instance:
    cloud: str
    id: Any
    label: str | None
    stock: Stock
    box: Box
    asked: dict  # the create request
    spot: bool = False
    foreign: bool = False
    boot_script: str | None = None
    key: str = field(default_factory=lambda: secrets.token_hex(16))  # valid for this instance alone
    phase: str = "booting"
    since: float = field(default_factory=lambda: time.monotonic())  # when the phase began
    created: float = field(default_factory=lambda: time.time())
    boots: int = 0
    hidden_for: int = 0
    preempted: bool = False
    history: list = field(default_factory=list)  # each phase, with when it began
    storage_bills: list = field(default_factory=list)

    def __post_init__(self):
        self.history.append((self.phase, self.since))

    @property
    def state(self):
        return STATES[self.phase]

    @property
    def home(self):
        return self.box.home

    def enter(self, phase):
        self.phase, self.since = phase, time.monotonic()
        self.history.append((phase, self.since))

    def bill_storage(self, hourly):
        self.storage_bills.append(bill := StorageBill(hourly))
        return bill

    def stretches(self, *states):
        """The length in seconds of each unbroken stay in any of `states`."""
        ends = [began for _, began in self.history[1:]] + [time.monotonic()]
        phases = [phase for phase, _ in self.history]
        # A reboot is part of the run that it interrupts.
        phases[1:] = ["running" if pair == ("running", "booting") else pair[1] for pair in itertools.pairwise(phases)]
        lengths = (end - began for (_, began), end in zip(self.history, ends, strict=True))
        stays = [(STATES[phase] in states, seconds) for phase, seconds in zip(phases, lengths, strict=True)]
        groups = itertools.groupby(stays, key=lambda stay: stay[0])
        return [sum(seconds for _, seconds in group) for inside, group in groups if inside]

    def __repr__(self):
        return f"<{self.cloud} instance {self.id} {self.label!r}, {self.phase}>"


class Cloud(Service):
    key_variable = ""
    #: Root gets a container, and any other user a VM.
    login = "ubuntu"
    default_region = ""
    #: Whether the API names an SSH port. If not, each box has an address of its own on the shared port.
    names_port = True
    billing_step_s = 1
    billed_states = ("booting", "running")
    #: USD per GB-month for the disk of a running box and of a stopped one. None means the stock's own price.
    disk_rates = (0, 0)

    def __init__(self, root, network):
        self.key = secrets.token_hex(24)
        self.stocks, self.instances = [], []
        self.page_size = 1000
        self.hidden_for = 0
        self.fast_clock = False
        self.transition_s = 0.2
        self.box_environ = {}  # more variables for new boxes
        self.image_environ = {}  # variables that a boot script has, and a login lacks
        self.lent = []  # files and folders of this machine that new boxes can read, as if their image had them
        self.volumes = []
        self._root, self._network = root, network
        self._ticker = threading.Thread(target=self._tick_until_closed, daemon=True)
        super().__init__()

    @property
    def key_env(self):
        return {self.key_variable: self.key}

    def stock(self, stock):
        stock.region = stock.region or self.default_region
        self.stocks.append(stock)
        return stock

    def add_volume(self, name, region=None, *, id=None):
        id = id or secrets.token_hex(5)
        self.volumes.append(Volume(id, name, region or self.default_region, self._root / f"volume-{id}"))
        return self.volumes[-1]

    def live(self):
        return [each for each in self.instances if each.state != "gone" and not each.foreign]

    def leftovers(self):
        with self.lock:
            return [*self.live(), *(f"{self.name} {thing}" for thing in self.belongings())]

    def billed(self, instance):
        """The cloud's own books: USD so far for compute, and for the disk while it was stopped."""
        running, stopped = (
            float(instance.stock.disk_price if rate is None else rate) * instance.box.disk_gb / 720
            for rate in self.disk_rates
        )
        step = self.billing_step_s
        seconds = sum(math.ceil(stay / step) * step for stay in instance.stretches(*self.billed_states))
        kept = sum(instance.stretches("stopped")) / 3600 * stopped + sum(bill.usd for bill in instance.storage_bills)
        return seconds / 3600 * (self.hourly(instance) + running), kept

    def hourly(self, instance):
        return instance.stock.usd

    def add_foreign(self, name):
        """A running instance in the same account that somebody else made. Nothing answers at its address."""
        with self.lock:
            instance = self.rent(Stock("A6000", "0.50", region=self.default_region), name, {}, foreign=True)
            instance.hidden_for = 0
            instance.enter("running")
            return instance

    def preempt(self, instance):
        with self.lock:
            instance.preempted = True
            self.destroy(instance)

    def close(self):
        super().close()
        if self._ticker.is_alive():
            self._ticker.join()
        with self.lock:
            for instance in self.instances:
                instance.box.remove()

    # For each cloud to fill in.

    def new_id(self):
        return secrets.token_hex(16)

    def belongings(self):
        """What was made through the API besides instances."""
        return []

    def equip(self, instance):
        """Gives a box its volumes, just before it gets power."""

    def boot(self, instance):
        """Brings up what the cloud runs on a box that has just got power."""
        raise NotImplementedError

    def watch(self, instance):
        """Called all the time for a running instance."""

    def powered_off(self, instance):
        instance.box.power_off()
        instance.enter("halted")

    # Requests.

    def presented_key(self, request):
        scheme, _, key = request.headers.get("Authorization", "").partition(" ")
        return key if scheme == "Bearer" else None

    def carries_account_key(self, request):
        return self.presented_key(request) == self.key

    def admit(self, request, keyless):
        if not request.account_key and not (keyless and self.presented_key(request) is None):
            raise self.error(401, "Invalid API key")

    def key_holder(self, request):
        """The instance whose own key came with the request."""
        return next((each for each in self.live() if each.key == self.presented_key(request)), None)

    def checked(self, body, shape, status=400):
        if found := problems(body, shape):
            raise self.error(status, "; ".join(found))
        return body

    def find(self, id):
        return next((each for each in self.instances if str(each.id) == str(id) and each.phase != "gone"), None)

    def listed(self, instances=None):
        """Those that a reading shows. It counts as one reading for each that is still hidden."""
        shown = []
        for each in [each for each in self.instances if each.phase != "gone"] if instances is None else instances:
            if each.hidden_for:
                each.hidden_for -= 1
            else:
                shown.append(each)
        return shown

    def read(self, id):
        """One instance as a reading shows it, even if it is gone, or None."""
        return next(iter(self.listed([each for each in self.instances if str(each.id) == id])), None)

    def page(self, items, cursor, limit, status=400):
        """The items from `cursor` on, and the next cursor or None."""
        try:
            start = int(base64.b64decode(cursor, validate=True).removeprefix(b"after:")) if cursor else 0
            end = start + min(int(limit), self.page_size)
        except ValueError:
            raise self.error(status, "invalid cursor or limit") from None
        if end <= start:
            raise self.error(status, "invalid limit")
        return items[start:end], base64.b64encode(b"after:%d" % end).decode() if end < len(items) else None

    # The life of an instance.

    def rent(self, stock, label, asked, *, id=None, disk_gb=None, count=None, **fields):
        box = Box(
            self._root / f"box-{secrets.token_hex(4)}",
            self._network,
            stock,
            login=self.login,
            own_port=self.names_port,
            count=count or stock.count,
            disk_gb=disk_gb or stock.disk_gb,
            fast_clock=self.fast_clock,
            environ=self.box_environ,
            lent=self.lent,
        )
        box.image_environ = dict(self.image_environ)
        id = id or self.new_id()
        self.instances.append(Instance(self.name, id, label, stock, box, asked, hidden_for=self.hidden_for, **fields))
        if not self._ticker.is_alive():
            self._ticker.start()
        return self.instances[-1]

    def stop(self, instance):
        if instance.state in ("booting", "running"):
            instance.box.power_off()
            instance.enter("stopping")

    def start(self, instance):
        instance.preempted = False
        instance.box.change_address()
        instance.enter("booting")

    def reboot(self, instance):
        instance.box.power_off()
        instance.enter("booting")

    def destroy(self, instance):
        if instance.state != "gone":
            instance.box.remove()
            instance.enter("deleting")

    def hours_running(self, instance):
        return (time.monotonic() - instance.since) * (FAST if instance.box.fast_clock else 1) / 3600

    def _tick_until_closed(self):
        while not self._closed.wait(TICK_S):
            with self.lock:
                for instance in self.instances:
                    try:
                        self._tick(instance)
                    except Exception:
                        self.note_crash()
                        instance.enter("failed")

    def _tick(self, instance):
        if instance.phase == "running" and not instance.foreign:
            actions = {"off": self.powered_off, "reboot": self.reboot, None: self.watch}
            actions[instance.box.take_power_request()](instance)
        elif time.monotonic() - instance.since < self.transition_s:
            return
        elif instance.phase == "booting" and instance.stock.gone == "late" and not instance.boots:
            instance.enter("failed")
        elif instance.phase == "booting" and instance.stock.boot != "never":
            self.equip(instance)
            instance.box.power_on()
            instance.boots += 1
            self.boot(instance)
            instance.box.run_cron()
            instance.enter("running")
        elif instance.phase in ("stopping", "deleting"):
            instance.enter(instance.state)


def timestamp(epoch=None):
    return datetime.fromtimestamp(epoch or time.time(), timezone.utc).strftime("%Y-%m-%dT%H:%M:%SZ")
