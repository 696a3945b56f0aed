"""What a box tells the session that uses it. These are all that travels upward from this folder."""

from __future__ import annotations

from dataclasses import dataclass

from ...model.errors import BoxGone
from ...protocol.notes import OutputPiece, Ports
from ..state.records import BoxRecord


@dataclass(frozen=True)
class LinkUp:
    """The agent answers, for the first time or again."""


@dataclass(frozen=True)
class LinkDown:
    """The link has dropped. The box may be fine."""


@dataclass(frozen=True)
class Gone:
    """The box, or a node of its group, was stopped or no longer exists."""

    box: BoxRecord
    error: BoxGone


@dataclass(frozen=True)
class StateChanged:
    """The agent has reported its state, which `Box.state` now holds."""

    #: The request that has just ended, if any.
    finished: str | None = None
    succeeded: bool = False


BoxEvent = LinkUp | LinkDown | Gone | StateChanged | OutputPiece | Ports
