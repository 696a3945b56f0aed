"""What the laptop's hub and a `--via` host say to each other. Both run the same code."""

from __future__ import annotations

from dataclasses import dataclass, field

import msgspec

from ...model import api
from ..state.records import SessionRecord
from ..state.spans import Span

#: Starts each line of a reply, as a login shell may print anything first.
MARK = b"gpuext:via="
#: The code of the error for a request that comes after the host's hub has gone for good.
IS_OVER = "run_is_over"
#: The top names in the archive of results.
PROJECT = "project"
OUTPUT = "output"
SESSION = "session"


class Reply(msgspec.Struct):
    """One line from the host: any number of events, and then a result or an error."""

    event: api.Event | None = None
    result: msgspec.Raw = msgspec.Raw(b"null")


@dataclass
class Order:
    """All that the host needs to carry out a run. It holds secrets, and goes when the run has ended."""

    session: str
    #: With the laptop's paths, which the host replaces by its own.
    request: api.AttachRequest = field(repr=False)
    notebook: str = field(repr=False)
    output_suffix: str
    #: What `config.toml` is to hold, but for the monthly cap.
    config: dict[str, str] = field(repr=False)
    cap_left: str
    #: By provider: its key, and whether boxes may hold that.
    keys: dict[str, tuple[str, bool]] = field(repr=False)
    #: The `.env` files, by their path in the project.
    secret_files: dict[str, bytes] = field(repr=False)
    #: Variables that name a file of keys, and what that holds.
    key_files: dict[str, bytes] = field(repr=False)


@dataclass
class Question:
    """A request of a client of the laptop's hub, for the host's."""

    #: The last part of its path.
    verb: str
    action: api.SetRequest | None = None
    since: int = 0
    only_last: bool = False


@dataclass
class Ending:
    """A session that has ended and holds no box, as the host's ledger has it."""

    record: SessionRecord | None
    #: Newest first, each with whether it is pinned.
    checkpoints: list[tuple[api.CheckpointInfo, bool]]


@dataclass
class Snapshot:
    """Where the run stands on the host."""

    info: api.SessionInfo | None
    spans: list[Span]
    is_starting: bool = False
    has_output: bool = False
    ending: Ending | None = None
