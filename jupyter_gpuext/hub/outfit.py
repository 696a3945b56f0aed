"""Give a box what the session's code needs: packages, secrets, data and the set-up script."""

from __future__ import annotations

import asyncio
import contextlib
import json
import time
from collections.abc import Awaitable, Callable, Iterator
from typing import Any

from ..link.frames import Frame
from ..link.shell import facts
from ..link.tasks import quietly
from ..model.errors import GpuextError
from ..model.text import last_lines, printable
from ..model.units import format_duration
from .agent_link import AgentLink
from .conduit import Conduit
from .output_tail import OutputTail
from .packages import Packages
from .session import Session
from .workshop import Workshop

SHOWN_LINES = 30
#: A script that never ends would hold a box for ever.
SETUP_S = 3600
#: Under a volume's `cache`.
_CACHES = {"HF_HOME": "huggingface", "TORCH_HOME": "torch", "KAGGLEHUB_CACHE": "kagglehub"}


class Outfit:
    def __init__(
        self, session: Session, link: AgentLink, packages: Packages, workshop: Workshop | None, volume: str | None
    ) -> None:
        self._session, self._report, self._link = session, session.report, link
        self._packages, self._workshop, self._volume = packages, workshop, volume
        #: For the steps that need the internet.
        self._fetch = workshop.prepare if workshop else self._prepare

    async def put_on(self, files: Awaitable[None], variables: Awaitable[None]) -> None:
        """What does not depend on something else runs beside it."""
        recipe, settings = self._packages.recipe, self._session.settings
        files = asyncio.ensure_future(self._timed("Files", files))
        request = self._packages.request

        async def packages() -> None:
            if (recipe.first or recipe.conda_specs) and not self._workshop:
                await self._timed("Packages", self._prepare("first", request))
            await files
            if recipe.unnamed or self._packages.additions:
                await self.put_on_additions()

        async def data() -> None:
            if settings.data:
                await self._timed("Data", self._fetch("data", {"entries": settings.data, "volume": self._volume}))

        works = [files, *map(asyncio.ensure_future, (variables, packages(), data()))]
        try:
            await asyncio.gather(*works)
        finally:
            for work in works:
                work.cancel()
        if settings.setup:
            await self._timed("Set-up script", self._run_setup(settings.setup))

    async def put_on_additions(self) -> None:
        await self._timed("Added packages", self._fetch("after-files", self._packages.request))

    async def install_the_rest(self) -> None:
        if self._packages.recipe.requirements and not self._workshop:
            await self._prepare("background", {})

    async def send_environ(self) -> None:
        """A hub that has just started has no secrets until a client brings them, and the box keeps what it has."""
        session, volume = self._session, self._volume
        if volume and volume.startswith("~"):
            volume = await self._home() + volume[1:]
        if all(name in session.secrets for name in session.settings.secret):
            caches = {name: f"{volume}/cache/{folder}" for name, folder in _CACHES.items() if volume}
            secrets = {name: session.secrets[name] for name in session.settings.secret}
            await self._link.call("environ.set", Frame({"secrets": secrets, "others": caches}))

    async def note_additions(self) -> None:
        head = (await self._link.call("packages.additions")).head
        with contextlib.suppress(ValueError, KeyError):
            self._packages.take_stock(head["additions"], head["failed"])

    async def _home(self) -> str:
        return "".join(facts((await self._run(b"", quietly, argv=["sh", "-c", 'echo "gpuext:home=$HOME"']))[1], "home"))

    async def _prepare(self, step: str, request: object) -> None:
        argv = ["python", "-m", "jupyter_gpuext.environment.prepare", step]
        status, output = await self._run(json.dumps(request).encode(), self._packages.pass_on_news, argv=argv, cwd="/")
        if status:
            raise GpuextError(last_lines(output, 1) + ".")

    async def _run_setup(self, script: str) -> None:
        self._report.stage("Running the set-up script")
        await self._prepare("before-setup", {})
        argv = ["sh", "-c", 'exec "$(command -v bash || echo sh)" -ec "$0"', script]
        try:
            status, output = await asyncio.wait_for(self._run(b"", self._show_progress, argv=argv), SETUP_S)
        except asyncio.TimeoutError:
            raise GpuextError(
                f"The set-up script did not end within {format_duration(SETUP_S)}. Put `&` after a server in it."
            ) from None
        if status:
            shown = printable("\n".join(output.replace("\r", "\n").strip().splitlines()[-SHOWN_LINES:]))
            raise GpuextError(f"The set-up script failed with status {status}. Correct it, or use --setup ''.\n{shown}")
        await self._prepare("after-setup", {})

    def _show_progress(self, lines: str) -> None:
        if last := last_lines(lines, 1):
            self._report.progress(f"Running the set-up script: {last[:100]}")

    async def _run(self, stdin: bytes, on_lines: Callable[[str], None], **what: Any) -> tuple[int | None, str]:
        """Returns the exit status and the end of the output."""
        tail = OutputTail(self._session.mask, on_lines)
        async with Conduit.open(self._link, **what) as conduit:
            for data in dict.fromkeys((stdin, b"")):
                await conduit.write(data)
            async for _stream, data in conduit.output():
                tail.add(data)
        return conduit.status, tail.text

    async def _timed(self, what: str, work: Awaitable[None]) -> None:
        with timing(self._session, what):
            await work


@contextlib.contextmanager
def timing(session: Session, what: str) -> Iterator[None]:
    started = time.monotonic()
    yield
    session.report.log(f"{what} took {time.monotonic() - started:.1f} s")
