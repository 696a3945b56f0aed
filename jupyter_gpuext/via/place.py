"""A run's folder on the host, beside the `code/` and `env/` that a box has too."""

from __future__ import annotations

import contextlib
import json
import os
import shutil
import sqlite3
from pathlib import Path

import filelock
import msgspec

from ..home import Home
from ..hub.state.spans import Span, spans_in
from ..hub.via.messages import Order, Snapshot
from ..system import private_dir, write_atomically

#: All that the hub gets of the login's variables, so that it uses no key of the host's own.
_OF_THE_LOGIN = (
    *("PATH", "LANG", "TZ", "TMPDIR", "USER", "LOGNAME", "SSL_CERT_FILE", "SSL_CERT_DIR", "LD_LIBRARY_PATH"),
    *("HTTPS_PROXY", "https_proxy", "NO_PROXY", "no_proxy"),
)


class Place:
    """The paths in that folder, and what they hold."""

    def __init__(self, root: Path) -> None:
        self.root = root
        self.home = Home(root / "hub", root / "hub" / "config.toml")
        self.work = root / "copy"
        self.output = root / "output"
        self.stamps = root / "stamps.json"
        #: What the run was given goes from here when it has ended. It is also the hub's home directory.
        self.private = root / "private"
        self._order = self.private / "order.json"
        self._last = root / "ended.json"

    def lock(self, name: str) -> filelock.BaseFileLock:
        return filelock.FileLock(self.root / f"{name}.lock", mode=0o600)

    def is_locked(self, name: str) -> bool:
        with contextlib.suppress(filelock.Timeout), self.lock(name).acquire(timeout=0):
            return False
        return True

    @property
    def project(self) -> Path:
        return next(self.work.iterdir())

    @property
    def outputs(self) -> list[Path]:
        return list(self.output.glob("run*"))

    def order(self) -> Order | None:
        with contextlib.suppress(FileNotFoundError):
            return msgspec.json.decode(self._order.read_bytes(), type=Order)
        return None

    def keep_order(self, order: Order) -> None:
        write_atomically(private_dir(self.private) / self._order.name, msgspec.json.encode(order), durable=True)

    def last_snapshot(self) -> Snapshot | None:
        """Once there is one, nothing is started here again."""
        with contextlib.suppress(FileNotFoundError):
            return msgspec.json.decode(self._last.read_bytes(), type=Snapshot)
        return None

    def keep_last_snapshot(self, snapshot: Snapshot) -> None:
        write_atomically(self._last, msgspec.json.encode(snapshot), durable=True)

    def use_environment(self, order: Order | None) -> None:
        """For this process, and so for any hub that it starts."""
        kept = {name: os.environ[name] for name in _OF_THE_LOGIN if name in os.environ}
        given = order.request.provider_environ if order else {}
        os.environ.clear()
        os.environ.update(kept, HOME=str(self.private), PYTHON_KEYRING_BACKEND="keyring.backends.fail.Keyring")
        os.environ.update({name: value for name, value in given.items() if name.startswith("GPUEXT_")})

    def write_config(self, order: Order, cap_left: str) -> None:
        values = order.config | {"monthly_cap": cap_left}
        text = "".join(f"{name} = {json.dumps(value, ensure_ascii=False)}\n" for name, value in values.items()).encode()
        if not self.home.config_file.exists() or self.home.config_file.read_bytes() != text:
            write_atomically(self.home.config_file, text, durable=True)

    def spans(self) -> list[Span]:
        if not self.home.ledger.exists():
            return []
        with contextlib.closing(sqlite3.connect(self.home.ledger)) as database:
            return spans_in(database)

    def remove_secrets(self) -> None:
        """The order goes last, as it names the others."""
        state = self.home.state
        files = [self.project / path for path in order.secret_files] if (order := self.order()) else []
        for path in [*files, self.home.config_file, state / "keys.json", *state.glob("sessions/*/environ.json")]:
            path.unlink(missing_ok=True)
        for folder in (state / "providers", self.private):
            if folder.exists():
                shutil.rmtree(folder)
