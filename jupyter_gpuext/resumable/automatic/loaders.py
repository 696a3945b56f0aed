"""Pickles the running iterator of a PyTorch `DataLoader`, with the order of samples that it has drawn."""

from __future__ import annotations

import collections
import contextlib
import importlib
import itertools
import sys
from collections.abc import Iterator, Sequence
from typing import Any

from ...checkpoint.arrays import set_vars
from ...checkpoint.storage.errors import NotSaved
from .generators import has_started, inner_iterator, locals_of

_SAMPLERS = "torch.utils.data.sampler"
_LOADERS = "torch.utils.data.dataloader"
_KNOWN = tuple(f"{name}Sampler.__iter__" for name in ("Batch", "Random", "SubsetRandom", "WeightedRandom"))
_LIST_ITERATOR: type = type(iter([0]))


class Indices:
    """A sampler's iterator, after it has drawn its order."""

    def __init__(self, order: Sequence[int], done: int, last_draw: tuple[int, Any] | None = None) -> None:
        self.order = order
        self.done = done
        #: A `RandomSampler` ends by shuffling so many once more, which moves a generator that it was given.
        self.last_draw = last_draw

    def __iter__(self) -> Indices:
        return self

    def __next__(self) -> int:
        if self.done < len(self.order):
            self.done += 1
            return self.order[self.done - 1]
        if self.last_draw:
            sys.modules["torch"].randperm(self.last_draw[0], generator=self.last_draw[1])
            self.last_draw = None
        raise StopIteration


class WorkersAgain:
    """A loader's iterator with worker processes. They load the finished batches again, and so draw as before."""

    def __init__(self, options: dict[str, Any], indices: Indices, seed: int, done: int) -> None:
        self.options = options
        self.indices = indices
        self.seed = seed
        self.done = done
        self.inner: Any = None

    def __iter__(self) -> WorkersAgain:
        return self

    def __next__(self) -> Any:
        __tracebackhide__ = True
        self.start()
        return next(self.inner)

    def __len__(self) -> int:
        self.start()
        return len(self.inner)

    def __reduce__(self) -> tuple[Any, ...]:
        if self.inner is None:
            return WorkersAgain, (self.options, self.indices, self.seed, self.done)
        return _reduce_with_workers(self.inner)

    def start(self) -> None:
        """Not as it loads: the dataset may be incomplete then."""
        if self.inner is not None:
            return
        seed = self.seed
        library = importlib.import_module(_LOADERS)
        base: Any = library._MultiProcessingDataLoaderIter

        class Seeded(base):  # type: ignore[misc]
            _base_seed = property(lambda _: seed, lambda *_: None)

        sampler = _Once(self.indices)
        generator = sys.modules["torch"].Generator()
        loader = library.DataLoader(sampler=sampler, generator=generator, **self.options)
        self.inner = Seeded(loader)
        collections.deque(itertools.islice(self.inner, self.done), maxlen=0)


class _Once:
    def __init__(self, indices: Indices) -> None:
        self.indices = indices

    def __iter__(self) -> Indices:
        return self.indices

    def __len__(self) -> int:
        return len(self.indices.order)


def reducers() -> dict[type, Any]:
    module = sys.modules.get(_LOADERS)
    if not hasattr(module, "_MultiProcessingDataLoaderIter"):
        return {}
    return {
        vars(module)["_SingleProcessDataLoaderIter"]: _reduce_in_process,
        vars(module)["_MultiProcessingDataLoaderIter"]: _reduce_with_workers,
        WorkersAgain: WorkersAgain.__reduce__,
    }


def remaining(iterator: Any) -> int | None:
    """Only with the library's own samplers."""
    with contextlib.suppress(Exception):
        if isinstance(iterator, sys.modules[_LOADERS]._BaseDataLoaderIter):
            return int(len(iterator) - iterator._num_yielded)
    return None


def has_persistent_workers(one: object) -> bool:
    """Their random states are in other processes, and the loader draws otherwise when it starts them anew."""
    kind = getattr(sys.modules.get(_LOADERS), "DataLoader", None)
    return bool(kind and issubclass(type(one), kind) and vars(one).get("_iterator") is not None)


def reduce_generator(generator: Any) -> tuple[Any, ...] | None:
    if generator.gi_frame.f_globals.get("__name__") != _SAMPLERS or generator.__qualname__ not in _KNOWN:
        return None
    variables = locals_of(generator)
    sampler = variables["self"]
    if not has_started(generator):
        return iter, (sampler,)
    if generator.__qualname__.startswith("Batch"):
        return batches, (_sample_iterator(generator), sampler.batch_size, sampler.drop_last)
    indices = _indices(generator, sampler)
    return Indices, (indices.order, indices.done, indices.last_draw)


def batches(indices: Iterator[int], size: int, drop_last: bool) -> Any:
    return iter(importlib.import_module(_SAMPLERS).BatchSampler(indices, size, drop_last))


def _sample_iterator(batch_generator: Any) -> Any:
    found = locals_of(batch_generator).get("sampler_iter") if batch_generator.gi_frame else None
    if found is None:
        raise NotSaved("a DataLoader whose order of samples cannot be read here")
    return found


def _indices(iterator: Any, sampler: Any) -> Indices:
    """With the whole order, from its first sample."""
    if type(iterator) is Indices:
        return iterator
    if type(sampler).__iter__ is sys.modules[_SAMPLERS].SequentialSampler.__iter__:
        size = len(sampler.data_source)
        return Indices(range(size), size - iterator.__length_hint__())
    name = getattr(iterator, "__qualname__", "")
    is_known = name in _KNOWN[1:] and iterator.gi_frame and has_started(iterator)
    inner = inner_iterator(iterator) if is_known else iterator
    reduced: Any = inner.__reduce__() if type(inner) is _LIST_ITERATOR else ()
    if len(reduced) < 3:
        raise NotSaved("a DataLoader whose order of samples cannot be read here")
    order = reduced[1][0]
    last_draw = None
    if name.startswith("Subset"):
        order = [sampler.indices[index] for index in order]
    elif name.startswith("Random"):
        size = locals_of(iterator)["n"]
        if sampler.replacement or sampler.num_samples > size:
            raise NotSaved("a DataLoader whose sampler draws as it goes")
        if sampler.generator is not None and sampler.num_samples == size:
            last_draw = size, sampler.generator
    return Indices(order, reduced[2], last_draw)


def _reduce_in_process(iterator: Any) -> tuple[Any, ...]:
    # The fetcher of an iterable dataset holds the dataset's iterator, which must be seen too.
    parts = {**vars(iterator), "_dataset_iterator": getattr(iterator._dataset_fetcher, "dataset_iter", None)}
    if iterator._dataset_kind == sys.modules[_LOADERS]._DatasetKind.Iterable:
        size = iterator._index_sampler.batch_size if iterator._auto_collation else None
        endless = itertools.repeat([None] * size if size else None)
        parts["_sampler_iter"] = endless
    return object.__new__, (type(iterator),), parts, None, None, set_vars


def _reduce_with_workers(iterator: Any) -> tuple[Any, ...]:
    library = sys.modules[_SAMPLERS]
    if iterator._shutdown and not iterator._persistent_workers:
        return iter, ((),)
    if iterator._persistent_workers:
        raise NotSaved("a DataLoader with persistent_workers")
    if iterator._dataset_kind != sys.modules[_LOADERS]._DatasetKind.Map or not getattr(iterator, "_in_order", True):
        raise NotSaved("a DataLoader whose workers choose the order")
    sampler = iterator._index_sampler
    samples = iterator._sampler_iter
    options: dict[str, Any] = {"batch_size": None}
    if iterator._auto_collation:
        if type(sampler) is not library.BatchSampler:
            raise NotSaved("a DataLoader with workers and a batch sampler of its own")
        options = {"batch_size": sampler.batch_size, "drop_last": sampler.drop_last}
        sampler = sampler.sampler
        samples = sampler.indices if type(sampler) is _Once else _sample_iterator(samples)
    drawn = _indices(samples, sampler)
    names = ("dataset", "num_workers", "collate_fn", "pin_memory", "timeout", "worker_init_fn", "prefetch_factor")
    options |= {name: getattr(iterator, f"_{name}") for name in names}
    options["multiprocessing_context"] = iterator._workers[0]._start_method
    return WorkersAgain, (options, Indices(drawn.order, 0, drawn.last_draw), iterator._base_seed, iterator._num_yielded)
