"""`Trainer.fit` of Lightning, under either of its names."""

from __future__ import annotations

import contextlib
import csv
import functools
import inspect
import types
import warnings
from pathlib import Path
from typing import Any

from ...model.errors import Refused
from .. import counters, randomness
from ..automatic import obstacles
from . import samples, weights
from .side_state import SideState
from .training import Training, replaced, training

_FILE = "last.ckpt"


def install(module: types.ModuleType) -> None:
    original = module.Trainer.fit
    signature = inspect.signature(original)

    @functools.wraps(original)
    def fit(self: Any, *arguments: Any, **options: Any) -> Any:
        __tracebackhide__ = True
        with contextlib.ExitStack() as stack:
            call = None
            with contextlib.suppress(TypeError):  # the library says what is wrong
                call = signature.bind(self, *arguments, **options) if _is_simple(self) else None
            one = stack.enter_context(training()) if call else None
            if not call or not one:
                return original(self, *arguments, **options)
            given = call.arguments.get("train_dataloaders")
            one.recall(samples.of_data(getattr(given, "dataset", None)))
            _Follower(self, one).follow(stack)
            if one.folder:
                call.arguments["ckpt_path"] = str(one.folder / _FILE)
                if "weights_only" in signature.parameters:  # it is our own, and may hold any hyperparameter
                    call.arguments["weights_only"] = False
            return original(*call.args, **call.kwargs)

    module.Trainer.fit = fit


def _is_simple(trainer: Any) -> bool:
    """Any other is left to the safe points after its optimizer's steps. So is the search of a `Tuner`."""
    names = {type(one).__name__ for one in trainer.callbacks}
    is_alone = trainer.world_size == 1 and trainer.strategy.launcher is None
    return is_alone and names.isdisjoint(("LightningCheckpoints", "LearningRateFinder", "BatchSizeFinder"))


class _Follower:
    """Follows one training. The library starts the loader anew in the middle of an epoch, so this replays it."""

    def __init__(self, trainer: Any, one: Training) -> None:
        self._trainer = trainer
        self._training = one
        self._loop = trainer.fit_loop.epoch_loop
        self._setup_data = trainer.fit_loop.setup_data
        self._start_epoch = self._loop.on_run_start
        self._end_batch = self._loop.on_advance_end
        self._side: SideState | None = None
        #: The random states as this epoch's iterator was made, and before its first batch.
        self._states: dict[str, Any] = {}

    def follow(self, stack: contextlib.ExitStack) -> None:
        stack.enter_context(replaced(self._trainer.fit_loop, setup_data=self._on_setup_data))
        stack.enter_context(replaced(self._loop, on_run_start=self._on_epoch, on_advance_end=self._on_batch_end))
        if self._training.folder:
            warnings.filterwarnings("ignore", "You're resuming from a checkpoint that ended")
            for logger, version in zip(self._trainer.loggers, self._training.notes["versions"], strict=False):
                _keep_folder(logger, version)

    def _loaders(self) -> list[Any]:
        combined = self._trainer.fit_loop._combined_loader
        return list(combined.flattened) if combined else []

    def _generators(self) -> randomness.Generators:
        return randomness.find({str(number): loader for number, loader in enumerate(self._loaders())})

    def _on_setup_data(self) -> None:
        """Its first call makes the iterator of the first epoch."""
        __tracebackhide__ = True
        notes = self._training.notes
        if not self._loaders():
            if notes:
                randomness.put_back(notes["states"]["setup"], {})
            self._states["setup"] = randomness.snapshot({})
        self._setup_data()

    def _on_epoch(self, fetcher: Any) -> None:
        __tracebackhide__ = True
        trainer = self._trainer
        model = trainer.lightning_module
        if not self._side:
            holders = [*model.modules(), *trainer.callbacks, trainer.datamodule]
            known = [trainer, trainer.strategy, *weights.parts_of(model), *trainer.optimizers, *self._loaders()]
            self._side = SideState(holders, [], known, self._training.namespace)
        if self._training.notes:
            self._go_on(fetcher)
            return
        self._states["counted"] = [counters.read(loader) for loader in self._loaders()]
        before = randomness.snapshot(self._generators())
        iterator = getattr(fetcher.iterator, "_iterator", None)
        self._start_epoch(fetcher)
        self._states["iterator"] = None if getattr(fetcher.iterator, "_iterator", None) is iterator else before
        self._states["first"] = randomness.snapshot(self._generators())

    def _go_on(self, fetcher: Any) -> None:
        notes = self._training.notes
        self._states = notes["states"]
        assert self._side
        if not weights.restore(self._trainer.lightning_module, notes["weights"]):
            raise Refused("Lightning did not load the weights that it had saved. Run the cell again to start anew.")
        if self._states["iterator"]:
            for loader, counted in zip(self._loaders(), self._states["counted"], strict=True):
                counters.write(loader, counted)
            randomness.put_back(self._states["iterator"], self._generators())
            iter(fetcher)
        self._start_epoch(fetcher)
        randomness.put_back(self._states["first"], self._generators())
        for _ in range(notes["done"]):
            next(fetcher.iterator)
        fetcher.fetched = notes["done"]
        self._side.load(notes["side"], self._training.tell)
        for table, saved in zip(self._metric_tables(), self._side.unpickled(notes["metrics"]), strict=True):
            table.update(saved)
        self._trainer._logger_connector._first_loop_iter = False  # or the next `self.log` would empty them
        randomness.put_back(notes["now"], self._generators())
        self._training.note_resumed()

    def _on_batch_end(self, fetcher: Any) -> None:
        __tracebackhide__ = True
        trainer = self._trainer
        loop = self._loop
        self._end_batch(fetcher)
        if not self._training.point.is_due or loop._should_accumulate() or loop._is_training_done:
            return
        # From these, the library would validate or end the epoch a second time.
        is_last = loop.batch_progress.is_last_batch or loop._should_check_val_fx(fetcher) or trainer.should_stop
        if not is_last or self._has_only_last_steps():
            place = f"step {trainer.global_step:,}, in epoch {trainer.current_epoch}"
            self._training.offer(place, self._write, self._obstacle)

    def _has_only_last_steps(self) -> bool:
        trainer = self._trainer
        return bool(
            min(trainer.num_training_batches, trainer.val_check_batch or 2**62) <= trainer.accumulate_grad_batches
        )

    def _obstacle(self) -> str | None:
        trainer = self._trainer
        fetcher = trainer.fit_loop._data_fetcher
        if self._has_only_last_steps():
            return "each of its steps ends an epoch or starts a validation"
        if fetcher.length is None or type(fetcher).__name__ != "_PrefetchDataFetcher":
            return "the place in its loader is not known"
        if trainer.reload_dataloaders_every_n_epochs or any(hasattr(one, "load_state_dict") for one in self._loaders()):
            return "its loader has a state of its own"
        return obstacles.find({"train_dataloaders": self._loaders(), "val_dataloaders": trainer.val_dataloaders}, ())

    def _metric_tables(self) -> list[Any]:
        """What `self.log` and the model's metrics have gathered in this epoch, which the library does not save."""
        connector = self._trainer._logger_connector
        logged = [connector._callback_metrics, connector._logged_metrics, connector._progress_bar_metrics]
        return [self._loop._results, *logged, *map(vars, self._metrics())]

    def _metric_states(self) -> list[dict[str, Any]]:
        names = [(*metric._defaults, "_update_count") for metric in self._metrics()]
        tables = self._metric_tables()
        wanted = [*map(list, tables[: len(tables) - len(names)]), *names]
        return [{name: table[name] for name in some} for table, some in zip(tables, wanted, strict=True)]

    def _metrics(self) -> list[Any]:
        modules = self._trainer.lightning_module.modules()
        return [one for one in modules if hasattr(one, "_defaults") and hasattr(one, "_update_count")]

    def _write(self, folder: Path) -> dict[str, Any]:
        assert self._side
        now = randomness.snapshot(self._generators())
        for logger in self._trainer.loggers:
            logger.save()
        with replaced(self._trainer.strategy, save_checkpoint=_write_plainly):
            self._trainer.save_checkpoint(folder / _FILE, weights_only=False)
        return {
            "now": now,
            "versions": [getattr(logger, "_version", None) for logger in self._trainer.loggers],
            "states": self._states,
            "done": self._loop.batch_progress.current.completed,
            "weights": weights.capture(self._trainer.lightning_module),
            "side": self._side.dump(),
            "metrics": self._side.pickled(self._metric_states()),
        }


def _keep_folder(logger: Any, version: object) -> None:
    """In a new one, `ModelCheckpoint` would forget the best model so far."""
    if type(logger).__name__ not in ("CSVLogger", "TensorBoardLogger") or logger._experiment is not None:
        return
    logger._version = version
    table = Path(logger.log_dir, "metrics.csv")
    if type(logger).__name__ == "CSVLogger" and table.exists():
        rows = table.read_bytes()
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            writer = logger.experiment  # which deletes the file
        table.write_bytes(rows)
        writer.metrics_keys = next(csv.reader(rows.decode().splitlines()), [])


def _write_plainly(checkpoint: dict[str, Any], path: Path, **_: object) -> None:
    """The user's plug-in may write in the background, or elsewhere."""
    __import__("torch").save(checkpoint, path)
