"""The shape of each frame that a client may send. One that is wrong could stall the box's queue of requests."""

from __future__ import annotations

from typing import Annotated, Any

import msgspec
from msgspec import Meta, Struct

from ..link import messages
from ..link.frames import Frame, decode, parts_of
from ..model.errors import ProtocolError

#: The box's kernel pads its history up to a cell's count.
MAX_EXECUTION_COUNT = 10_000_000

_Seq = Annotated[int, Meta(ge=0)]


class _Any(Struct):
    kind: str


class _Greeting(Struct):
    """All that the `hello` of another release is sure to have."""

    protocol: int


class _Hello(Struct):
    relay: str
    cursors: dict[str, _Seq]
    environ: dict[str, str] | None = None
    secrets: dict[str, str] = {}


class _Header(Struct):
    msg_id: str
    msg_type: str
    #: A kernel may drop an older one without a word.
    version: Annotated[str, Meta(pattern=r"^[5-9](\.|\Z)")]
    session: str | None = None
    username: str | None = None


class _Metadata(Struct, rename={"count": messages.COUNT_KEY}):
    count: Annotated[int, Meta(ge=0, le=MAX_EXECUTION_COUNT)] | None = None


class _Request(Struct):
    header: _Header
    metadata: _Metadata
    content: dict[str, Any]


class _Execution(Struct):
    code: str


class _Ack(Struct):
    journal: str
    seq: _Seq


class _Interrupt(Struct):
    id: str
    token: str


class _Answer(Struct):
    question: str
    #: Whatever the editor sent. The relay would send one that we refused again and again.
    value: Any


class _PromptAnswer(Struct):
    prompt: str
    value: str | None


_SHAPES: dict[str, type[Struct]] = {
    "hello": _Greeting,
    "request": _Request,
    "ack": _Ack,
    "interrupt": _Interrupt,
    "answer": _Answer,
    "prompt_answer": _PromptAnswer,
}


def check(message: str | bytes) -> Frame:
    """Kinds and fields that we do not know pass, and are ignored."""
    if isinstance(message, str):
        raise ProtocolError("A message is text, and not a binary frame.")
    frame = decode(message)
    try:
        read = msgspec.convert(frame.head, _SHAPES.get(msgspec.convert(frame.head, _Any).kind, _Any))
        if isinstance(read, _Greeting) and read.protocol == messages.PROTOCOL_VERSION:
            msgspec.convert(frame.head, _Hello)
        elif isinstance(read, _Request):
            msgspec.json.encode(read.header)  # a kernel never answers a header that it cannot send back
            if read.header.msg_type == "execute_request":
                msgspec.convert(read.content, _Execution)
    except (msgspec.ValidationError, UnicodeError) as error:
        raise ProtocolError(f"{error}.") from None
    parts_of(frame)
    return frame
