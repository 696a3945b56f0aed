"""ipykernel's own debugger, for the cells that run on the laptop. Tested on ipykernel 6.29 and 7."""

from __future__ import annotations

import asyncio
import os
import sys
from pathlib import Path
from typing import Any

from ..checkpoint import debugging
from ..protocol import debugger as dap
from ..protocol.jupyter import Json
from .debug_sources import file_of
from .kernel_internals import KernelInternals

START_S = 60
#: By the name of each filter, where pydevd keeps it.
_FILTERS = {
    "raised": "break_on_caught_exceptions",
    "uncaught": "break_on_uncaught_exceptions",
    "userUnhandled": "break_on_user_uncaught_exceptions",
}


class LaptopDebugger:
    """It opens a port and slows the kernel, so a notebook that debugs only on its box never starts it."""

    def __init__(self, kernel: KernelInternals) -> None:
        self._kernel = kernel
        self._stock = kernel.debugger
        self._one_request = asyncio.Lock()
        self._knows_other_kernels = False

    @property
    def is_started(self) -> bool:
        return bool(self._stock and self._stock.is_started)

    @property
    def is_paused(self) -> bool:
        return bool(self._stock.stopped_threads)

    @property
    def just_my_code(self) -> bool:
        return bool(self._stock.just_my_code)

    @property
    def breakpoints(self) -> dict[str, list[Json]]:
        return dict(self._stock.breakpoint_list)

    @property
    def exception_filters(self) -> list[str]:
        return [name for name, kept in _FILTERS.items() if getattr(debugging.running_debugger(), kept, None)]

    async def ask(self, request: Json) -> Json:
        """On the control thread."""
        async with self._one_request:
            if request["command"] == "variables" and not self.is_started:  # of `inspectVariables`
                reply: Json = await self._stock.variables(request)
            else:
                reply = await self._stock.process_request(request)
        return reply or dap.refusal(request, "No code is being debugged now. Run a cell first.")

    def start(self, requests: list[Json]) -> None:
        """On the main thread, with the requests that the editor has long had its answers to."""
        stock = self._stock
        loop = self._kernel.control_loop

        async def address() -> tuple[str, int]:
            host, port = stock.debugpy_client.get_host_port()
            return host, int(port)

        async def replay() -> None:
            publish = stock.event_callback
            stock.event_callback = lambda event: None  # VS Code answers `initialized` by running its cell
            try:
                for request in requests:
                    await self.ask(request)
            finally:
                stock.event_callback = publish

        if not stock.debugpy_initialized:  # ipykernel would queue this behind the cell that waits for it
            Path(file_of("")).parent.mkdir(0o700, parents=True, exist_ok=True)
            sys.modules["debugpy"].listen(asyncio.run_coroutine_threadsafe(address(), loop).result(START_S))
            stock.debugpy_initialized = True
        asyncio.run_coroutine_threadsafe(replay(), loop).result(START_S)

    def trace(self, is_on: bool) -> None:
        """On the main thread. The relay's own work must not stop at an exception's breakpoint."""
        if not (self._stock and self._stock.debugpy_initialized) or self._kernel.is_in_subshell:
            return
        if not self._knows_other_kernels:
            self._knows_other_kernels = True
            debugging.name_cells(file_of)
            debugging.running_debugger().dont_trace_external_files = _is_ours_or(
                debugging.running_debugger().dont_trace_external_files
            )
        debugging.trace(is_on)


def _is_ours_or(is_hidden: Any) -> Any:
    ours = f"{Path(__file__).parents[1]}{os.sep}"
    return lambda path: path.startswith(ours) or is_hidden(path)
