"""The base classes of all messages, which say who sends one and what its reply is, and their way to and from frames."""

from __future__ import annotations

import functools
import types
from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Generic, Protocol, TypeVar, get_args

import msgspec

from ..model.errors import ProtocolError
from . import frames
from .frames import Buffer, Frame, Head

if TYPE_CHECKING:
    from typing_extensions import Self

    #: The type of a field `body`, of a message or of its `contents`, which travels as the frame's raw bytes.
    Body = Buffer
else:
    Body = Any

R = TypeVar("R")
M_co = TypeVar("M_co", bound="Message", covariant=True)


class Message(msgspec.Struct, omit_defaults=True):
    """A message or a reply. One that a receiver must tell from others has a tag, which is its name on the wire."""

    @classmethod
    def tag(cls) -> str:
        return str(cls.__struct_config__.tag)


@dataclass(frozen=True)
class Route(Generic[M_co]):
    """A type of message that a receiver accepts, and the function that handles it."""

    message_type: type[M_co]
    handler: Callable[[Any], Any]


class Note(Message, tag_field="kind"):
    """A message on the link that has no reply. Notes are handled in order, and are lost while the link is down."""

    @classmethod
    def route(cls, handler: Callable[[Self], None]) -> Route[Self]:
        return Route(cls, handler)


class HubNote(Note):
    """A note from the hub to the agent."""


class AgentNote(Note):
    """A note from the agent to the hub."""


class Call(Message, Generic[R], tag_field="kind"):
    """A message that is answered with an `R`, or with an error."""

    @classmethod
    def route(cls, handler: Callable[[Self], Awaitable[R]]) -> Route[Self]:
        return Route(cls, handler)

    @classmethod
    def reply_type(cls) -> Any:
        return get_args(cls.__orig_bases__[0])[0]  # type: ignore[attr-defined]


class HubCall(Call[R]):
    """A call from the hub to the agent. It is made again after a dropped link, so it must be safe to repeat."""


class Caller(Protocol):
    """A function that makes a call, and decides what happens when the link drops."""

    def __call__(self, call: HubCall[R], /) -> Awaitable[R]: ...


def to_frame(message: object) -> Frame:
    fields: Head = msgspec.to_builtins(message, builtin_types=(bytes, bytearray, memoryview))
    return Frame(fields, fields.get("contents", fields).pop("body", b""))


def from_frame(frame: Frame, expected: Any) -> Any:
    """Returns an instance of `expected`, which may be a union. Fields that it does not have are ignored."""
    fields = {**frame.head, "body": frame.body}
    contents = fields.get("contents")
    if isinstance(contents, dict):
        fields["contents"] = {**contents, "body": frame.body}
    tag = fields.get("kind")
    if isinstance(expected, types.UnionType) and isinstance(tag, str):
        expected = _by_tag(expected).get(tag, expected)
    return checked(fields, expected)


def encode(message: Message) -> bytes:
    return frames.encode(*to_frame(message))


def decode(data: Buffer, expected: Any) -> Any:
    return from_frame(frames.decode(data), expected)


def checked(value: object, expected: Any) -> Any:
    try:
        return msgspec.convert(value, expected)
    except (msgspec.ValidationError, UnicodeError, RecursionError) as error:
        raise ProtocolError(f"A message is malformed: {error}.") from None


@functools.cache
def _by_tag(union: types.UnionType) -> dict[str, type[Message]]:
    """msgspec would analyse a union anew for each message."""
    return {message_type.tag(): message_type for message_type in get_args(union)}
