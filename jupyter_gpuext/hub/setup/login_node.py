"""Build a job's environment on the login node before the job is queued, as compute nodes often have no internet."""

from __future__ import annotations

import contextlib
import json
import shlex
from collections.abc import Awaitable, Callable

from ...environment.provision import provision
from ...link.shell import quote_path
from ...link.transport import Transport
from ...model.errors import GpuextError
from ...model.secrets import NAMES_VARIABLE
from ...model.text import last_lines
from ...providers.abilities import LoginNode, ability
from ..fleet.fleet import Fleet, again_if_dropped
from ..state.context import SessionContext
from ..state.records import BoxRecord
from .output_tail import OutputTail
from .packages import Packages


class LoginNodeBuild:
    """Runs the installer's steps that need the internet on a cluster's login node."""

    def __init__(self, session: SessionContext, fleet: Fleet, box: BoxRecord) -> None:
        self._session = session
        self._fleet = fleet
        self._box = box
        self.packages = Packages(session, box)

    async def build(self) -> None:
        report = self._session.report
        report.stage("Preparing the environment on the login node")
        await self._on_login_node(lambda transport: provision(transport, self.packages.plan(), report.stage))
        if self.packages.recipe.requirements or self.packages.recipe.conda_specs:
            await self.prepare("all", self.packages.request)

    async def prepare(self, step: str, request: object) -> None:
        """One step of the installer. The script goes through standard input, so that no secret is in an argv."""
        session = self._session
        secrets = {name: value for name, value in session.secret_values().items() if name.isidentifier()}
        exports = [f"export {name}={shlex.quote(value)}" for name, value in secrets.items()]
        script = [
            f"cd {quote_path(self._box.root)} || exit",
            *exports,
            f'export {NAMES_VARIABLE}={",".join(secrets)} VIRTUAL_ENV="$PWD/env" PATH="$PWD/env/bin:$PATH"',
            f"exec env/bin/python -m jupyter_gpuext.environment.prepare {step} 2>&1 <<'REQUEST'",
            json.dumps(request),
            "REQUEST\n",
        ]
        await self._on_login_node(lambda transport: self._run(transport, "\n".join(script)))

    async def _run(self, transport: Transport, script: str) -> None:
        tail = OutputTail(self._session.mask, self.packages.pass_on_news)
        with contextlib.closing(await transport.start("sh -s")) as command:
            command.write(script.encode(errors="surrogateescape"))
            command.end_input()
            while data := await command.read():
                tail.add(data)
            status, errors = await command.wait()
        if status:
            raise GpuextError(last_lines(tail.text or self._session.mask(errors), 1) + ".")

    async def _on_login_node(self, work: Callable[[Transport], Awaitable[None]]) -> None:
        provider, described, access = self._fleet.handles(self._box, self._session.report.ask)

        async def work_and_close(transport: Transport) -> None:
            with contextlib.closing(transport):
                await work(transport)

        await again_if_dropped(
            lambda: ability(provider, LoginNode).connect_login_node(described, access), work_and_close
        )
