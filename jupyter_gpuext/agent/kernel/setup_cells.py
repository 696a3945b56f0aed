"""`%%gpu setup`: cells that each new box runs again, so that what they make need not travel."""

from __future__ import annotations

import contextlib
import gc
import importlib
import sys
from collections.abc import Callable, Collection, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

from IPython.utils.capture import capture_output

from ...checkpoint.bulk.pieces import PickledBlob
from ...checkpoint.load import Loaded
from ...checkpoint.pickling.namespace import user_variables
from ...checkpoint.storage.contents import OURS
from ...checkpoint.storage.errors import describe
from ...checkpoint.storage.manifest import Manifest, SetupCell
from ...model.errors import GpuextError
from ...resumable import cell_names

#: A large variable's smaller buffers travel all the same, as small variables do.
SMALLEST_REMADE_BUFFER_BYTES = 64 << 10
_SEEDS = OURS + "seeds"

#: Saves these variables, with the process's state or without.
Save = Callable[[Mapping[str, Any], bool], Manifest]


@dataclass
class _Ran:
    code: str
    inputs: Manifest
    #: What it made, by name. Ids, because a reference would keep a model in memory.
    made: dict[str, int]
    unsaved: set[str]
    chunks: set[str]


class SetupCells:
    """Records the set-up cells that have run and what they made, and runs them again."""

    def __init__(self, shell: Any, save: Save, load: Callable[[Manifest], Loaded]) -> None:
        self._shell = shell
        self._save = save
        self._load = load
        self._ran: list[_Ran] = []
        self._running: tuple[str, Manifest, dict[str, int], bool] | None = None
        #: Whether the cell that is about to run had the magic's line.
        self.is_next = False

    def before_cell(self, code: str) -> None:
        is_setup = self.is_next
        self.is_next = False
        if not is_setup:
            return
        source = self._shell.transform_cell(code)
        variables = user_variables(self._shell)
        if "numpy" in code or "numpy" in sys.modules:
            with contextlib.suppress(ImportError):
                importlib.import_module("numpy.random")  # or its state would not be saved
        names = cell_names.through_functions(cell_names.reads(source), variables) - self._still_made().keys()
        with _warning_on_failure():
            inputs = self._save({name: variables[name] for name in sorted(names & variables.keys())}, True)
            self._running = code, inputs, _ids(variables), "torch" in sys.modules

    def after_cell(self, succeeded: bool) -> None:
        running = self._running
        self._running = None
        if not running or not succeeded:
            return
        code, inputs, before, had_torch = running
        with _warning_on_failure():
            if not had_torch and (torch := sys.modules.get("torch")):  # it picks a seed at random as it is imported
                seeds = [torch.initial_seed(), torch.cuda.initial_seed() if torch.cuda.is_initialized() else None]
                inputs.parts += self._save({_SEEDS: seeds}, False).parts
            self._keep(self._record(code, inputs, before))

    def stamp(self, manifest: Manifest) -> None:
        """Add the cells to a checkpoint, and mark the chunks that they make."""
        made = self._still_made()
        for ran in self._ran:
            # One that could be saved at first may have been changed since, and a new one must not pass for it.
            kept = [name for name in manifest.skipped if made.get(name) is ran and name in ran.unsaved]
            manifest.setup.append(SetupCell(ran.code, ran.inputs, kept))
        self.mark_remade(manifest)

    def mark_remade(self, manifest: Manifest) -> None:
        if self._ran:
            read = {digest for ran in self._ran for digest in ran.inputs.chunks}
            manifest.remade = sorted(set().union(*(ran.chunks for ran in self._ran)) & manifest.chunks.keys() - read)

    def has_bound(self, name: str) -> bool:
        return any(name in cell_names.binds(self._shell.transform_cell(ran.code)) for ran in self._ran)

    def have_run(self, cells: list[SetupCell]) -> bool:
        return [cell.inputs.id for cell in cells] == [ran.inputs.id for ran in self._ran]

    def replay(self, cells: list[SetupCell]) -> list[str]:
        """In an empty namespace. Returns what to tell the user. A cell that fails stays, for the next box."""
        self._ran = []
        notices = []
        free_memory()
        for cell in cells:
            inputs = self._load(cell.inputs).variables
            seeds = inputs.pop(_SEEDS, None)
            if seeds:
                _seed_torch(*seeds)
            self._shell.user_ns.update(inputs)
            before = _ids(user_variables(self._shell))
            error = self._run_quietly(cell.code)
            if error:
                first_line = cell.code.strip().partition("\n")[0][:60]
                notices.append(f"The set-up cell `{first_line}` failed on this box with {describe(error)}.")
                self._ran.append(_Ran(cell.code, cell.inputs, {}, set(), set()))
            else:
                self._ran.append(self._record(cell.code, cell.inputs, before))
        return notices

    def forget_all_but(self, names: Collection[str]) -> None:
        """The other variables are about to be replaced, and a new object may get an old one's id."""
        for ran in self._ran:
            ran.made = {name: address for name, address in ran.made.items() if name in names}

    def _run_quietly(self, code: str) -> BaseException | None:
        shell = self._shell
        show = self._shell._showtraceback
        shell._showtraceback = lambda *_: None
        try:
            with capture_output():
                result = shell.run_cell(code, silent=True)
        except Exception as error:
            return error
        finally:
            shell._showtraceback = show
        failure: BaseException | None = result.error_before_exec or result.error_in_exec
        return failure

    def _record(self, code: str, inputs: Manifest, before: dict[str, int]) -> _Ran:
        variables = user_variables(self._shell)
        source = self._shell.transform_cell(code)
        bound = cell_names.binds(source)
        made = {name: id(value) for name, value in variables.items() if name in bound or before.get(name) != id(value)}
        changed = cell_names.reads(source) & self._still_made().keys()  # perhaps, and in place
        saved = self._save({name: variables[name] for name in (*made, *changed)}, False)
        return _Ran(code, inputs, made, set(saved.skipped), _worth_remaking(saved))

    def _keep(self, new: _Ran) -> None:
        """It takes the place of its own earlier run, also if it has been edited since."""
        source = self._shell.transform_cell(new.code)
        replaced = cell_names.binds(source) - cell_names.reads(source)
        for index, old in enumerate(self._ran):
            bound = cell_names.assigns(self._shell.transform_cell(old.code))
            is_its_own = old.code.strip() == new.code.strip() or (bound and bound <= replaced)
            if is_its_own and cell_names.reads(source).isdisjoint(bound):
                self._ran[index] = new
                return
        self._ran.append(new)

    def _still_made(self) -> dict[str, _Ran]:
        namespace = self._shell.user_ns
        pairs = ((name, address, ran) for ran in self._ran for name, address in ran.made.items())
        return {name: ran for name, address, ran in pairs if name in namespace and id(namespace[name]) == address}


def free_memory() -> None:
    gc.collect()
    torch = sys.modules.get("torch")
    if torch and torch.cuda.is_initialized():
        torch.cuda.empty_cache()


@contextlib.contextmanager
def _warning_on_failure() -> Iterator[None]:
    try:
        yield
    except GpuextError as error:
        print(f"This cell will not run again on the next box. {error}", file=sys.stderr)


def _worth_remaking(saved: Manifest) -> set[str]:
    large = (part for part in saved.parts if part.is_large)
    buffers = (blob for part in large for blob in part.buffers if blob.size >= SMALLEST_REMADE_BUFFER_BYTES)
    return {digest for blob in buffers if not isinstance(blob, PickledBlob) for digest in blob.chunks}


def _ids(variables: Mapping[str, Any]) -> dict[str, int]:
    return {name: id(value) for name, value in variables.items()}


def _seed_torch(seed: int, cuda_seed: int | None) -> None:
    with contextlib.suppress(ImportError):
        torch = importlib.import_module("torch")
        torch.manual_seed(seed)
        if cuda_seed is not None:
            torch.cuda.manual_seed_all(cuda_seed)
