"""`gpuext run`: a whole notebook or script on a box, through an ordinary kernel and the relay."""

from __future__ import annotations

import contextlib
import hashlib
import itertools
import json
import logging
import os
import re
import secrets
import shutil
import sys
from argparse import Namespace
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

import filelock
import nbformat
from jupyter_client.kernelspec import KernelSpecManager
from jupyter_client.manager import AsyncKernelManager
from nbclient import NotebookClient
from nbclient.exceptions import CellExecutionError, DeadKernelError

from ..client import HubClient
from ..model import api, hints
from ..model.errors import GpuextError, NotFound, UsageError
from ..model.targets import parse_via
from ..model.text import last_lines, printable, suggestion
from ..model.via import ViaRequest
from ..project import project_of
from ..settings import FILTERS, LIMITS, SAVING, resolve
from ..system import POSIX, private_dir, socket_dir
from . import grammar
from .json_output import PartialFailure
from .verbs import Report, Verbs, absolute

_COLOURS = re.compile(r"\x1b\[[0-9;]*m")
_ALWAYS_TAKEN = (*LIMITS, *FILTERS, *SAVING, "store", "include")
_OUR_LINE = re.compile(r"^([ \t]*)%(?:gpu\b|(?:re)?load_ext[ \t]+jupyter_gpuext\b).*$", re.MULTILINE)
_OWN_ATTACH = re.compile(r"^%gpu[ \t]+(attach\b.*)$", re.MULTILINE)


def run(verbs: Verbs, args: Namespace) -> Report:
    if args.via is not None:
        parse_via(args.via)
        if not args.detach:
            raise UsageError("--via is for a run that goes on without the laptop. Add --detach.")
    elif args.via_python:
        raise UsageError("--via-python is for the host of --via. Add that, or name the box's Python with --env.")
    path = Path(os.path.expanduser(args.file)).resolve()
    notebook = _read(path, args.arguments)
    output = _output_path(path, args.output)
    _take_notebooks_own_attach(notebook, path, args)
    folder = Path(absolute(args.folder)) if args.folder else project_of(path.parent, Path.home(), str(path))
    standing = resolve(verbs.client.home.config_file, folder, {})[0].get("gpu")
    if not (args.target or args.offer or args.resume or standing):
        raise UsageError("Say where to run it: `--gpu A100`, `--gpu local`, or `--gpu ssh://host`.")
    with _own_key(verbs.client, f"run:{path}:{args.name or ''}") as key:
        request = verbs.attach_request(args, key, str(path.parent))
        if request.folder and not path.is_relative_to(Path(request.folder).resolve()):
            raise UsageError(f"{path} is not inside {request.folder}. Give a --folder that holds it.")
        request.notebook = str(path)
        return (_run_detached if args.detach else _run_attached)(verbs, args, request, path, notebook, output)


@contextlib.contextmanager
def _own_key(client: HubClient, base: str) -> Iterator[str]:
    """Runs of one file share a session's history when they take turns, and get one each when they overlap."""
    home = client.home
    home.create()
    for key in (f"{base}:{number}" for number in itertools.count()):
        name = hashlib.sha256(os.fsencode(key)).hexdigest()[:16]
        lock = filelock.FileLock(private_dir(home.state / "runs") / name, timeout=0, mode=0o600)
        try:
            lock.acquire()
        except filelock.Timeout:
            continue
        try:
            if not any(info.run for info in client.sessions(key=key)):
                yield key
                return
        finally:
            lock.release()


def _run_detached(
    verbs: Verbs, args: Namespace, request: api.AttachRequest, path: Path, notebook: Any, output: Path | None
) -> Report:
    cells = [cell for cell in notebook.cells if cell.cell_type == "code"]
    for number, cell in enumerate(cells, 1):
        if cell.source.lstrip().startswith("%%local"):
            raise UsageError(f"Cell {number} is `%%local`, and --detach has no laptop to run it on. Leave one out.")
        cell.outputs = []
        cell.metadata["gpuext_code"] = _OUR_LINE.sub(r"\1pass", cell.source)
    output = output or path.with_suffix(".out.txt")
    if args.via:
        attached = verbs.hand_over(
            ViaRequest(request, args.via, json.dumps(notebook), str(output), args.via_python, args.yes)
        )
    else:
        attached = verbs.send_attach(request)
    if not (session := attached.session):
        return verbs.report(attached)
    started = attached if args.via else _hand_to_box(verbs, args, session.id, notebook, output)
    data = {"ok": True, "output": str(output), "session": started.session, "worst_case_usd": attached.worst_case_usd}
    worst_case = attached.notes[-1:] if session.rents else []
    goes_on = f"{started.message} Its output will be in {output}."
    lines = [attached.summary, *_about_the_folder(attached), goes_on, *worst_case]
    return Report(data, "\n".join(lines))


def _hand_to_box(verbs: Verbs, args: Namespace, session: str, notebook: Any, output: Path) -> api.Outcome:
    try:
        return verbs.act(args, "run", api.RunRequest(notebook=json.dumps(notebook), output=str(output)), session)
    except BaseException:
        verbs.act(args, "down", api.Action(interrupt=True), session)
        raise


def _run_attached(
    verbs: Verbs, args: Namespace, request: api.AttachRequest, path: Path, notebook: Any, output: Path | None
) -> Report:
    relay = secrets.token_hex(8)
    attached = verbs.send_attach(replace(request, relay=relay))
    if not (session := attached.session):
        return verbs.report(attached)
    failure = None
    try:
        if not args.json:
            verbs.front.say("\n".join([attached.summary, *_about_the_folder(attached)]))
        runner = _Runner(notebook, verbs, echo=sys.stderr if args.json else sys.stdout)
        try:
            failure = runner.run_all(path, session, request.key, relay)
        finally:
            if output:
                output = _followed(output, session, verbs.client)
                _write(notebook, output)
    finally:
        ended = verbs.act(args, "down", api.Action(interrupt=True), session.id)
    unreleased = verbs.report(ended, must_release=True).failure
    released = "" if unreleased else ", and the box is released"
    text = f"{'Stopped' if failure else 'Finished'}. The files are home{released}."
    failure = unreleased or failure
    data = {"ok": failure is None, "output": output and str(output), "session": ended.session}
    return Report(data, text + (f" The executed notebook is {output}." if output else ""), failure)


def _about_the_folder(attached: api.Outcome) -> list[str]:
    return [note for note in attached.notes if attached.session and f" {attached.session.folder}:" in note]


class _Runner(NotebookClient):
    def __init__(self, notebook: Any, verbs: Verbs, echo: Any) -> None:
        super().__init__(notebook, timeout=None, coalesce_streams=True)
        self._front = verbs.front
        self._echo = echo

    def run_all(self, path: Path, session: api.SessionInfo, key: str, relay: str) -> PartialFailure | None:
        # This interpreter, whichever kernel the notebook names, since it is the one that the box copies.
        sockets = socket_dir()
        transport = {"transport": "ipc", "ip": str(sockets / "k")} if POSIX else {}
        self.km = AsyncKernelManager(
            kernel_spec_manager=KernelSpecManager(kernel_dirs=[]), kernel_name="python3", **transport
        )
        cells = [(index, cell) for index, cell in enumerate(self.nb.cells) if cell.cell_type == "code"]
        for _, cell in cells:
            cell.outputs = []
            cell.execution_count = None
        self.reset_execution_trackers()
        self._is_script = path.suffix == ".py"
        at_once = not _own_attach(self.nb)
        try:
            with self.setup_kernel(cwd=str(path.parent), cleanup_kc=True):
                self._quietly(
                    f"__import__('jupyter_gpuext.notebook.magic').notebook.magic.join{session.id, key, relay, at_once}"
                )
                for number, (index, cell) in enumerate(cells, 1):
                    self._front.progress(f"Running cell {number} of {len(cells)}")
                    try:
                        self.execute_cell(cell, index)
                    except KeyboardInterrupt:
                        self._echo = None  # the cell is about to be interrupted too, which is no news
                        logging.getLogger("asyncio").disabled = True  # nor is the end of nbclient's task for it
                        return PartialFailure("Interrupted.", code="interrupted")
                    except CellExecutionError as error:
                        if self._is_script:
                            return PartialFailure(f"{last_lines(error.evalue)}.", code="cell_failed")
                        cause = last_lines(f"{error.ename}: {error.evalue}")
                        return PartialFailure(f"Cell {number} of {path.name} failed with {cause}.", code="cell_failed")
                self.set_widgets_metadata()
        except DeadKernelError:
            return PartialFailure("The kernel on the laptop died.", hint=hints.again("Run it again."))
        finally:
            shutil.rmtree(sockets, ignore_errors=True)
        return None

    def _quietly(self, code: str) -> None:
        assert self.kc
        reply = (self.wait_for_reply(self.kc.execute(code, silent=True)) or {})["content"]
        if reply["status"] != "ok":
            raise GpuextError(f"Could not start the run: {last_lines(reply.get('evalue', ''))}. Run `gpuext doctor`.")

    def output(self, outs: Any, msg: dict[str, Any], display_id: str | None, cell_index: int) -> Any:
        content = msg["content"]
        if self._echo and (msg["msg_type"] == "stream" or (msg["msg_type"] == "error" and not self._is_script)):
            self._front.progress("")
            text = content["text"] if msg["msg_type"] == "stream" else "\n".join(content["traceback"]) + "\n"
            shown = "\r".join(map(printable, _COLOURS.sub("", text).split("\r")))
            print(shown, end="", file=self._echo if content.get("name") == "stdout" else sys.stderr, flush=True)
        return super().output(outs, msg, display_id, cell_index)


def _read(path: Path, arguments: list[str]) -> Any:
    if not path.is_file():
        nearby = (other.name for other in path.parent.glob("*") if other.suffix in (".ipynb", ".py"))
        raise NotFound(
            f"There is no file {path}.{suggestion(path.name, nearby)} Give the path of a notebook or a script."
        )
    if path.suffix == ".py":
        cell = f"from jupyter_gpuext.agent import script\nscript.run({[path.name, *arguments]!r})\ndel script"
        return nbformat.v4.new_notebook(cells=[nbformat.v4.new_code_cell(cell)])
    if arguments:
        raise UsageError("Only a script takes arguments after `--`. Leave them out.")
    try:
        notebook = nbformat.reads(path.read_text("utf-8-sig"), as_version=4, capture_validation_error={})
        if not all(isinstance(cell.source, str) and cell.cell_type for cell in notebook.cells):
            raise ValueError
    except Exception as error:  # nbformat raises nearly anything for a file that is not a notebook
        cause = error.__cause__ if isinstance(error.__cause__, ValueError) else error
        why = last_lines(str(cause)) if isinstance(cause, (ValueError, OSError)) else ""
        raise UsageError(
            f"{path} cannot be read as a notebook: {why or 'it has no list of cells'}. "
            "Give a .ipynb file saved by Jupyter, or a .py script."
        ) from None
    language = notebook.metadata.get("kernelspec", {}).get("language", "python")
    if str(language).lower() != "python":
        raise UsageError(f"{path.name} is written in {printable(str(language))}. Give a Python notebook.")
    return notebook


def _output_path(path: Path, chosen: str | None) -> Path | None:
    if not chosen:
        output = None if path.suffix == ".py" else path.with_suffix(".out.ipynb")
    else:
        output = Path(os.path.expanduser(chosen)).resolve()
    if output and (output.is_dir() or not os.access(output.parent, os.W_OK) or output.suffix == ".py"):
        raise UsageError(f"Cannot write a notebook to {output}. Give -o a .ipynb file in a folder that exists.")
    return output


def _followed(output: Path, before: api.SessionInfo, client: HubClient) -> Path:
    """The folder may have moved during the run."""
    with contextlib.suppress(GpuextError, ValueError):
        return Path(client.session(before.id).folder) / output.relative_to(before.folder)
    return output


def _write(notebook: Any, output: Path) -> None:
    staged = output.with_name(f".gpuext-{output.name}")
    try:
        nbformat.write(notebook, staged)
        staged.replace(output)
    except OSError as error:
        raise GpuextError(f"Cannot write {output}: {error.strerror}. Choose another place with -o.") from None


def _own_attach(notebook: Any) -> str | None:
    line = _OWN_ATTACH.search("\n".join(cell.source for cell in notebook.cells if cell.cell_type == "code"))
    return line[1] if line else None


def _take_notebooks_own_attach(notebook: Any, path: Path, args: Namespace) -> None:
    """Its flags hold under the command line's. Its target, and how to reach it, only if none was given."""
    line = _own_attach(notebook)
    if not line or re.search("[${]", line):  # variables have no values yet
        return
    own = grammar.parse(grammar.split(line), in_notebook=True, relative_to=path.parent)
    taken = {name: text for name, text in own.options.items() if name in _ALWAYS_TAKEN or not args.target}
    if not args.target and not args.offer:
        args.target = own.target
        args.offer = own.offer
    args.options = taken | args.options
    args.yes = args.yes or own.yes
    args.folder = args.folder or (own.folder and str(path.parent / os.path.expanduser(own.folder)))
