"""What the hub sends to a client on the session's WebSocket."""

from __future__ import annotations

from ..model.api import Prompt
from ..model.errors import ErrorInfo, ProtocolError
from .frames import Buffer
from .jupyter import Json, error_reply
from .messages import Body, Message, decode

#: Closes the WebSocket when the hub ends on purpose, and need not be started again at once.
CLOSE_STOPPING = 1001


class _FromHub(Message, tag_field="kind"):
    pass


class Welcome(_FromHub, tag="welcome"):
    """The answer to a `Hello` that is accepted."""

    #: Whether it heeds a request's `after`.
    takes_queue: bool = False


class Dismissed(_FromHub, tag="dismissed"):
    """The hub no longer serves this client, for the reason in `text`."""

    text: str
    detached: bool
    #: After a detach, the last cell that reached a box.
    last_cell: str | None


class Piece(_FromHub, tag="piece"):
    """A piece of one of the box's records, which has `size` bytes in all. Offset 0 starts the record anew."""

    journal: str
    seq: int
    offset: int
    size: int
    body: Body = b""


class Ended(_FromHub, tag="done"):
    """Ends request `id` without the box. It has `failed` with a `reply` to show, was `declined`, or was aborted."""

    id: str
    failed: bool = False
    reply: Json | None = None
    #: The failure's code and next step, where it has them.
    error: ErrorInfo | None = None
    declined: bool = False

    @classmethod
    def failure(cls, request_id: str, name: str, text: str, error: ErrorInfo | None = None) -> Ended:
        return cls(request_id, failed=True, reply=error_reply(name, text), error=error)

    @classmethod
    def not_run(cls, request_id: str) -> Ended:
        return cls(request_id, reply={"status": "aborted"})


class Away(_FromHub, tag="away"):
    """The box cannot answer now, so the client stops waiting for anything but a cell."""


class Progress(_FromHub, tag="progress"):
    """A line for the user, which the next one replaces unless it is `final`."""

    text: str
    final: bool = False


class Notice(_FromHub, tag="notice"):
    """A warning for the user."""

    text: str


class Ask(_FromHub, tag="prompt"):
    """A question of the hub's."""

    prompt: Prompt


class Answered(_FromHub, tag="answered"):
    """A question of the hub's is no longer open."""

    prompt: Prompt


ToClient = Welcome | Dismissed | Piece | Ended | Away | Progress | Notice | Ask | Answered


def read(data: Buffer) -> ToClient | None:
    """None for one that we cannot read, as a newer hub may send."""
    try:
        message: ToClient = decode(data, ToClient)
    except ProtocolError:
        return None
    return message
