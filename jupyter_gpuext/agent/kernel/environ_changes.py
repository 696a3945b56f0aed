"""What cells change in a box's environment variables, and the run that an experiment tracker has open."""

from __future__ import annotations

import contextlib
import os
import re
import sys
from collections.abc import Mapping, Sequence
from pathlib import Path

from ...model.secrets import FOLDER_MARK, NAMES_VARIABLE, STAND_IN, guarded_values
from ...system import change_environ

#: In a saved value, they stand for what differs from box to box. No real value holds a zero byte.
_EARLIER = "\0earlier\0"
_SECRET = re.compile("\0secret ([^\0]+)\0")
#: Libraries set these for the machine that they find.
_OF_THE_MACHINE = ("GPUEXT_", "JPY_", "KMP_", "TORCHINDUCTOR_CACHE_DIR", "TRITON_CACHE_DIR", "WANDB_SERVICE", "_")


class EnvironChanges:
    """Finds the environment variables that cells changed, and sets them again after a restore."""

    def __init__(self, folder: Path) -> None:
        self._folder = str(folder)
        self._given = dict(os.environ)
        #: Set by a restore, until the tracker has taken its run up again.
        self._offered: dict[str, str] = {}

    def give(self, change: Mapping[str, str | None]) -> None:
        """A change that is not the user's."""
        change_environ(change)
        self._given = {name: value for name, value in {**self._given, **change}.items() if value is not None}

    def capture(self, secrets: Sequence[bytes]) -> dict[str, str | None]:
        changes: dict[str, str | None] = {}
        for name, value in self._changed().items():
            value = value and self._by_reference(name, value)
            if value is not None and any(secret in os.fsencode(value) for secret in secrets):
                continue
            if value and name.endswith("PATH") and (earlier := self._given.get(name)):
                value = value.replace(earlier, _EARLIER)
            changes[name] = value and value.replace(self._folder, FOLDER_MARK)
        return changes

    def set_by_cells(self) -> dict[str, str]:
        return {name: value for name, value in self._changed().items() if value is not None}

    def apply(self, changes: Mapping[str, str | None]) -> None:
        change_environ({name: self._given.get(name) for name in self._changed()})
        for name, value in changes.items():
            here = value and value.replace(_EARLIER, self._given.get(name, "")).replace(FOLDER_MARK, self._folder)
            if all(secret in self._given for secret in _SECRET.findall(here or "")):
                change_environ({name: here and _SECRET.sub(lambda found: self._given[found[1]], here)})

    def trackers(self) -> dict[str, str]:
        """The variables under which `wandb.init()` and `mlflow.start_run()` would go on with their open runs."""
        found: dict[str, str] = {}
        with contextlib.suppress(Exception):
            found |= {"WANDB_RUN_ID": str(sys.modules["wandb"].run.id), "WANDB_RESUME": "allow"}
        with contextlib.suppress(Exception):
            found["MLFLOW_RUN_ID"] = str(sys.modules["mlflow"].active_run().info.run_id)
        for name in list(self._offered):
            if name in found or name not in os.environ:  # so that the run after it is a new one
                change_environ({name: self._given.get(name)})
                del self._offered[name]
        return found | self._offered

    def offer(self, trackers: Mapping[str, str]) -> None:
        still_open = self.trackers().keys() - self._offered.keys()
        wanted = {name: value for name, value in trackers.items() if name not in still_open}
        self._offered |= {
            name: value for name, value in wanted.items() if name not in os.environ or name in self._offered
        }
        change_environ(self._offered)

    def _by_reference(self, name: str, value: str) -> str:
        """With each secret's name in place of its value, as after `load_dotenv()`. The next box is given them again."""
        secrets = [one for one in self._given.get(NAMES_VARIABLE, "").split(",") if one in self._given]
        for secret in sorted(secrets, key=lambda one: -len(self._given[one])):
            is_its_own = secret.startswith(STAND_IN) and secret.endswith(f"__{name}") and value == self._given[secret]
            if is_its_own or guarded_values(self._given, [secret]):
                value = value.replace(self._given[secret], f"\0secret {secret}\0")
        return value

    def _changed(self) -> dict[str, str | None]:
        now = dict(os.environ)
        names = (name for name in sorted({*now, *self._given}) if now.get(name) != self._given.get(name))
        return {
            name: now.get(name) for name in names if not name.startswith(_OF_THE_MACHINE) and name not in self._offered
        }
