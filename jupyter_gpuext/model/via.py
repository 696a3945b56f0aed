"""The bodies of the hub's routes for `run --via`."""

from __future__ import annotations

from dataclasses import dataclass, field

from .api import AttachRequest


@dataclass
class ViaRequest:
    """A detached run, and the always-on host that is to be its hub."""

    attach: AttachRequest
    #: As in ssh://user@host.
    host: str
    #: These two are as in a `RunRequest`.
    notebook: str = field(repr=False)
    output: str
    #: A Python on the host to build on.
    python: str | None = None
    yes: bool = False


@dataclass
class LooseEnds:
    """Whether a hub that was stopped now would leave news unposted, or something of a box at its provider."""

    has_any: bool
