"""The `resumable` loops of one cell: where each stands, and how the cell gets back there."""

from __future__ import annotations

import itertools
import pickle
import sys
import time
import types
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any

from ..checkpoint.storage.contents import EXCLUDED, OURS, users
from ..checkpoint.storage.manifest import Manifest
from ..model.errors import GpuextError, Refused
from ..model.text import with_reasons
from . import counters, misuse, randomness
from .counters import Counters, LoaderCopies
from .host import Order, Pace, Run
from .in_place import InPlaceRestorer
from .randomness import Generators, Snapshot

_PLACES = OURS + "places"
_ITEMS = OURS + "items_"
_STATE = OURS + "state_"
#: An item that takes less holds no loop of its own, unless one has been seen there.
BRIEF_S = 0.002


@dataclass
class Scope:
    """The cell itself, or one item's turn in a loop."""

    entered: int = 0
    #: The random state when the last loop in it ended.
    after_last: Snapshot | None = None


@dataclass(eq=False)
class Level:
    """One running loop."""

    iterable: Iterable[Any]
    state: object
    #: Which function and line it is, and how many loops came before it in its scope.
    site: str
    ordinal: int
    #: The variables of the function that it is in.
    own: dict[str, Any] | None
    lead_in: Snapshot | None
    #: The random state before its iterator was made, and before its present item was taken.
    entry: Snapshot = field(default_factory=dict)
    turn: Snapshot | None = None
    iterator: Iterator[Any] = field(default_factory=lambda: iter(()))
    generators: Generators = field(default_factory=dict)
    #: After a resume, those of them that the iterator holds.
    drawn_from: Generators = field(default_factory=dict)
    #: Its iterable's counters before the iterator was made.
    counted: Counters = field(default_factory=dict)
    copies: LoaderCopies | None = None
    done: int = 0
    began_with: int = 0
    turn_at: float = 0.0
    has_inner: bool = False
    scope: Scope = field(default_factory=Scope)

    def place(self) -> dict[str, Any]:
        return {
            name: getattr(self, name) for name in ("site", "ordinal", "lead_in", "entry", "turn", "counted", "done")
        }


class LoopStack:
    """The nested loops that a cell is in. It saves their places, and takes each loop back to its own."""

    def __init__(self, run: Run) -> None:
        self._run = run
        self._host = run.host
        self._cell = Scope()
        self._levels = list[Level]()
        #: While resuming: where each level stood, and variables to stand in for the loops that are passed over.
        self._places: list[dict[str, Any]] = []
        self._spare: dict[str, Any] | None = None
        self._is_spare_used = False
        saved = run.saved
        if saved and saved.loop and not saved.loop.files:
            before = randomness.snapshot({})
            self._spare = self._load(saved)
            self._places = self._spare[_PLACES]
            randomness.put_back(before, {})
            run.is_resuming = True
            run.has_saved = True

    @property
    def is_open(self) -> bool:
        return bool(self._levels) or self._run.is_resuming

    def enter(self, iterable: Iterable[Any], state: object, frame: types.FrameType) -> Level | None:
        """None for a loop that had finished."""
        depth = len(self._levels)
        scope = self._scope()
        own = dict(frame.f_locals) if misuse.is_function(frame) else None
        site = f"{frame.f_code.co_name}:{frame.f_lineno}"
        level = Level(iterable, state, site, scope.entered, own, scope.after_last)
        scope.entered += 1
        if self._levels:
            self._levels[-1].has_inner = True
        level.generators = self._generators(level)
        if not self._run.is_resuming:
            level.entry = randomness.snapshot(level.generators)
            level.counted = counters.read(iterable)
            level.iterator = iter(iterable)
        elif level.ordinal < self._places[depth]["ordinal"]:
            self._pass_over(level, self._places[depth])
            return None
        else:
            self._resume(level, self._places[depth])
        self._levels.append(level)
        return level

    def before_item(self, level: Level, pace: Pace, now: float) -> None:
        run = self._run
        is_first = level.done == level.began_with
        if run.is_resuming and not is_first:
            raise self._cannot_resume()
        if self._levels[-1] is not level:  # an inner loop was left by `break`, and something still holds it
            del self._levels[self._levels.index(level) + 1 :]
        if level.scope.entered:
            level.scope = Scope()
        order = None if run.is_resuming else run.order(now)
        is_due = not run.has_saved if is_first else pace.is_due(level.done, now - run.saved_at)
        is_wanted = order or is_due or is_first or level.has_inner or now - level.turn_at > BRIEF_S
        level.turn = randomness.snapshot(level.generators) if is_wanted else None
        level.turn_at = now
        if order or is_due:
            self._save(order)

    def leave(self, level: Level) -> None:
        if level.copies:
            level.copies.update()
        if level in self._levels:
            del self._levels[self._levels.index(level) :]
            self._scope().after_last = randomness.snapshot(level.generators)

    def _scope(self) -> Scope:
        return self._levels[-1].scope if self._levels else self._cell

    def _generators(self, level: Level) -> Generators:
        own = {f"local {name}": value for name, value in (level.own or {}).items()}
        return randomness.find({**self._host.namespace, **own, "the iterable": level.iterable})

    def _save(self, order: Order | None) -> None:
        run = self._run
        levels = self._levels
        also: dict[str, Any] = {_PLACES: [level.place() for level in levels]}
        for depth, level in enumerate(levels):
            if level.copies:
                level.copies.update()
            also[f"{_STATE}{depth}"] = level.state
            if _is_sequence(level.iterable):
                also[f"{_ITEMS}{depth}"] = level.iterable
        place = ", ".join(map(_describe, levels))
        try:
            manifest = self._host.save(also, place, order)
        except GpuextError as error:
            run.has_saved = True
            return run.could_not_save(error)
        finally:
            turn = levels[-1].turn
            if turn:  # pickling may have drawn numbers
                randomness.put_back(turn, {})
        why = next((why for name, why in manifest.skipped.items() if name.startswith(_STATE)), None)
        if why:
            raise Refused(f"The loop's `state` cannot be saved: {why}. Leave that object out of it.")
        afresh = self._made_afresh(manifest)
        if afresh:
            run.tell(f"Not saved, and so as this cell makes them if the loop resumes: {with_reasons(afresh)}.")
        return run.after_save(order, place)

    def _made_afresh(self, manifest: Manifest) -> dict[str, str]:
        if self._run.has_saved:
            return {}
        made = {name for cell in manifest.setup for name in cell.made}
        kinds = {name: type(self._host.namespace.get(name)).__module__ for name in users(manifest.skipped)}
        names = (name for name, kind in kinds.items() if not kind.startswith(("tqdm", __package__)))
        return {
            name: manifest.skipped[name] for name in names if name not in made and manifest.skipped[name] != EXCLUDED
        }

    def _load(self, saved: Manifest) -> dict[str, Any]:
        variables, failed = self._host.load(saved)
        if failed or _PLACES not in variables:
            raise Refused(
                f"The loop cannot go on, as these did not load: {with_reasons(failed) or 'its place'}. Put that right, "
                f"run `%gpu restore {saved.id}`, and then this cell. Without the restore it starts from its beginning."
            )
        return variables

    def _pass_over(self, level: Level, place: dict[str, Any]) -> None:
        """The code between it and the next loop expects a loop's results, and gets the latest."""
        assert self._run.saved
        self._spare = self._spare or self._load(self._run.saved)
        self._is_spare_used = True
        steering = misuse.steering(self._run.source) & self._host.namespace.keys()
        variables = {name: value for name, value in self._spare.items() if name not in steering}
        self._restore(level, variables, with_state=level.site == place["site"], keep=set(self._host.namespace))
        if place["lead_in"]:
            randomness.put_back(place["lead_in"], self._generators(level))

    def _resume(self, level: Level, place: dict[str, Any]) -> None:
        run = self._run
        depth = len(self._levels)
        saved = self._run.saved
        assert saved and saved.loop
        if level.site != place["site"]:
            raise self._cannot_resume()
        level.lead_in = place["lead_in"]
        level.entry = place["entry"]
        level.done = place["done"]
        level.began_with = level.done
        level.counted = place["counted"]
        variables = self._spare if self._spare and not self._is_spare_used else self._load(saved)
        self._spare = None
        by_value = f"{_ITEMS}{depth}" in variables
        level.drawn_from = {} if by_value else self._skip_finished(level)
        level.copies = None if by_value else LoaderCopies(level.iterable, self._host.namespace)
        items = self._restore(level, variables, with_state=True, keep=())
        if by_value:
            level.iterable = items
            level.iterator = itertools.islice(items, level.done, None)
        if level.own is None:
            for one in (*self._levels, level):
                randomness.reinstate(one.drawn_from, self._host.namespace)
        for one in (*self._levels, level):
            one.generators = self._generators(one)
        if place["turn"]:
            randomness.put_back(place["turn"], level.generators)
        if depth == len(self._places) - 1:
            run.is_resuming = False
            run.saved_at = time.monotonic()
            run.goes_on_from(saved.loop.place)

    def _skip_finished(self, level: Level) -> Generators:
        """Returns the generators that its iterator draws from."""
        randomness.put_back(level.entry, level.generators)
        counters.write(level.iterable, level.counted)
        level.iterator = iter(level.iterable)
        if sum(1 for _ in itertools.islice(level.iterator, level.done)) < level.done:
            raise self._cannot_resume()
        before = level.entry["held"]
        return {
            path: one
            for path, one in level.generators.items()
            if "." in path or not _is_same(randomness.state_of(one), before.get(path))
        }

    def _restore(self, level: Level, variables: dict[str, Any], *, with_state: bool, keep: Iterable[str]) -> Any:
        """Returns the loop's own items, where they were saved."""
        assert self._run.saved
        depth = len(self._levels)
        namespace = self._host.namespace
        restorer = InPlaceRestorer()
        items = variables.get(f"{_ITEMS}{depth}")
        for index, one in enumerate([*self._levels, *[level] * with_state]):
            if one.state is not None:
                restorer.restore(variables[f"{_STATE}{index}"], one.state)
        if level.own is not None or any(one.state is not None for one in (*self._levels, level)):
            # The function's arguments may be these very objects.
            variables = {name: restorer.restore(variables[name], namespace.get(name)) for name in users(variables)}
            items = restorer.restore(items, level.iterable) if with_state else None
        self._host.rebind(variables, self._run.saved, set(keep))
        return items

    def _cannot_resume(self) -> Refused:
        assert self._run.saved
        self._run.is_resuming = False
        return Refused(
            "The loops do not run as they did before, so there is no place to go on from. "
            f"`%gpu restore {self._run.saved.id}` has the variables as they were last saved."
        )


def _is_sequence(iterable: object) -> bool:
    """These are saved as they are, since the code that shuffled one may not give the same order again."""
    torch = sys.modules.get("torch")
    numpy = sys.modules.get("numpy")
    return type(iterable) in (list, tuple, torch and torch.Tensor, numpy and numpy.ndarray)


def _is_same(state: Any, other: Any) -> bool:
    if hasattr(state, "numpy") and hasattr(other, "numpy"):
        return bool(state.equal(other))
    return pickle.dumps(state) == pickle.dumps(other)


def _describe(level: Level) -> str:
    try:
        return f"item {level.done:,} of {len(level.iterable):,}"  # type: ignore[arg-type]
    except TypeError:
        return f"item {level.done:,}"
