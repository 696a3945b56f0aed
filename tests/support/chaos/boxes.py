"""A box with no processes: both stages of the guard as timers around the real rules, and the hub's shell commands."""

import copy
import json
import re
from dataclasses import asdict

from jupyter_gpuext import guard
from jupyter_gpuext.model.guard import AgentReport, GuardState, Sharer, Terms, merged
from jupyter_gpuext.protocol import EXIT_GONE

from .agent import Agent, Disk, Disks

FIRST_STAGE_TICK_S = 10
#: How long a hub may use an agent on a shared machine before it has put that on the guard's list.
UNLISTED_S = 120


def _folder_in(text):
    return re.search("gpuext-[0-9a-f]{12}", text)[0]


class Box:
    """In place of `tests.support.clouds.box.Box`."""

    fast_clock = False

    def __init__(self, world, stock, count, disk_gb):
        self._world, self._stock, self.count, self.disk_gb = world, stock, count, disk_gb
        self.host, self.port = f"127.1.{len(world.boxes) // 200}.{len(world.boxes) % 200 + 1}", 22
        world.boxes[self.host] = self
        self.disk, self.agents, self.is_reachable, self.connections = Disks(), {}, False, []
        #: What ends it was none of our doing, or is a limit that the user set.
        self.may_lose_work = False
        self._patience_s = self._abandoned_at = self._orders = self._watch = self._count = None
        self._is_claimed = False
        #: Until then it lets nobody in. One that is frozen runs nothing at all, not even its guard.
        self.silent_until, self.is_frozen = 0.0, False
        self.heard_hub_at = self._now()
        #: What its first stage does to it, and the disk of another box that it was last given.
        self._first_way, self._plugged = "destroy", None

    @property
    def is_silent(self):
        return self._now() < self.silent_until

    @property
    def can_end_itself(self):
        return bool(self._abandoned_at or self._watch) and not (self.is_silent and self.is_frozen)

    def run_script(self, script, variables=None):
        if (ticks := re.search(r"left=(\d+)", script)) and not self._is_claimed:
            self._patience_s = int(ticks[1]) * FIRST_STAGE_TICK_S
            self._abandoned_at = self._now() + self._patience_s
            if "/snapshots/create" in script or (self._orders and "podStop" in script):
                self._first_way = "stop"

    def run_command(self, words, variables):
        self.run_script(" ".join([*words, *variables.values()]))

    def power_on(self):
        self.silent_until, self.heard_hub_at = 0, self._now()
        self._is_claimed = self._is_claimed and bool(self.count)  # a pod with no GPU stays with the first stage
        if self._orders and self.count:
            self._start_guard(Terms(**self._count["terms"]), after_boot=True)

    def power_off(self):
        self.agents, self._watch, self._abandoned_at = {}, None, None
        self.is_reachable = False
        self.drop_connections()

    def remove(self):
        self.power_off()
        self._world.disk_removed(self, self.disk)

    def save_disk(self, folder):
        self._world.disks[folder.name] = copy.deepcopy(self.disk), self._count

    def load_disk(self, folder):
        self.disk, self._count = copy.deepcopy(self._world.disks[folder.name])

    def mount(self, volume, mount_point):
        self._plugged = volume.folder

    def plug(self, disk, serial):
        self._plugged = disk.with_suffix("")

    def leave_copy(self):
        """On its filesystem at Lambda."""
        self.save_disk(self._plugged)
        (self._plugged / "work.tar").touch()

    def drop_connections(self):
        while self.connections:
            self.connections.pop().close()

    def serve_ssh(self, wanted=True):
        self.is_reachable = wanted

    def asked_for_sshd(self):
        return True

    def _nothing(self, *arguments):
        return None

    authorize = add_start_script = change_address = run_cron = boot_has_ended = take_power_request = wipe = _nothing
    make_pluggable = unplug = _nothing

    def connect_agent(self, link, line):
        folder = _folder_in(line)
        if self.disk.sharers is not None and folder not in self.disk:
            return link.end(EXIT_GONE)
        if folder not in self.agents:
            self.agents[folder] = Agent(self.disk.setdefault(folder, Disk()), self._now, self._world.cell_starts)
        return self.agents[folder].accept(link)

    @property
    def _awake(self):
        return [_folder_in(one.root) for one in self.disk.sharers if one.is_awake]

    def _share(self, sharers, removed):
        stayed = [one.box for one in self.disk.sharers or () if one.is_awake]
        self.disk.sharers = [Sharer(**one) for one in sharers]
        new = [_folder_in(one.root) for one in self.disk.sharers if one.is_new and one.box not in stayed]
        gone = [*new, *(_folder_in(one["root"]) for one in removed)]
        for folder in [one for one in self.agents if one not in self._awake or one in gone]:
            self.agents.pop(folder).end()
        for folder in gone:
            self._world.disk_removed(self, self.disk.pop(folder, Disk()))
        self.disk.update({folder: Disk() for folder in new})

    def shell(self, line, stdin):
        """Returns what the command prints."""
        if "nvidia-smi" in line:
            return f"gpuext:gpu={self._stock.card.product}, {self._stock.card.mib}, 570.148.08\n"
        if "NAME,SERIAL" in line:
            return f"/dev/disk {self._plugged.name.removeprefix('volume-').replace('-', '')}\n" if self._plugged else ""
        if "-xpf" in line:
            if self._first_way != "stop":
                self.load_disk(self._plugged)
            self._first_way = "stop"
        elif "--format=posix" in line:
            self.leave_copy()
        if "gpuext:count" in line:
            return f"gpuext:count={json.dumps(self._count)}\n"
        if "agent.shutdown.sharing" in line:
            self._share(**json.loads(stdin))
        if "guard arm" in line:
            self._orders = json.loads(stdin)
            self._start_guard(Terms(**self._orders["terms"]), after_boot=False)
            return 'gpuext:guard={"problem": null, "survives_boot": true}\n'
        if "echo claimed" in line:
            self._is_claimed, self._abandoned_at = True, None
        elif re.search(r"echo \d+ >>", line) and self._abandoned_at:
            self._abandoned_at = self._now() + self._patience_s
        elif line == "sh -s":
            self.run_script(stdin.decode())
        return ""

    def tick(self, release):
        """`release` takes a way, and may fail to do anything."""
        if self.is_silent and self.is_frozen:
            return
        for folder, agent in self.agents.items():
            if self.disk.sharers is None or folder in self._awake:
                agent.listed_at = self._now()
            elif (agent.heard_at or 0) > agent.listed_at + UNLISTED_S:
                agent.listed_at = self._now()
                self._world.complain(f"an agent that the guard does not know of: {folder}, in {self.disk.sharers}")
            agent.tick()
            self.heard_hub_at = max(self.heard_hub_at, agent.heard_at or 0)
        if self._abandoned_at and self._now() >= self._abandoned_at:
            release(self._first_way)
        elif self._watch:
            self._guard(release)

    def _now(self):
        return self._world.clocks.true

    def _start_guard(self, terms, *, after_boot):
        self._watch = GuardState(terms, frozenset(self._orders["ways"]), after_boot=after_boot)
        self._looked_at = self._release_at = self._now()
        self._count = self._count if after_boot else {"terms": asdict(terms), "stopped_at": None}

    def _guard(self, release):
        awake = (list(self.agents) or [None]) if self.disk.sharers is None else self._awake
        reports = [self.agents[folder].report() if folder in self.agents else AgentReport() for folder in awake]
        watch, seen = self._watch, merged(reports, self.disk.sharers or [])
        watch.advance(self._now() - self._looked_at, seen)
        self._looked_at = self._now()
        self._count = {"terms": vars(watch.terms), "stopped_at": None if seen.terms else self._count["stopped_at"]}
        if watch.reason and watch.way and self._now() >= self._release_at:
            for agent in self.agents.values():
                agent.end_cell()
            self._release_at = self._now() + guard.RETRY_S
            self._count["stopped_at"] = self._count["stopped_at"] or watch.terms.hub_time
            self.may_lose_work = watch.way == "destroy" and watch.terms.left_s is not None and watch.terms.left_s <= 0
            release(watch.way)
