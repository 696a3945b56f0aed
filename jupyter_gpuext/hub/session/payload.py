"""How much a session's next box has to load, by which its offers are ranked."""

from __future__ import annotations

from ...home import Home
from ...model.offers import Payload
from ..files.last_sync import bytes_of
from ..state.link_speeds import ASSUMED_BYTES_PER_S, last_speed
from .session import Session


def payload_of(home: Home, target: str, session: Session | None, new_bytes: int = 0) -> Payload:
    """`new_bytes` are those of folders that the session has not synced yet."""
    downloads = 0
    from_laptop = new_bytes + (bytes_of(session.dir) if session else 0)
    if saved := session and session.checkpoints.find(session.record.head):
        downloads = saved.bytes if saved.store else saved.remade_bytes
        from_laptop += saved.bytes - downloads
    return Payload(downloads, from_laptop, last_speed(home, target) or ASSUMED_BYTES_PER_S)
