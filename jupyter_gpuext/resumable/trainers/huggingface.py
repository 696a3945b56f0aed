"""`Trainer.train` of Hugging Face, and of the subclasses that call it."""

from __future__ import annotations

import contextlib
import functools
import importlib
import types
from pathlib import Path
from typing import Any

from ...model.errors import Refused
from .. import randomness
from . import samples, weights
from .side_state import SideState
from .training import Training, replaced, training

_NEEDED = ("get_batch_samples", "_maybe_log_save_evaluate", "_save_checkpoint", "_load_rng_state")
#: What the mean loss in the logs and in the result is counted from.
_LOSS_COUNTS = ("_total_loss_scalar", "_globalstep_last_logged", "_initial_global_step")


def install(module: types.ModuleType) -> None:
    original = module.Trainer.train
    if not all(hasattr(module.Trainer, name) for name in _NEEDED):
        return

    @functools.wraps(original)
    def train(self: Any, resume_from_checkpoint: Any = None, trial: Any = None, *arguments: Any, **options: Any) -> Any:
        __tracebackhide__ = True
        with contextlib.ExitStack() as stack:
            one = stack.enter_context(training()) if trial is None and _is_simple(self) else None
            if one:
                resume_from_checkpoint = _Follower(self, one).follow(stack) or resume_from_checkpoint
            return original(self, resume_from_checkpoint, trial, *arguments, **options)

    module.Trainer.train = train


def _is_simple(trainer: Any) -> bool:
    """Any other is left to the safe points after its optimizer's steps."""
    is_spread = trainer.args.world_size > 1 or trainer.is_deepspeed_enabled or trainer.is_fsdp_enabled
    is_explicit = any(type(one).__name__ == "TrainerCheckpoints" for one in trainer.callback_handler.callbacks)
    return not (is_spread or is_explicit or trainer.args.auto_find_batch_size or trainer.args.ignore_data_skip)


class _Follower:
    """Follows one training. The library's own resume gives a random collator other numbers, so this replays."""

    def __init__(self, trainer: Any, one: Training) -> None:
        self._trainer = trainer
        self._training = one
        self._fetch = trainer.get_batch_samples
        self._after_step = trainer._maybe_log_save_evaluate
        self._side: SideState | None = None
        #: The random states as this epoch began, and before its first and its latest fetch of batches.
        self._states: dict[str, randomness.Snapshot] = {}
        self._fetches: list[int] = []
        self._batches: Any = None
        self._is_epoch_over = False
        self._loss: Any = None

    def follow(self, stack: contextlib.ExitStack) -> str | None:
        """Returns the checkpoint to go on from."""
        trainer = self._trainer
        one = self._training
        frozen = weights.frozen_sample(trainer.model) if trainer.model_init is None else []
        one.recall(frozen + samples.of_data(trainer.train_dataset))
        base: Any = importlib.import_module("transformers").TrainerCallback
        callback = base()
        callback.on_train_begin = self._on_train_begin
        callback.on_epoch_begin = self._on_epoch_begin
        callback.on_epoch_end = self._on_epoch_end
        trainer.callback_handler.callbacks.append(callback)
        stack.callback(lambda: trainer.callback_handler.pop_callback(callback))
        ours: dict[str, Any] = {"get_batch_samples": self._get_batches, "_maybe_log_save_evaluate": self._on_step}
        if one.folder:
            ours["_load_rng_state"] = lambda *_: None
        stack.enter_context(replaced(trainer, **ours))
        self._stack = stack
        return str(next(one.folder.glob("checkpoint-*"))) if one.folder else None

    def _generators(self) -> randomness.Generators:
        return randomness.find({"collator": self._trainer.data_collator, "dataset": self._trainer.train_dataset})

    def _on_train_begin(self, *_: object, **__: object) -> None:
        trainer = self._trainer
        exportable: Any = importlib.import_module("transformers.trainer_callback").ExportableState
        callbacks = trainer.callback_handler.callbacks
        self._side = SideState(
            [trainer, *trainer.model.modules(), *callbacks, trainer.data_collator, trainer.compute_metrics],
            [one for one in callbacks if isinstance(one, exportable)],
            [*weights.parts_of(trainer.model), trainer.optimizer, trainer.lr_scheduler, trainer.train_dataset],
            self._training.namespace,
        )
        if self._training.folder:
            self._stack.enter_context(replaced(trainer.args, eval_on_start=False))

    def _on_epoch_begin(self, *_: object, **__: object) -> None:
        self._is_epoch_over = False
        self._batches = None
        self._fetches = []
        notes = self._training.notes
        if notes and not notes["fetches"]:
            self._go_on()
        self._states = {"epoch": randomness.snapshot(self._generators())}

    def _on_epoch_end(self, *_: object, **__: object) -> None:
        self._is_epoch_over = True

    def _get_batches(self, batches: Any, count: int, *arguments: Any, **options: Any) -> Any:
        __tracebackhide__ = True
        if self._training.notes:
            self._replay(lambda size: self._fetch(self._batches, size, *arguments, **options))
            self._go_on()
        self._states["latest"] = randomness.snapshot(self._generators())
        self._states.setdefault("first", self._states["latest"])
        self._fetches.append(count)
        return self._fetch(batches if self._batches is None else self._batches, count, *arguments, **options)

    def _replay(self, fetch: Any) -> None:
        """Loads the epoch's finished batches again. The latest fetch has also prepared the batch that comes next."""
        notes = self._training.notes
        self._states = notes["states"]
        self._fetches = notes["fetches"]
        loader = self._trainer.callback_handler.train_dataloader
        if hasattr(loader, "set_epoch"):
            loader.set_epoch(int(self._trainer.state.epoch))
        self._put_back(self._states["epoch"])
        self._batches = iter(loader)
        for index, size in enumerate(self._fetches):
            if index in (0, len(self._fetches) - 1):
                self._put_back(self._states["latest" if index else "first"])
            fetch(size)

    def _put_back(self, states: randomness.Snapshot) -> None:
        collator = self._trainer.data_collator
        if states["held"].keys() - self._generators().keys() and hasattr(collator, "create_rng"):
            collator.create_rng()  # a collator with a seed makes its generator at its first use
        randomness.put_back(states, self._generators())

    def _go_on(self) -> None:
        trainer = self._trainer
        notes = self._training.notes
        assert self._side
        if not weights.restore(trainer.model, notes["weights"]):
            raise Refused("The Trainer did not load the weights that it had saved. Run the cell again to start anew.")
        self._side.load(notes["side"], self._training.tell)
        vars(trainer).update(notes["counts"])
        if hasattr(trainer, "_tr_loss"):
            trainer._tr_loss.copy_(notes["loss"])
        else:  # an older release keeps it in a local variable
            self._loss = notes["loss"]
        self._put_back(notes["now"])
        self._training.note_resumed()

    def _on_step(self, loss: Any, *arguments: Any, **options: Any) -> None:
        """The library calls it after each step, and again after each epoch."""
        __tracebackhide__ = True
        if self._loss is not None:
            loss += self._loss.to(loss.device)
            self._loss = None
        self._after_step(loss, *arguments, **options)
        trainer = self._trainer
        state = trainer.state
        if not self._training.point.is_due or trainer.control.should_training_stop or trainer.control.should_epoch_stop:
            return
        # After an epoch's last step, its evaluation is still to come. One that was cut short cannot be counted on.
        if self._is_epoch_over == float(state.epoch).is_integer():
            place = f"step {state.global_step:,} of {state.max_steps:,}"
            self._training.offer(place, functools.partial(self._write, loss), self._obstacle)

    def _obstacle(self) -> str | None:
        trainer = self._trainer
        if trainer.args.dataloader_persistent_workers and trainer.args.dataloader_num_workers:
            return "the random states of its dataloader_persistent_workers cannot be saved"
        if self._is_epoch_over and not hasattr(trainer.train_dataset, "__len__"):
            return "its dataset has no length, so the place in it is not known"
        return None

    def _write(self, loss: Any, folder: Path) -> dict[str, Any]:
        trainer = self._trainer
        assert self._side
        now = randomness.snapshot(self._generators())
        elsewhere = {"output_dir": str(folder), "save_only_model": False, "push_to_hub": False}
        state = trainer.state
        # It looks for the best checkpoint in the folder that it writes to, and adds to the callbacks' lists.
        listed = {name: list(one) if isinstance(one, list) else one for name, one in state.stateful_callbacks.items()}
        with (
            replaced(trainer.args, **elsewhere, save_total_limit=None),
            replaced(state, best_model_checkpoint=state.best_model_checkpoint, stateful_callbacks=listed),
        ):
            trainer._save_checkpoint(trainer.model_wrapped, None)
        return {
            "now": now,
            "states": self._states,
            "fetches": [] if self._is_epoch_over else self._fetches,
            "loss": loss.detach().cpu(),
            "counts": {name: getattr(trainer, name) for name in _LOSS_COUNTS if hasattr(trainer, name)},
            "weights": weights.capture(trainer.model),
            "side": self._side.dump(),
        }
