"""Somebody who attaches, runs cells, leaves and comes back, tries again after a failure, and never agrees to a loss."""

import asyncio

from jupyter_gpuext.hub.api.routes import ROUTES, Call
from jupyter_gpuext.hub.state.events import Caller, current_caller
from jupyter_gpuext.model import api
from jupyter_gpuext.model.errors import GpuextError
from jupyter_gpuext.model.states import State
from jupyter_gpuext.protocol.from_client import Request

from .faults import InjectedFault

ATTEMPTS, RETRY_S = 12, 40
#: What a `down` that is refused for so long does to a box that will not start is the user's own choice.
GIVES_UP_AFTER = 8


class User:
    def __init__(self, world, number):
        self._world, self.name, dice = world, f"s{number}", world.dice
        self._relay, self._attempts, self._cells = f"{number:016x}", 0, 0
        self.options = {"idle": dice.choice(["2m", "3m", "5m"]), "env": "/python", "boot_timeout": "5m"}
        chances = {"spot": ("true", 0.3), "max_time": ("20m", 0.15), "budget": ("1.5", 0.15), "keep_disk": ("1h", 0.2)}
        chances["away"] = (dice.choice(["30m", "1h"]), 1)  # the default would take long, and has tests of its own
        self.options |= {name: value for name, (value, chance) in chances.items() if dice.random() < chance}
        self.options["provider"] = ",".join(dice.sample(list(world.providers), min(2, len(world.providers))))
        self.steps = [("pause", dice.uniform(0, 900)), ("attach", None)]
        for _ in range(dice.randint(1, 4)):
            self.steps += [
                ("cell", dice.uniform(5, 400) * dice.choices([1, 20], [19, 1])[0]),
                ("pause", dice.choice([5, 60, 500])),
            ]
            self.steps += dice.choices([[], [("sleep", None)], [("raise_limits", None)]], [6, 2, 1])[0]
        self.steps += [("down", None)] * (dice.random() < 0.8)  # the others just walk away
        #: The variables that the hub has called safe, and those on a box that we destroyed.
        self.home, self.owed = set(), set()
        self.has_agreed_to_loss = False
        self._other = None

    def share_with(self, other):
        self._other = other
        self.steps[0] = ("pause", other.steps[0][1] + self._world.dice.uniform(30, 400))

    def supervisor(self, hub):
        record = hub.sessions.of_notebook(self.name, None)
        return record and hub.sessions.open(record.id)

    async def act(self, hub):
        """Goes on from the step at which the last hub was killed."""
        while self.steps:
            verb, argument = self.steps[0]
            self._attempts += 1
            try:
                await getattr(self, f"_{verb}")(hub, argument)
            except (GpuextError, OSError, InjectedFault) as error:  # the API makes a message of each
                self._world.note(f"{self.name}: {verb} failed: {error}")
                if self._attempts < ATTEMPTS:
                    await asyncio.sleep(RETRY_S)
                    continue
                if verb == "attach":
                    self.steps = self.steps[:1]
            self.steps, self._attempts, self._cells = self.steps[1:], 0, self._cells + 1

    async def _pause(self, hub, seconds):
        await asyncio.sleep(seconds / self._attempts)

    async def _attach(self, hub, _):
        other = self._other and self._other.supervisor(hub)
        is_shared = bool(other) and other.session.state is not State.ENDED
        request = api.AttachRequest(
            self.name,
            api.ClientContext("/python", "3.12"),
            str(self._world.folder),
            target="H100",
            name=self.name,
            relay=self._relay,
            options=self.options,
            with_session=self._other.name if is_shared else None,
            provider_environ=self._world.environ,
        )
        self.worst_case_usd = (await self._call(hub, "/sessions", request)).worst_case_usd
        self._world.counts["lifecycles"] += 1
        self._world.counts["shared lifecycles"] += is_shared

    async def _cell(self, hub, seconds):
        header = {"msg_id": f"{self.name}_{self._cells}", "msg_type": "execute_request"}
        supervisor = self.supervisor(hub)
        supervisor.cells.submit(Request(header, {}, {"code": str(seconds)}))
        while supervisor.session.requests.cell_waiting or supervisor.session.requests.cell_sent:
            await asyncio.sleep(2)

    async def _sleep(self, hub, _):
        await self._do(hub, "sleep", api.Action())

    async def _raise_limits(self, hub, _):
        await self._do(hub, "set", api.SetRequest(options={"max_time": "1h", "budget": "5"}))

    async def _down(self, hub, _):
        supervisor = self.supervisor(hub)
        if self._attempts > 2 and supervisor.session.state is not State.ENDED:  # as the refusal advises
            await self._do(hub, "set", api.SetRequest(options={"max_time": "off", "budget": "off"}))
            if self._attempts <= GIVES_UP_AFTER:
                await self._do(hub, "wake", api.Action())
        self.has_agreed_to_loss = self._attempts > GIVES_UP_AFTER
        if self.has_agreed_to_loss:  # of what outlasted its machine, as a copy or a disk
            self.owed.difference_update(*(disk.variables for disk, _ in self._world.disks.values()))
        await self._do(hub, "down", api.Action(yes=self.has_agreed_to_loss))

    async def _do(self, hub, verb, request):
        await self._call(hub, f"/sessions/{{session}}/{verb}", request, session=self.supervisor(hub).session.record.id)

    async def _call(self, hub, path, request, **params):
        async def serve():
            current_caller.set(caller)
            with hub.serving_request():
                return await route.run(Call(hub, params, request))

        route = next(route for route in ROUTES if (route.method, route.path) == ("POST", path))
        caller = Caller(yes=request.yes, may_interrupt=True)
        try:
            return await asyncio.ensure_future(serve())
        finally:
            caller.finish()
