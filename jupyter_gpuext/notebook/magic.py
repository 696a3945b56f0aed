"""`%gpu` and `%%local`."""

from __future__ import annotations

import functools
import sys
from typing import Any

from IPython.core.interactiveshell import InteractiveShell

from ..cli import grammar
from ..cli.json_output import reporting_errors
from ..client import HubClient
from ..model.errors import GpuextError, Refused, UsageError
from .cell_front import CellFront
from .kernel_internals import KernelInternals
from .relay import Relay
from .verbs import Notebook, NotebookVerbs


def register(shell: Any) -> None:
    shell.register_magic_function(gpu, "line_cell", "gpu")
    shell.register_magic_function(local, "cell", "local")


@functools.cache
def _notebook() -> Notebook:
    shell = InteractiveShell.instance()
    if not hasattr(shell, "kernel"):
        raise Refused("%gpu needs a Jupyter kernel. Use it in a notebook, or use `gpuext run` in a terminal.")
    return Notebook(KernelInternals(shell), HubClient())


def route_cells() -> None:
    """For a new kernel whose notebook was attached, before any `%gpu` line."""
    _notebook()


@functools.cache
def _panel() -> Any:
    from .widget.panel import Panel  # ipywidgets takes long to import

    return Panel(_notebook())


def gpu(line: str, cell: str | None = None) -> None:
    """Run this notebook's cells on another machine. `%gpu --help` lists the verbs."""
    with reporting_errors("%gpu", line.partition(" #")[0].split(), functools.partial(print, flush=True)):
        if cell is not None:
            _set_up_here(line, cell)
        elif words := grammar.split(line):
            args = grammar.parse(words, in_notebook=True)
            notebook = _notebook()
            sys.stdout.flush()
            NotebookVerbs(notebook, CellFront(notebook.kernel, notebook.kernel.current_request())).perform(args)
        else:
            _panel().display()


def _set_up_here(line: str, cell: str) -> None:
    """While attached, the router sends such a cell to the box."""
    if line.split()[:1] == ["torchrun"]:
        if _notebook().router.attached:
            raise UsageError("`%%gpu torchrun` works only as the first line of a cell. Move it there.")
        raise Refused("`%%gpu torchrun` runs on a box. Run `%gpu attach` first; `%gpu attach local` uses this machine.")
    if line.partition("#")[0].strip() != "setup":
        raise UsageError("The cell magics are `%%gpu setup` and `%%gpu torchrun`. Write verbs with one percent sign.")
    if _notebook().router.attached:
        raise UsageError("`%%gpu setup` works only as the first line of a cell. Move it there.")
    print("Not attached, so this set-up cell runs on the laptop. Run it again after `%gpu attach`.", file=sys.stderr)
    local("", cell)


def local(line: str, cell: str) -> None:
    """Run this cell on the laptop, even while the notebook is attached."""
    if line.strip() and not line.lstrip().startswith("#"):
        raise UsageError("%%local takes no arguments. Put the code on the next line.")
    # Only a kernel that has yet to see `%gpu` gets here. After that, the router takes the line off.
    if not InteractiveShell.instance().run_cell(cell).success:
        raise GpuextError("The cell failed.")


def join(session: str, key: str, relay_id: str, at_once: bool) -> None:
    """For `gpuext run`, which has attached on this kernel's behalf. Unless `at_once`, the notebook says when."""
    notebook = _notebook()
    register(notebook.kernel.shell)
    notebook.run_key = key
    notebook.earlier.dismiss()
    notebook.run_relay = Relay(notebook.kernel, notebook.client.home, session, relay_id)
    if at_once:
        front = CellFront(notebook.kernel, notebook.kernel.current_request())
        NotebookVerbs(notebook, front).join_run()
        front.progress("")
