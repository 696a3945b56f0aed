"""Where config and state live on the laptop."""

from __future__ import annotations

import contextlib
import os
import re
import secrets
from dataclasses import dataclass
from pathlib import Path

import platformdirs

from .model.errors import GpuextError, UsageError
from .system import private_dir, write_atomically


@dataclass(frozen=True)
class Home:
    state: Path
    config_file: Path

    @classmethod
    def find(cls) -> Home:
        if chosen := os.environ.get("GPUEXT_HOME"):
            root = Path(os.path.expanduser(chosen)).resolve()
            return cls(root, root / "config.toml")
        return cls(
            platformdirs.user_state_path("gpuext", appauthor=False).resolve(),
            platformdirs.user_config_path("gpuext", appauthor=False) / "config.toml",
        )

    def create(self) -> None:
        try:
            private_dir(self.state).chmod(0o700)
        except OSError as error:
            raise GpuextError(
                f"Cannot keep state in {self.state}: {error.strerror}. Set GPUEXT_HOME to a folder of your own."
            ) from None

    @property
    def hub_file(self) -> Path:
        return self.state / "hub.json"

    @property
    def hub_lock(self) -> Path:
        return self.state / "hub.lock"

    @property
    def hub_log(self) -> Path:
        return self.state / "hub.log"

    @property
    def ledger(self) -> Path:
        return self.state / "ledger.sqlite"

    @property
    def ssh_config(self) -> Path:
        return self.state / "ssh" / "config"

    @property
    def trash(self) -> Path:
        return self.state / "trash"

    @property
    def parcels(self) -> Path:
        return self.state / "parcels"

    def parcel(self, parcel_id: str) -> Path:
        """A folder in which a kernel and the hub hand variables to each other."""
        if not re.fullmatch("[0-9a-f]{16}", parcel_id):
            raise UsageError("That is not the id of a parcel of variables. Run the command from a notebook.")
        return self.parcels / parcel_id

    def session(self, session_id: str) -> Path:
        return private_dir(self.state / "sessions" / session_id)

    def installation_id(self) -> str:
        """Tells this laptop's boxes from another's. It is outside the ledger so that it outlives one."""
        path = self.state / "installation-id"
        with contextlib.suppress(FileNotFoundError):
            return path.read_text().strip()
        new = secrets.token_hex(4)
        write_atomically(path, new.encode(), durable=True)
        return new
