"""One laptop and its clouds, for a few sessions at once. It patches this process for good, so each gets its own."""

import asyncio
import contextlib
import email.utils
import functools
import json
import logging
import os
import random
import secrets
import sys
import threading
import time
import traceback
from collections import Counter, defaultdict
from types import SimpleNamespace
from urllib.parse import parse_qsl, urlsplit

from jupyter_gpuext import guard
from jupyter_gpuext.home import Home
from jupyter_gpuext.hub.billing import watchdog
from jupyter_gpuext.hub.core import Hub
from jupyter_gpuext.hub.files import box_files
from jupyter_gpuext.hub.session.lifecycle import Lifecycle
from jupyter_gpuext.hub.setup import environment
from jupyter_gpuext.hub.state.ledger import Ledger
from jupyter_gpuext.link.ssh import rented as ssh_rented
from jupyter_gpuext.model.errors import UnknownOutcome, Unreachable
from jupyter_gpuext.model.states import BoxState
from jupyter_gpuext.providers import http
from jupyter_gpuext.providers.catalog import cache as catalog
from tests.support.clouds import Clouds, Stock, cloud
from tests.support.clouds.api import listener

from . import audit
from .bounds import Bounds
from .boxes import Box
from .clocks import Clocks, Loop
from .connections import Connection, EmptyFolder
from .faults import Disk, InjectedFault, Tripwire
from .users import User

PROVIDERS = ["vast", "runpod", "lambda", "paperspace", "thunder", "shadeform"]
#: Its simulator takes longer for a request than the others do for a session.
AWS_CHANCE = 0.1
#: For each request, and for each create on top of that.
FAULTS, LOST_CREATE = {"rate_limit": 0.03, "error": 0.03, "timeout": 0.01, "lost_answer": 0.01}, 0.15
#: That the hub is killed at a point which it passes for the first time, and at any other.
FIRST_KILL, KILL = 0.08, 0.02
#: The mean time for which the laptop is awake between two mishaps.
MISHAP_EVERY_S = 350
#: That a laptop stays on, and starts a killed hub again at once. Its boxes are not preempted.
STAYS_ON_CHANCE = 0.3
#: That a user attaches `--with` another's session.
SHARES_CHANCE = 0.4
#: After the last user: longer than any idle time or `--keep-disk`, but for the default.
SETTLE_S, LONGEST_S = 2 * 3600, 30 * 86400


def _end_at_a_cloud_with_no_stop(sim, instance, *, keeps_work):
    """As the guard's lines of sh do it there."""
    label = instance.label
    if sim.name == "lambda" and keeps_work:
        instance.box.leave_copy()
        sim.ssh_keys[label] = {"id": label, "name": f"{label}-kept", "public_key": ""}
    elif keeps_work:
        machines = sum(one.label == label for one in sim.instances)
        name = f"{label}-{1000 * machines}-{len(sim.snapshots)}"
        sim.take_snapshot(instance, name).ready_at = 0
    elif sim.name == "thunder":
        for snapshot in [one for one in sim.snapshots if one.name.startswith(label)]:
            sim.remove_snapshot(snapshot)
    sim.destroy(instance)


class World:
    def __init__(self, root, seed, sessions, must_kill_at=(), *, is_calm=False):
        self.dice, self._must_kill_at = random.Random(seed), must_kill_at
        self.clocks = Clocks(self._tick)
        self.counts, self.passed, self.killed_at = Counter(), set(), set()
        self.problems, self.story, self.boxes, self.session_of = [], [], {}, {}
        #: The boxes that the ledger has had, each session's group, and by label the groups that came onto a machine.
        self.rows, self.shares, self.groups_on, self.started_for_work = set(), {}, defaultdict(set), set()
        #: What outlasts its box, by the name of the simulator's folder for it.
        self.disks = {}
        self.hub, self.is_calm, self._has_ended = None, is_calm, threading.Semaphore(0)
        self.folder, self.home = root / "project", Home(root / "state", root / "state" / "config.toml")
        self.folder.mkdir()
        self.home.create()
        self.stays_on = self.dice.random() < STAYS_ON_CHANCE
        #: A box was ended by another than the hub, or a hub was killed while what it had seen was in memory only.
        self.missed_an_end = False
        self.disk, self.tripwire = Disk(self.clocks, self.home.state), Tripwire(self.dice)
        #: By session, what its user last chose.
        self.setups, self.bounds, self.most_of_worst_case = {}, Bounds(self), 0.0
        self._patch(seed)
        self.clouds = Clouds(root / "clouds")
        self.providers = self.choose_providers()
        self.environ = {**self.clouds.urls, "GPUEXT_OFFLINE": "1", "HOME": str(root)}
        self._stock_up()
        self.users = [User(self, number) for number in range(sessions)]
        for number, user in enumerate(self.users[1:], 1):
            if self.dice.random() < SHARES_CHANCE:
                user.share_with(self.dice.choice(self.users[:number]))

    def choose_providers(self):
        """With whether each one's boxes may hold the account key."""
        names = self.dice.sample(PROVIDERS, 3) + ["aws"] * (self.dice.random() < AWS_CHANCE)
        return {name: self.dice.random() < 0.8 for name in names}

    def run(self):
        """Each hub has a thread, so that a kill can stop it dead, with no `finally` run."""
        while not self.counts["finished"] and not self.problems:
            threading.Thread(target=self._run_hub, daemon=True).start()
            self._has_ended.acquire()
            if not self.counts["finished"]:
                self._cut_links()
                try:
                    self.clocks.pass_without_hub(1 if self.stays_on else self.dice.choice([1, 1, 1, 30, 300, 3000]))
                except AssertionError:
                    if not self.problems:  # else it is reported with its world's name
                        raise

    def note(self, text):
        self.story.append(f"{self.clocks.true:9.1f} {text}")

    def complain(self, text):
        self.note(text)
        self.problems.append(text)

    def cell_starts(self, name, variables):
        self.counts["cells"] += 1
        if lost := self._user(name.partition("_")[0]).home - variables:
            self.complain(f"lost variables: {name} ran without {sorted(lost)}")

    def disk_removed(self, box, disk):
        for name in disk.variables if not box.may_lose_work and not box.is_silent else ():
            if not (user := self._user(name.partition("_")[0])).has_agreed_to_loss:
                user.owed.add(name)

    def _user(self, name):
        return next(user for user in self.users if user.name == name)

    def _stock_up(self):
        keys = {}
        for name, is_shared in self.providers.items():
            sim = self.clouds[name]
            sim.transition_s, sim._ticker = self.dice.uniform(5, 40), SimpleNamespace(is_alive=lambda: True)
            sim._conformance.note = lambda *_: None  # the contract suite does that
            sim._listener.answer = functools.partial(self._answer, sim)  # botocore comes over the wire
            sim.stock(Stock("H100", f"{self.dice.uniform(2, 3):.2f}", disk_price="0.10"))
            if name in ("vast", "shadeform", "aws"):
                sim.stock(Stock("H100", f"{self.dice.uniform(1, 2):.2f}", disk_price="0.10", spot=True))
            for label in ("somebody's", f"gpuext-ffffffff-{name}-0000000a"):
                sim.add_foreign(label)
            keys[name] = {"key": sim.key, "shared": is_shared}
        (self.home.state / "keys.json").write_text(json.dumps({"version": 1, "providers": keys}))

    # The hub's life.

    def _run_hub(self):
        try:
            Loop(self.clocks).run_until_complete(self._live())
        except BaseException:
            self.complain(f"the run broke: {traceback.format_exc()}")
        self._has_ended.release()

    async def _live(self):
        self.note("a hub starts")
        hub = self.hub = Hub(self.home)
        with hub.events.listening(self._on_event):
            await hub.start()
            mishaps = asyncio.ensure_future(self._have_mishaps())
            await asyncio.gather(*(user.act(hub) for user in self.users))
            mishaps.cancel()
            self.is_calm, self.disk.full_until = True, 0
            await asyncio.sleep(SETTLE_S)
            await audit.close_books(self)
        self.counts["finished"] = 1

    def _on_event(self, event):
        if event.type == "prompt":
            answer = "yes" if "Rent it all the same" in event.prompt.text else "no"
            self.note(f"asked: {event.prompt.text} {answer}")
            self.hub.events.answer(event.prompt.id, answer)
        elif event.type == "checkpoint":
            session = self.hub.sessions.open(event.session).session
            self._user(session.record.key).home |= set(session.checkpoints.find(session.record.head).variables)
        elif event.type in ("warning", "notice"):
            self.note(event.text)

    def _pass(self, point):
        is_new = point not in self.passed
        self.passed.add(point)
        is_hit = self.dice.random() < (FIRST_KILL if is_new else KILL) and not self.is_calm
        if is_hit or (is_new and point in self._must_kill_at):
            self.killed_at.add(point)
            self._kill(point)

    def _kill(self, where):
        self.note(f"KILLED {where}")
        self.counts["kills"] += 1
        self.missed_an_end |= not self.hub.ledger.is_on_disk
        self.hub.ledger.close()
        self._has_ended.release()
        threading.Event().wait()

    def _cut_links(self):
        for box in self.boxes.values():
            box.drop_connections()

    async def _have_mishaps(self):
        while not self.is_calm:
            await asyncio.sleep(self.dice.expovariate(1 / MISHAP_EVERY_S))
            odds = {self._jump: 3, self._reboot: 2, self._fill_disk: 2, self._silence: 2, self._rename_folder: 1}
            odds |= {} if self.stays_on else {self._suspend: 4, self._preempt: 4}
            self.dice.choices(list(odds), list(odds.values()))[0]()
            if self.dice.random() < 0.5:
                self.tripwire.arm(self._tripped)

    def _tripped(self, place):
        self.note(f"EXCEPTION at {place}")
        self.counts["exceptions in the watchdog"] += 1

    def _fill_disk(self):
        self.disk.full_until = self.clocks.true + self.dice.choice([20, 200, 1500])
        self.note(f"DISK is full until {self.disk.full_until:.0f}")
        self.counts["full disks"] += 1

    def _silence(self):
        for _, instance in self._running(lambda instance: True):
            box = instance.box
            box.silent_until = self.clocks.true + self.dice.choice([60, 900, LONGEST_S])
            box.is_frozen = self.dice.random() < 0.5
            self.note(f"SILENT until {box.silent_until:.0f}{', and frozen' * box.is_frozen}: {instance}")
            self.counts["silent boxes"] += 1
            box.drop_connections()

    def _rename_folder(self):
        self.counts["renamed folders"] += 1
        self.folder = self.folder.rename(self.folder.with_name(f"project-{self.counts['renamed folders']}"))
        self.note(f"RENAMED the folder to {self.folder.name}")

    def _suspend(self):
        seconds = self.dice.choice([40, 600, 600, 3600, 8 * 3600]) * self.dice.uniform(0.5, 1.5)
        self.note(f"SUSPENDED for {seconds:.0f} s")
        self.counts["suspends"] += 1
        self._cut_links()
        self.clocks.pass_without_hub(seconds)

    def _jump(self):
        was, self.clocks.error = self.clocks.error, self.dice.choice([0, 90, 3600, 86400]) * self.dice.choice([-1, 1])
        self.note(f"CLOCK is off by {self.clocks.error} s")
        self.counts["clock jumps"] += was != self.clocks.error

    def _preempt(self):
        for sim, instance in self._running(lambda instance: instance.spot):
            self.note(f"PREEMPTED {instance}")
            self.counts["preemptions"] += 1
            self.missed_an_end = True
            instance.box.may_lose_work = sim.name != "vast"
            sim.preempt(instance)

    def _reboot(self):
        for sim, instance in self._running(lambda instance: instance.cloud != "runpod"):  # which would wipe it
            self.note(f"REBOOTED {instance}")
            self.counts["reboots"] += 1
            sim.reboot(instance)

    def _running(self, fits):
        found = [(sim, one) for sim in self.clouds for one in sim.live() if one.phase == "running" and fits(one)]
        return self.dice.sample(found, min(len(found), 1))

    # The world's side.

    def _tick(self):
        if self.clocks.true > LONGEST_S:
            raise TimeoutError("a user has been waiting for weeks")
        moving = [
            (sim, instance)
            for sim in map(self.clouds.__getitem__, self.providers)
            for instance in sim.instances
            if instance.phase not in ("gone", "stopped") and not instance.foreign
        ]
        for sim, instance in moving:
            box = instance.box
            was, box.may_lose_work = box.may_lose_work, True
            sim._tick(instance)  # with the provider's own timer
            box.may_lose_work = was
            if instance.phase == "running":
                box.tick(lambda way, sim=sim, instance=instance: self._guard_asks(sim, instance, way))
        audit.check_for_doubles(self, [instance for _, instance in moving])
        self.bounds.check({audit.label_of(self, one): one for _, one in moving if one.state in ("booting", "running")})
        return guard.TICK_S if moving else 600

    def _guard_asks(self, sim, instance, way):
        if self.dice.random() > sum(FAULTS.values()):
            self.note(f"the guard's {way} of {instance}")
            self.counts[f"guard's {way}"] += 1
            self.missed_an_end = True
            if sim.name in ("lambda", "thunder"):
                _end_at_a_cloud_with_no_stop(sim, instance, keeps_work=way == "stop")
            else:
                (sim.powered_off if sim.name == "aws" else getattr(sim, way))(instance)

    def _answer(self, service, request):
        """Returns None where no answer comes."""
        self.clocks.hurry()
        service.find_handler(request)
        chances = FAULTS | ({"lost_answer": LOST_CREATE} if request.op == "create" else {})
        is_spared = self.is_calm or service is self.clouds.catalog
        (how,) = self.dice.choices([None, *chances], [1, *(chance * (not is_spared) for chance in chances.values())])
        if how:
            self.counts["lost create answers" if (request.op, how) == ("create", "lost_answer") else how] += 1
            self.note(f"FAULT {how} for {service.name} {request.op}")
            service.fail("any", "lost_request" if how == "timeout" else how)
        reply = service._answer(request)
        service.heal()
        service.requests.clear()
        return reply

    async def _send(self, method, url, environ, *, title, **options):
        parts, body = urlsplit(url), options.get("json")
        service = next(one for one in (*self.clouds, self.clouds.catalog) if parts.port == urlsplit(one.url).port)
        query = dict(parse_qsl(parts.query)) | {name: str(one) for name, one in (options.get("params") or {}).items()}
        headers = {"User-Agent": http.USER_AGENT, "Content-Type": "application/json", **options.get("headers", {})}
        request = listener.Request(
            method, parts.path, query, headers, b"" if body is None else json.dumps(body).encode()
        )
        await asyncio.sleep(0.1)
        reply = self._answer(service, request)
        if request.op in ("create", "start", "stop", "destroy"):
            self._pass(f"with a {request.op} under way")
        headers = {"date": self._date(), **(reply.headers if reply else {})}
        await asyncio.sleep(0.1 if reply else http.TIMEOUT_S)
        if not reply:
            raise UnknownOutcome(f"{title} did not answer. Try again.")
        content = reply.body if isinstance(reply.body, bytes) else json.dumps(reply.body).encode()
        return http.Reply(f"{method} {parts.path}", reply.status, content, headers)

    def _date(self, *_):
        return email.utils.formatdate(self.clocks.world.time(), usegmt=True)

    async def _log_in(self, address, private_key, host_key):
        await asyncio.sleep(0.3)
        if not self.boxes[address.host].is_reachable or self.boxes[address.host].is_silent:
            raise Unreachable(f"Cannot reach {address}: no answer.")
        return Connection(self.boxes[address.host]), "a host key"

    async def _provision(self, transport, plan, progress):
        await asyncio.sleep(self.dice.choice([10, 20, 150]))

    def _patch(self, seed):
        world, ids, fire, save_box = self, random.Random(seed), Lifecycle._fire, Ledger.save_box
        for name, module in list(sys.modules.items()):
            if name.startswith("tests.support.clouds.") and hasattr(module, "time"):
                module.time = self.clocks.world
        time.time, time.monotonic = self.clocks.wall, self.clocks.monotonic
        secrets.token_hex = lambda size: ids.randbytes(size).hex()
        os.fsync = lambda _: None  # no power is cut here
        watchdog.TICK_S, watchdog.TICKS_PER_SWEEP = guard.TICK_S, 3  # most of the run's time goes into ticks
        cloud.Box = lambda folder, network, stock, count, disk_gb, **_: Box(self, stock, count, disk_gb)
        listener._Handler.date_time_string = self._date
        http.send = catalog.send = self._send
        ssh_rented.connect, environment.provision, box_files.FolderSync = self._log_in, self._provision, EmptyFolder

        @contextlib.contextmanager
        def transition(name, who):
            world._pass(f"before {name}")
            yield
            world.note(f"{who}: {name}")
            world._pass(f"after {name}")

        def firing(lifecycle, trigger):
            session = lifecycle.session
            with transition(f"session {session.state.value}, {trigger.name}", session.record.key):
                fire(lifecycle, trigger)

        def saving(ledger, box, state=None):
            state = state or box.state
            is_new = box.id not in world.rows
            world.rows.add(box.id)
            if is_new:
                world.groups_on[box.label] |= {world.shares.get(box.session)} - {None, ""}
            if state is BoxState.STARTING and box.stranded:
                world.started_for_work.add(box.label)
            world.session_of.setdefault(box.label, box.session)
            world.bounds.note_box(box)
            if state is box.state and not is_new:
                return save_box(ledger, box, state)
            with transition(f"box {'none' if is_new else box.state.value} to {state.value}", box.id):
                return save_box(ledger, box, state)

        def saving_session(ledger, record):
            world.setups[record.id], world.shares[record.id] = record.setup, record.share
            save_session(ledger, record)

        class Complaints(logging.Handler):
            def emit(self, record):
                error = record.exc_info and record.exc_info[1]
                is_ours = isinstance(error, InjectedFault) or (isinstance(error, OSError) and world.disk.is_full)
                is_fault = error and not is_ours
                tell = world.complain if is_fault else world.note  # a refusal is logged with no traceback
                tell(f"the hub logged: {self.format(record)}")

        save_session = Ledger.save_session
        Lifecycle._fire, Ledger.save_box, Ledger.save_session = firing, saving, saving_session
        logging.root.handlers = [Complaints(logging.ERROR)]
