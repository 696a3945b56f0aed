"""The records of a box's journal. The hub passes them on unread, so a client must accept no other type from it."""

from __future__ import annotations

from typing import Any

from msgspec import Struct

from .frames import Buffer, Frame, read_head, split_body
from .jupyter import Json, error_reply
from .messages import Body, Message, checked, decode, from_frame


class _FromBox(Message, tag_field="kind"):
    pass


class Output(_FromBox, tag="output"):
    """A Jupyter message of this `type` that request `id` caused. Its parts stay bytes."""

    id: str
    type: str
    sizes: list[int]
    body: Body = b""

    def parts(self) -> list[memoryview]:
        """The header, the parent's header, the metadata, the content, and any buffers."""
        return split_body(self.body, self.sizes)


class Input(_FromBox, tag="input"):
    """Request `id` waits for an `Answer` to `input()`."""

    id: str
    question: str
    #: Of the `input_request`.
    content: Json


class Done(_FromBox, tag="done"):
    """The end of request `id`, with the kernel's reply. A widget's message has none."""

    id: str
    reply: Json | None = None
    metadata: Json | None = None
    #: The kernel never answered, so the client shows the reply's error itself.
    failed: bool = False
    #: Where a cell that raised was working, which says what a relative path in its error means.
    cwd: str = ""

    @property
    def succeeded(self) -> bool:
        return self.reply is not None and self.reply.get("status") == "ok"

    @classmethod
    def failure(cls, request_id: str, name: str, text: str) -> Done:
        return cls(request_id, error_reply(name, text), failed=True)

    @classmethod
    def not_run(cls, request_id: str) -> Done:
        return cls(request_id, {"status": "aborted"})


class Notice(_FromBox, tag="notice"):
    """A warning for the user."""

    text: str


Record = Output | Input | Done | Notice


def read(data: Buffer) -> Record:
    """Raises for one that a box may not send."""
    record: Record = decode(data, Record)
    if isinstance(record, Done) and (record.reply is not None or record.failed):
        checked(record.reply, _Failure if record.failed else _Reply)
    return record


def head_of(start: Buffer) -> Record:
    """Without its body, from the first piece of a large one."""
    record: Record = from_frame(Frame(read_head(start)), Record)
    return record


class _Reply(Struct, kw_only=True):
    status: str
    payload: list[Any] = []


class _Failure(_Reply):
    ename: str
    evalue: str
