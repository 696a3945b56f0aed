"""The callback for Lightning's `Trainer`."""

from __future__ import annotations

import importlib
import sys
from typing import Any

from .library import LibraryCheckpoints

#: It is published under two names, whose classes do not mix.
_USES_OLD_NAME = "pytorch_lightning" in sys.modules and "lightning" not in sys.modules
_Callback: Any = importlib.import_module("pytorch_lightning" if _USES_OLD_NAME else "lightning.pytorch").Callback


class LightningCheckpoints(LibraryCheckpoints, _Callback):  # type: ignore[misc]
    """Lets `Trainer.fit` outlive its box.

    saver = LightningCheckpoints(every="2m")
    Trainer(..., callbacks=[saver]).fit(model, loader, ckpt_path=saver.checkpoint)
    """

    call = "trainer.fit(model, ckpt_path=callback.checkpoint)"

    def on_train_start(self, trainer: Any, module: Any) -> None:
        self._begin(has_resumed=trainer.global_step > 0)

    def on_train_batch_end(self, trainer: Any, module: Any, *_: Any) -> None:
        is_between_steps = not trainer.fit_loop._should_accumulate()
        if trainer.world_size == 1 and is_between_steps and self._is_due(trainer.global_step):
            made = self._staging() / "last.ckpt"
            trainer.save_checkpoint(made)
            self._keep(made, f"step {trainer.global_step:,}, in epoch {trainer.current_epoch}")
