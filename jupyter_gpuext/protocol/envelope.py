"""The wrapping of each note, call and reply on the link."""

from __future__ import annotations

from typing import Any

from ..model.errors import GpuextError, ProtocolError, error_from
from ..model.text import printable
from .frames import Frame, Head, encode
from .messages import Body, Call, Message, Note, R, from_frame, to_frame


class Envelope(Message, rename={"fields": "with"}):
    """A note or a call by its tag, or else the reply to the call with this `id`."""

    note: str | None = None
    call: str | None = None
    id: int = 0
    fields: Any = None
    #: In place of a reply: the error's class, text and code. It has no hint, since a box may not choose our buttons.
    error: str | None = None
    message: str = ""
    code: str | None = None
    body: Body = b""

    @staticmethod
    def of(frame: Frame) -> Envelope:
        envelope: Envelope = from_frame(frame, Envelope)
        return envelope

    def open(self, expected: Any) -> Any:
        if not isinstance(self.fields, dict):
            raise ProtocolError("A message is malformed: its fields are not an object.")
        tag = self.note or self.call
        return from_frame(Frame({**self.fields, "kind": tag} if tag else self.fields, self.body), expected)

    def reply_to(self, call: Call[R]) -> R:
        """Raises the error that the other side sent in place of a reply."""
        if self.error is not None:
            raise error_from(self.error, printable(self.message), self.code)
        expected = call.reply_type()
        reply: R = None if expected is type(None) else self.open(expected)  # type: ignore[assignment]
        return reply


def encode_note(note: Note) -> bytes:
    return _wrap({"note": note.tag()}, note)


def encode_call(call: Call[Any], call_id: int = 0) -> bytes:
    return _wrap({"call": call.tag(), "id": call_id}, call)


def encode_reply(reply: object, call_id: int = 0) -> bytes:
    return _wrap({"id": call_id}, {} if reply is None else reply)


def encode_error(error: GpuextError, call_id: int = 0) -> bytes:
    return encode({"id": call_id, "error": error.kind, "message": str(error), "code": error.code})


def _wrap(envelope: Head, message: object) -> bytes:
    fields, body = to_frame(message)
    fields.pop("kind", None)  # the envelope has the tag
    return encode({**envelope, "with": fields}, body)
