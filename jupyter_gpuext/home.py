"""Where config and state live on the laptop."""

from __future__ import annotations

import contextlib
import hashlib
import os
import re
import secrets
import stat
import tempfile
from dataclasses import dataclass, replace
from pathlib import Path

import platformdirs

from .model.errors import GpuextError, UsageError
from .system import private_dir, runtime_dir, write_atomically

HUB_NEEDS_BYTES = 64 * 1024


def bytes_under(*folders: Path) -> int:
    """Links are not followed."""
    total = 0
    for parent, _, names in (step for folder in folders for step in os.walk(folder)):
        for name in names:
            with contextlib.suppress(OSError):
                total += os.lstat(os.path.join(parent, name)).st_size
    return total


@dataclass(frozen=True)
class Home:
    """The paths of the user's config file and of what the state folder holds."""

    state: Path
    config_file: Path
    #: For the hub's address, lock and log, where the state folder cannot be written.
    hub_folder: Path | None = None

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
            if stat.S_IMODE(private_dir(self.state).stat().st_mode) != 0o700:
                self.state.chmod(0o700)
        except OSError as error:
            raise GpuextError(
                f"Cannot keep state in {self.state}: {error.strerror}. Set GPUEXT_HOME to a folder of your own."
            ) from None

    def can_be_written(self) -> bool:
        try:
            with tempfile.TemporaryFile(dir=self.state, buffering=0) as probe:
                return probe.write(bytes(HUB_NEEDS_BYTES)) == HUB_NEEDS_BYTES
        except OSError:
            return False

    @property
    def with_hub_elsewhere(self) -> Home:
        """The same home with the hub's files in the runtime folder, which on Linux is in memory."""
        name = hashlib.sha256(os.fsencode(self.state)).hexdigest()[:16]
        return replace(self, hub_folder=runtime_dir() / f"gpuext-{name}")

    @property
    def hub_file(self) -> Path:
        return (self.hub_folder or self.state) / "hub.json"

    @property
    def hub_lock(self) -> Path:
        return self.hub_file.with_name("hub.lock")

    @property
    def hub_log(self) -> Path:
        return self.hub_file.with_name("hub.log")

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
    def rescued(self) -> Path:
        """The files of boxes whose project folder had gone. Only the user removes them."""
        return self.state / "rescued"

    @property
    def ties(self) -> Path:
        """Which notebooks have been attached, for their next kernels. `etc/ipython` spells this path too."""
        return self.state / "ties"

    @property
    def keys_changed(self) -> Path:
        """Touched by each `login`, so that a widget learns of it without asking the providers."""
        return self.state / "keys-changed"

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
