"""The random generators that decide what a loop gets: the libraries' own, and those that variables hold."""

from __future__ import annotations

import contextlib
import random
import sys
from collections.abc import Iterator, Mapping
from typing import Any

#: Where data loaders and their parts keep generators.
_ATTRIBUTES = ("generator", "rng", "sampler", "batch_sampler", "dataset", "iterable", "base_dataloader")
_DEPTH = 4

#: A variable's name and the attributes that lead on from it, joined by dots.
Generators = dict[str, Any]
Snapshot = dict[str, Any]


def find(roots: Mapping[str, Any]) -> Generators:
    kinds: list[type] = [random.Random]
    numpy_random = sys.modules.get("numpy.random")
    if numpy_random:
        kinds += [numpy_random.Generator, numpy_random.RandomState]
    torch = sys.modules.get("torch")
    if torch:
        kinds.append(torch.Generator)
    named = [(name, value) for name, value in list(roots.items()) if isinstance(name, str)]
    return {path: found for name, value in named for path, found in _walk(name, value, tuple(kinds), _DEPTH)}


def snapshot(generators: Generators) -> Snapshot:
    states: Snapshot = {"random": random.getstate(), "held": {path: state_of(one) for path, one in generators.items()}}
    numpy_random = sys.modules.get("numpy.random")
    if numpy_random:
        states["numpy"] = numpy_random.get_state(legacy=False)
    torch = sys.modules.get("torch")
    if torch:
        states["torch"] = torch.get_rng_state()
        if torch.cuda.is_initialized():
            states["cuda"] = torch.cuda.get_rng_state_all()
    return states


def put_back(states: Snapshot, generators: Generators) -> None:
    random.setstate(states["random"])
    if "numpy" in states:
        __import__("numpy").random.set_state(states["numpy"])
    if "torch" in states:
        torch = __import__("torch")
        torch.set_rng_state(states["torch"])
        for device, state in enumerate(states.get("cuda", [])[: torch.cuda.device_count()]):
            torch.cuda.set_rng_state(state, device)
    for path in generators.keys() & states["held"].keys():
        set_state(generators[path], states["held"][path])


def reinstate(generators: Generators, roots: dict[str, Any]) -> None:
    """A running iterator holds these, so they take the place of their restored copies."""
    copies = find(roots)
    originals = {id(copies[path]): one for path, one in generators.items() if path in copies}
    for path, copy in copies.items():
        original = originals.get(id(copy))
        if original is not None:
            set_state(original, state_of(copy))
            holder = roots
            steps = path.split(".")
            for step in steps[:-1]:
                holder = vars(holder[step])
            holder[steps[-1]] = original


def state_of(generator: Any) -> Any:
    if isinstance(generator, random.Random):
        return generator.getstate()
    return generator.bit_generator.state if hasattr(generator, "bit_generator") else generator.get_state()


def set_state(generator: Any, state: Any) -> None:
    if isinstance(generator, random.Random):
        generator.setstate(state)
    elif hasattr(generator, "bit_generator"):
        generator.bit_generator.state = state
    else:
        generator.set_state(state)


def _walk(path: str, value: object, kinds: tuple[type, ...], depth: int) -> Iterator[tuple[str, Any]]:
    if issubclass(type(value), kinds):
        if not isinstance(value, random.SystemRandom):
            yield path, value
    elif depth and not issubclass(type(value), (type, type(sys))):
        attributes: Mapping[str, Any] = {}
        with contextlib.suppress(Exception):
            attributes = object.__getattribute__(value, "__dict__")
        for name in _ATTRIBUTES if attributes else ():
            if name in attributes:
                yield from _walk(f"{path}.{name}", attributes[name], kinds, depth - 1)
