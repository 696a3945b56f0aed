"""Calls and notes in both directions over one stream."""

from __future__ import annotations

import asyncio
import itertools
import logging
from collections.abc import Iterable

from ..model.errors import GpuextError, ProtocolError, Unreachable
from ..protocol.envelope import Envelope, encode_call, encode_error, encode_note, encode_reply
from ..protocol.frames import FrameParser
from ..protocol.messages import Call, Message, Note, R, Route
from .tasks import Tasks
from .transport import Stream

log = logging.getLogger(__name__)

#: How long `note_soon` waits for something else to be sent.
HOLD_S = 0.1


class LinkLost(Unreachable):
    """The link dropped before the reply to a call came."""

    def __init__(self) -> None:
        super().__init__("The link to the box dropped. Try again.")


class Peer:
    """One end of a link. It handles notes in order as they arrive, and calls side by side."""

    def __init__(self, stream: Stream, routes: Iterable[Route[Message]] = ()) -> None:
        """It decodes only the types in `routes`. Any other note is ignored, and any other call gets an error."""
        self._stream = stream
        self._routes = {route.message_type.tag(): route for route in routes}
        self._ids = itertools.count(1)
        self._waiting: dict[int, asyncio.Future[Envelope]] = {}
        self._tasks = Tasks()
        self._held = b""
        self._flush: asyncio.TimerHandle | None = None
        self.closed = False
        self.bytes_received = 0

    @property
    def calls_open(self) -> int:
        return len(self._waiting)

    def note(self, note: Note) -> None:
        self._write(encode_note(note))

    def note_soon(self, note: Note) -> None:
        """Goes with whatever is sent next. Each packet of its own wakes three processes on the way."""
        if not self._held:
            self._flush = asyncio.get_running_loop().call_later(HOLD_S, self._write, b"")
        self._held += encode_note(note)

    async def call(self, call: Call[R]) -> R:
        if self.closed:
            raise LinkLost
        call_id = next(self._ids)
        self._waiting[call_id] = asyncio.get_running_loop().create_future()
        try:
            self._write(encode_call(call, call_id))
            return (await self._waiting[call_id]).reply_to(call)
        finally:
            del self._waiting[call_id]

    async def serve(self, already_read: bytes = b"") -> None:
        """Read until the stream ends, or until a frame or a note is malformed: going on without it would lose it."""
        parser = FrameParser()
        data = already_read
        try:
            while not self.closed:
                self.bytes_received += len(data)
                for frame in parser.feed(data):
                    self._dispatch(Envelope.of(frame))
                data = await self._stream.read()
                if not data:
                    break
        except Exception:
            log.exception("Dropping a link that sent an unreadable message")
        finally:
            self.close()

    def close(self) -> None:
        self.closed = True
        self._stream.close()
        for future in self._waiting.values():
            if not future.done():
                future.set_exception(LinkLost())

    def _write(self, data: bytes) -> None:
        if self._flush:
            self._flush.cancel()
            self._flush = None
        self._stream.write(self._held + data)
        self._held = b""

    def _dispatch(self, envelope: Envelope) -> None:
        if envelope.note is not None:
            route = self._routes.get(envelope.note)
            if route and issubclass(route.message_type, Note):
                route.handler(envelope.open(route.message_type))
        elif envelope.call is not None:
            self._tasks.spawn(self._answer(envelope.call, envelope))
        elif (future := self._waiting.get(envelope.id)) and not future.done():
            future.set_result(envelope)

    async def _answer(self, tag: str, envelope: Envelope) -> None:
        try:
            route = self._routes.get(tag)
            if not route or not issubclass(route.message_type, Call):
                raise ProtocolError(f"The other side has no call named {tag[:80]!r}.", code="unknown_call")
            data = encode_reply(await route.handler(envelope.open(route.message_type)), envelope.id)
        except GpuextError as error:
            data = encode_error(error, envelope.id)
        except Exception as error:
            log.exception("A call failed")
            data = encode_error(GpuextError(f"The box reported: {error}."), envelope.id)
        self._write(data)
