"""The callback for Hugging Face's `Trainer`."""

from __future__ import annotations

import importlib
from pathlib import Path
from typing import Any

from .library import LibraryCheckpoints

_Callback: Any = importlib.import_module("transformers").TrainerCallback


class TrainerCheckpoints(LibraryCheckpoints, _Callback):  # type: ignore[misc]
    """Lets `Trainer.train` outlive its box.

    saver = TrainerCheckpoints(every="2m")
    Trainer(..., callbacks=[saver]).train(resume_from_checkpoint=saver.checkpoint)
    """

    call = "trainer.train(resume_from_checkpoint=callback.checkpoint)"
    _wants_save = False
    #: The user's settings, while a save that only we want goes elsewhere.
    _set_aside: dict[str, Any] | None = None

    def on_train_begin(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        self._put_back(args)
        self._begin(has_resumed=state.global_step > 0)

    def on_step_end(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        if args.world_size > 1 or state.global_step >= state.max_steps or not self._is_due(state.global_step):
            return
        if control.should_save and args.save_only_model:  # the user's own lacks the optimizer, so ours waits
            return
        self._wants_save = True
        if not control.should_save:
            ours = {"output_dir": str(self._staging()), "save_only_model": False, "push_to_hub": False}
            self._set_aside = {name: getattr(args, name) for name in ours}
            vars(args).update(ours)
        control.should_save = True

    def on_save(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        made = Path(args.output_dir, f"checkpoint-{state.global_step}")
        self._put_back(args)
        if self._wants_save:
            self._wants_save = False
            self._keep(made, f"step {state.global_step:,} of {state.max_steps:,}")

    def on_step_begin(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        self._put_back(args)

    on_train_end = on_step_begin

    def _put_back(self, args: Any) -> None:
        vars(args).update(self._set_aside or {})
        self._set_aside = None
