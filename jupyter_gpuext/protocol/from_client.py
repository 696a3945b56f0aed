"""What a client, such as the relay, sends to the hub on the session's WebSocket."""

from __future__ import annotations

from typing import Annotated, Any, Literal, get_args

import msgspec
from msgspec import Meta, Struct

from ..model.errors import ProtocolError
from . import CLIENT_VERSION, frames, jupyter
from .debugger import DebugSetup
from .jupyter import Json
from .messages import Body, HubNote, Message, checked, from_frame

#: The box's kernel pads its history up to a cell's count.
MAX_EXECUTION_COUNT = 10_000_000

Seq = Annotated[int, Meta(ge=0)]
Ending = Literal["sleep", "down"]


class Hello(Message, tag_field="kind", tag="hello"):
    """The first message on each connection."""

    protocol: int
    relay: str
    #: The last record that it has handled, by journal.
    cursors: dict[str, Seq]
    environ: dict[str, str] | None = None
    secrets: dict[str, str] = {}


class OtherVersion(Message):
    """A `hello` of another version, of which nothing more can be read."""

    protocol: int


class Request(HubNote, tag="request"):
    """A Jupyter message for the box's kernel, with its buffers as the body. The hub passes it on to the agent."""

    header: Json
    metadata: Json
    content: Json
    sizes: list[int] = []
    body: Body = b""
    #: For a cell that is sent ahead of its turn: the cell before it. It runs only if that one does not stop the queue.
    after: str | None = None
    #: From the hub: in its turn, such a cell waits for the hub's word, if the hub is there.
    asks_first: bool = False

    @property
    def id(self) -> str:
        return str(self.header["msg_id"])

    @property
    def type(self) -> str:
        return str(self.header["msg_type"])

    @property
    def code(self) -> str:
        return str(self.content["code"])

    @property
    def is_cell(self) -> bool:
        """Whether it is a cell that the user ran."""
        return self.type == "execute_request" and jupyter.is_by_user(self.content)


class Interrupt(HubNote, tag="interrupt"):
    """Interrupts request `id`. The hub passes it on to the agent."""

    id: str
    #: New for each interrupt, so that one which is sent again has no second effect.
    token: str
    #: If the box still cannot be told after so many seconds, the hub ends the request without it.
    patience_s: Annotated[float, Meta(ge=0, le=3600)] | None = None


class Answer(HubNote, tag="answer"):
    """The answer to `input()`. The hub passes it on to the agent."""

    question: str
    #: Whatever the editor sent. The relay would send one that we refused again and again.
    value: Any


class PromptAnswer(Message, tag_field="kind", tag="prompt_answer"):
    """The answer to a question of the hub's, or None where there is nobody to ask."""

    prompt: str
    value: str | None


class Ack(Message, tag_field="kind", tag="ack"):
    """Says that every record up to `seq` has been shown."""

    journal: str
    seq: Seq


class Replay(Message, tag_field="kind", tag="replay"):
    """Asks for the output that was kept on the laptop."""


class WaitingCell(Message):
    """A cell that waits in the client."""

    id: str
    code: str
    cell_id: str | None = None


class Behind(Message, tag_field="kind", tag="behind"):
    """What waits in the client, behind the cells that it has sent. Each replaces the one before."""

    cells: list[WaitingCell] = []
    #: The last cell that it has sent, if the next thing that it would do is to end the bill, and with which verb.
    end_after: tuple[str, Ending] | None = None


FromClient = Hello | Request | Interrupt | Answer | PromptAnswer | Ack | Replay | Behind | DebugSetup
_TAGS = {message_type.tag() for message_type in get_args(FromClient)}


def read(data: str | bytes) -> FromClient | OtherVersion | None:
    """None for a kind that we do not know. Raises for one that is malformed, since it could stall the box's queue."""
    if isinstance(data, str):
        raise ProtocolError("A message is text, and not a binary frame.")
    frame = frames.decode(data)
    kind = from_frame(frame, _Tagged).kind
    if kind not in _TAGS:
        return None
    if kind == Hello.tag():
        hello: OtherVersion = from_frame(frame, OtherVersion)
        if hello.protocol != CLIENT_VERSION:
            return hello
    message: FromClient = from_frame(frame, FromClient)
    if isinstance(message, Request):
        _check(message)
    return message


def _check(request: Request) -> None:
    header = checked(request.header, _Header)
    checked(request.metadata, _Metadata)
    if request.type == "execute_request":
        checked(request.content, _Execution)
    if request.after is not None and not request.is_cell:
        raise ProtocolError("Only a cell can be sent ahead of its turn.")
    frames.split_body(request.body, request.sizes)
    try:
        msgspec.json.encode(header)
    except UnicodeError as error:  # a kernel never answers a header that it cannot send back
        raise ProtocolError(f"A request's header is not valid Unicode: {error}.") from None


class _Tagged(Struct):
    kind: str


class _Header(Struct):
    msg_id: str
    msg_type: str
    #: A kernel may drop an older one without a word.
    version: Annotated[str, Meta(pattern=r"^[5-9](\.|\Z)")]
    session: str | None = None
    username: str | None = None


class _Metadata(Struct, rename={"count": jupyter.COUNT_KEY, "files": jupyter.FILES_KEY}):
    count: Annotated[int, Meta(ge=0, le=MAX_EXECUTION_COUNT)] | None = None
    files: dict[str, str] = {}


class _Execution(Struct):
    code: str
