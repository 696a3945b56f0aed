"""What the runs that overlap must not share: a session, its name, and an output file."""

from __future__ import annotations

import contextlib
import hashlib
import itertools
import os
import secrets
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path

import filelock
import msgspec

from ...client import HubClient
from ...model.errors import session_in_use
from ...model.states import State
from ...system import private_dir, write_atomically


@dataclass
class Claim:
    """It holds while the command that made it lives, and then for as long as its session has a detached run."""

    outputs: list[str]
    #: For a box of a sweep: its session's name, and the digest of the code.
    name: str = ""
    code: str = ""
    session: str | None = None
    id: str = field(default_factory=lambda: secrets.token_hex(8))


class Claims(contextlib.ExitStack):
    """Those of all commands on this laptop. This command's own are let go at the end of the `with` block."""

    def __init__(self, client: HubClient) -> None:
        super().__init__()
        client.home.create()
        self._client = client
        self._folder = private_dir(client.home.state / "runs")

    @contextlib.contextmanager
    def choosing(self) -> Iterator[list[Claim]]:
        """Yields those that hold. No other command adds one before the block ends."""
        with self._lock("choosing").acquire(timeout=-1):
            found = []
            for file in sorted(self._folder.glob("*.json")):
                with contextlib.suppress(OSError, msgspec.DecodeError):
                    # In this order, since a command records its session before it ends.
                    is_in_hand = self.is_in_hand(file.stem)
                    found.append((msgspec.json.decode(file.read_bytes(), type=Claim), is_in_hand))
            running = {info.id for info in self._client.sessions() if info.run} if found else set()
            held = []
            for claim, is_in_hand in found:
                if is_in_hand or claim.session in running:
                    held.append(claim)
                else:
                    self._remove(claim.id)
            yield held

    def add(self, claim: Claim) -> Claim:
        """Inside `choosing`."""
        self.enter_context(self._lock(claim.id))
        self._write(claim)
        return claim

    def note_session(self, claim: Claim, session: str) -> None:
        """Before a detached run begins there. An earlier run's claim on that session is over."""
        claim.session = session
        self._write(claim)
        for file in self._folder.glob("*.json"):
            if file.stem != claim.id and self.session_of(file.stem) == session and not self.is_in_hand(file.stem):
                self._remove(file.stem)

    def session_of(self, claim: str) -> str | None:
        with contextlib.suppress(OSError, msgspec.DecodeError):
            return msgspec.json.decode(self._file(claim).read_bytes(), type=Claim).session
        return None

    def is_in_hand(self, claim: str) -> bool:
        """Whether the command that made it still lives."""
        try:
            with self._lock(claim).acquire(timeout=0.05):  # whoever else looks holds it for a moment
                return False
        except filelock.Timeout:
            return True

    def own_key(self, base: str, *, takes_over: bool) -> str:
        """Runs of one file share a session's history when they take turns, and get one each when they overlap.

        A session that an earlier run has left open is this one's only with `takes_over`.
        """
        for key in (f"{base}:{number}" for number in itertools.count()):
            with contextlib.ExitStack() as stack, contextlib.suppress(filelock.Timeout):
                stack.enter_context(self._lock(hashlib.sha256(os.fsencode(key)).hexdigest()[:16]))
                left = next((one for one in self._client.sessions(key=key) if one.state is not State.ENDED), None)
                if not left or (takes_over and not left.run):
                    self.enter_context(stack.pop_all())
                    return key
                if left.box_id and not left.run:
                    raise session_in_use(
                        f"An earlier run has left the session {left.name} open, and it holds a box.",
                        f"End it with `down {left.name}`, or add --resume or --fresh to take it over.",
                    )
        raise AssertionError

    def _lock(self, name: str) -> filelock.BaseFileLock:
        return filelock.FileLock(self._folder / name, timeout=0, mode=0o600, thread_local=False)

    def _file(self, claim: str) -> Path:
        return self._folder / f"{claim}.json"

    def _write(self, claim: Claim) -> None:
        write_atomically(self._file(claim.id), msgspec.json.encode(claim))

    def _remove(self, claim: str) -> None:
        for file in (self._file(claim), self._folder / claim):
            with contextlib.suppress(OSError):
                file.unlink()
