"""Finds the places in modules that cells changed, and puts their values back on the next machine.

A library also changes its own globals, such as the note that CUDA has started, and those must stay behind. So a place
counts only if code of the user's writes to it, or if it holds code of the user's.
"""

from __future__ import annotations

import collections
import contextlib
import importlib
import itertools
import logging
import os
import re
import sys
import types
import warnings
from collections.abc import Callable, Collection, Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from ..pickling.load_context import loading
from ..pickling.save_context import Call
from ..process.cell_context import is_running
from . import project_modules
from .cell_code import attributes_of
from .originals import wrappers_around
from .places import CONTAINERS, Place, follow, home_of
from .reach import Reach
from .search import search
from .writes import SOME_NAME, Step, Target, Writes, of_cell

#: After such a cell the modules are searched at once, and otherwise only before the box goes.
_MAY_REGISTER = re.compile(r"^\s*@|setattr|regist|patch|\.pandas\(", re.MULTILINE)
#: Each kernel has its own. One that holds a cell's code is found by the search.
_OF_THE_KERNEL = {"sys.stdin", "sys.stdout", "sys.stderr", "sys.displayhook", "sys.excepthook"}
#: A library's own subclass may not take being emptied and filled, as a lazy mapping of Transformers does not.
_REFILLED = (*CONTAINERS, collections.OrderedDict, collections.defaultdict)
_CODE = (type, types.FunctionType, types.BuiltinFunctionType, types.ModuleType)


@dataclass
class Changes:
    """What a checkpoint has to hold for the modules."""

    #: By the name of each place, the call that puts it back.
    calls: dict[str, tuple[Any, ...]] = field(default_factory=dict)
    #: The variables that are a library's own objects, and come back as the next process's.
    references: dict[str, Call] = field(default_factory=dict)


class ModuleChanges:
    """Remembers what the cells so far may have changed."""

    def __init__(self) -> None:
        self.writes = Writes()
        #: The names in those cells, and in the project's functions that they may have called.
        self.mentioned: set[str] = set()
        self.found: set[Place] = set()
        #: Set before a save that must miss nothing.
        self.should_search = False
        self._searched_at: int | None = None
        self._read: set[str] = set()

    def note_cell(self, shell: Any, source: str) -> None:
        """Also for one that the history lacks, and that leaves the count as it is."""
        self._searched_at = None
        if source not in self._read:
            self._read.add(source)
            self.writes.add(of_cell(source, shell.input_transformer_manager.transform_cell))
            self.should_search = self.should_search or bool(_MAY_REGISTER.search(source))

    def capture(self, shell: Any, folder: Path, left_out: Collection[int], poll: Callable[[], None]) -> Changes:
        """`left_out` has the ids of objects that are not to be saved."""
        namespace = shell.user_global_ns
        for source in set(shell.history_manager.input_hist_raw) - self._read:
            self.note_cell(shell, source)
        if self.should_search and self._searched_at != shell.execution_count:
            self.found |= search(namespace, {module.partition(".")[0] for _, module, _ in self.writes.imports}, poll)
            self._searched_at = None if is_running(namespace) else shell.execution_count
        self.should_search = False
        project = project_modules.files_in(folder, len(sys.modules))
        changes = Changes()
        modules = project_modules.writes_in(folder)
        reach = Reach([self.writes, *modules.values()])
        self.mentioned = reach.mentioned
        certain = self.found | set(self._imported_by_name(namespace, project, changes))
        certain |= _written(self.writes, _is_certain, namespace, None, project).keys()
        places = dict.fromkeys(certain, False)
        places |= _written(self.writes, lambda target: reach.may_have_run(target.within), namespace, None, project)
        literals = {name: _literals(writes, reach) for name, writes in modules.items()}
        changed = {
            (name, kind) for name, one in modules.items() for within, kind in one.changers if reach.may_have_run(within)
        }
        for name, writes in modules.items():
            own = _changed_in(name, changed) | _written_by_module(name, writes, reach, literals[name], project)
            places |= {place: is_deleted for place, is_deleted in own.items() if _is_state(place, project)}
        places = {place: one for place, one in places.items() if place in certain or not _is_as_imported(place)}
        places |= dict.fromkeys(_holding_the_same(places, project), False)
        for place, may_be_deleted in sorted(places.items(), key=lambda pair: str(pair[0])):
            if call := _call_for(place, may_be_deleted, left_out):
                is_guess = place not in certain and _may_be_as_imported(place, literals)
                changes.calls[str(place)] = (put_back_aloud, *call[1:]) if is_guess else call
        return changes

    def _imported_by_name(
        self, namespace: Mapping[str, Any], project: Mapping[str, str], changes: Changes
    ) -> Iterator[Place]:
        """After `from config import options`, the variable and the module must go on holding one object."""
        starred = [module for name, module, _ in self.writes.imports if name == "*" and module in project]
        by_star = [(name, module, name) for module in starred for name in attributes_of(sys.modules.get(module)).copy()]
        for name, module, attribute in (*self.writes.imports, *(one for one in by_star if one[0][:1] != "_")):
            value = namespace.get(name)
            if not _can_change(value) or attributes_of(sys.modules.get(module)).get(attribute) is not value:
                continue
            if module in project:
                yield Place(module, (Step(attribute),))
            elif type(value) in _REFILLED or _travels_otherwise(value):
                aliases = [alias for alias, one in list(namespace.items()) if one is value]
                changes.references |= dict.fromkeys(aliases, Call(imported, module, attribute))
                if not _travels_otherwise(value):
                    yield Place(module, (Step(attribute),), in_place=True)


def _is_certain(target: Target) -> bool:
    return target.is_sure and not any(step.key in (SOME_NAME, "__dict__") for step in target.steps)


def _written(
    writes: Writes,
    counts: Callable[[Target], bool],
    names: Mapping[str, Any],
    module: str | None,
    project: Mapping[str, str],
) -> dict[Place, bool]:
    """Whether each may have been deleted. `names` are the globals of the code, which are `module`'s or the cells'."""
    imports = {name: Place(source, (Step(attribute),) * bool(attribute)) for name, source, attribute in writes.imports}
    places: dict[Place, bool] = {}
    for target in filter(counts, writes.targets):
        with contextlib.suppress(Exception):  # that line has not run, or means another object
            start = home_of(names.get(target.root)) if target.steps else None
            start = start or _imported_as(target.root, imports, names)
            if not start and module and (target.root in names or target.root == SOME_NAME):
                start = Place(module, (Step(target.root),))
            if start and (place := _place_of(target, start, project)):
                for one in _meant_by(place, project):
                    places[one] = places.get(one, False) or target.is_deleted
    return places


def _meant_by(place: Place, project: Mapping[str, str]) -> list[Place]:
    """A computed name may be that of any plain value in the project's module or class."""
    if place.module not in project or place.steps[-1].key not in (SOME_NAME, "__dict__"):
        return [place]
    owner = Place(place.module, place.steps[:-1])
    values = project_modules.plain_globals(follow(sys.modules[owner.module], owner.steps))
    imported = {} if owner.steps else project_modules.as_imported(owner.module) or {}
    return [
        owner.then(Step(name)) for name, value in values.items() if name not in imported or imported[name] is not value
    ]


def _literals(writes: Writes, reach: Reach) -> set[str]:
    """The globals that are the same after an import on any machine."""
    return writes.literals - {target.root for target in writes.targets if target.within in reach.at_import}


def _written_by_module(
    name: str, writes: Writes, reach: Reach, literals: set[str], project: Mapping[str, str]
) -> dict[Place, bool]:
    """A literal does no harm if it is unchanged, so it goes even if no call is seen."""

    def counts(target: Target) -> bool:
        return target.root in literals or reach.may_have_run(target.within)

    return _written(writes, counts, attributes_of(sys.modules[name]), name, project)


def _changed_in(module: str, classes: Collection[tuple[str, str]]) -> dict[Place, bool]:
    """The globals that were bound anew in any way, and the instances of `classes`, whose methods changed them."""
    imported = project_modules.as_imported(module) or {}
    return {
        Place(module, (Step(name),)): False
        for name, value in list(attributes_of(sys.modules[module]).items())
        if imported.get(name, value) is not value
        or (classes and any((kind.__module__, kind.__name__) in classes for kind in type(value).__mro__))
    }


def _is_as_imported(place: Place) -> bool:
    imported = project_modules.as_imported(place.module) or {}
    with contextlib.suppress(Exception):
        value = place.read()
        return imported[str(place.steps[0].key)] is value and project_modules.is_simple(value)
    return False


def _may_be_as_imported(place: Place, literals: Mapping[str, set[str]]) -> bool:
    """For a value that an import which nobody saw may have computed from its machine."""
    is_computed = place.module in literals and place.steps[0].key not in literals[place.module]
    return is_computed and project_modules.as_imported(place.module) is None


def _imported_as(name: str, imports: Mapping[str, Place], names: Mapping[str, Any]) -> Place | None:
    """An import inside a function binds no global."""
    place = imports.get(name)
    if place and (name not in names or follow(sys.modules[place.module], place.steps) is names[name]):
        return place
    return None


def _place_of(target: Target, start: Place, project: Mapping[str, str]) -> Place | None:
    """Counted from the last module or class on the way."""
    owner = Place(start.module, ())
    steps = [*start.steps, *target.steps]
    value = sys.modules[owner.module]
    below: list[Step] = []
    for step in steps if target.in_place else steps[:-1]:
        value = follow(value, [step])
        below.append(step)
        if home := home_of(value):
            owner = home
            below = []
        elif _travels_otherwise(value) and (target.in_place or value is not sys.modules):
            return None
    below += steps[-1:] * (not target.in_place)
    if not below or (target.in_place and not (isinstance(value, CONTAINERS) or owner.module in project)):
        return None
    if owner.module in project:  # the whole object, as a variable would travel
        return owner.then(below[0])
    place = Place(owner.module, (*owner.steps, *below), target.in_place)
    return None if str(place) in _OF_THE_KERNEL or place.module == "__main__" else place


def _travels_otherwise(value: object) -> bool:
    ours = (os.environ, sys.path, sys.modules, sys.meta_path, sys.path_hooks, sys.path_importer_cache)
    return type(value).__name__ == "RcParams" or any(value is one for one in (*ours, warnings.filters, logging.root))


def _can_change(value: object) -> bool:
    return not isinstance(value, _CODE) and (type(value).__hash__ is None or bool(attributes_of(value)))


def _is_state(place: Place, project: Mapping[str, str]) -> bool:
    """Of what a module's functions write to, not a note that something is set up, nor a registry that imports fill."""
    try:
        value = place.read()
    except Exception:
        return False
    if str(place.steps[-1].key).startswith("_") and (value is None or type(value) is bool):
        return False
    if place.module not in project or not isinstance(value, CONTAINERS):
        return True
    items = value.values() if isinstance(value, dict) else value
    return not any(isinstance(item, _CODE) for item in itertools.islice(items, 100))


def _holding_the_same(places: Mapping[Place, bool], project: Mapping[str, str]) -> Iterator[Place]:
    """Where the project's modules have those objects too: imported, in a class, or as a default argument."""
    ids = set()
    for place in places:
        with contextlib.suppress(Exception):
            if place.module in project and _can_change(value := place.read()):
                ids.add(id(value))
    for module in project if ids else ():
        yield from (place for place, value in _held_by(Place(module, ()), sys.modules.get(module)) if id(value) in ids)


def _held_by(place: Place, owner: object) -> Iterator[tuple[Place, object]]:
    for name, value in list(attributes_of(owner).items()):
        inner = place.then(Step(name))
        yield inner, value
        if type(value) is types.FunctionType and value.__module__ == place.module:
            defaults = {
                "__defaults__": dict(enumerate(value.__defaults__ or ())),
                "__kwdefaults__": value.__kwdefaults__,
            }
            for kind, table in defaults.items():
                for key, default in (table or {}).items():
                    yield inner.then(Step(kind)).then(Step(key, is_item=True)), default
        elif issubclass(type(value), type) and home_of(value) == inner:
            yield from _held_by(inner, value)


def _call_for(place: Place, may_be_deleted: bool, left_out: Collection[int]) -> tuple[Any, ...] | None:
    version = project_modules.version_of(place.module)
    try:
        value = place.read()
    except Exception:
        return (put_back, place, version) if may_be_deleted and place.module in sys.modules else None
    if _travels_otherwise(value) or (id(value) in left_out and _can_change(value)):
        return None
    return put_back, place, version, value, wrappers_around(value)


def imported(module: str, attribute: str) -> object:
    return getattr(importlib.import_module(module), attribute)


def put_back(place: Place, version: str | None, *saved: Any) -> None:
    """With no value, it is deleted."""
    importlib.import_module(place.module)
    if version and project_modules.version_of(place.module) not in (None, version):
        loading.get().notice(f"`{place.module}` has been edited, so it starts anew, as it does when it is reloaded.")
    elif not saved:
        place.delete()
    else:
        value, wrappers = saved
        if wrappers_around(value) < wrappers:
            raise LookupError("a library's decorator pickles as the function that it wraps")
        place.write(value)
        module_changes.found.add(place)


def put_back_aloud(place: Place, version: str | None, *saved: Any) -> None:
    """So that a `DEVICE` which is only the laptop's does not put a box on its CPU in silence."""
    importlib.import_module(place.module)
    own = attributes_of(sys.modules[place.module]).get(place.steps[0].key) if len(place.steps) == 1 else None
    put_back(place, version, *saved)
    if saved and own is not None and all(map(project_modules.is_simple, (own, saved[0]))) and own != place.read():
        loading.get().notice(
            f"`{place}` is {saved[0]!r}, as on the last machine, since your code may have set it. "
            f"Its import here gives {own!r}: assign that if you want it."
        )


#: A process has one set of modules.
module_changes = ModuleChanges()
