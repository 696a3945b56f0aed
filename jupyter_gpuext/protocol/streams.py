"""The hub's calls for a byte stream to a port or a command on the box. They are numbered, so it outlives a link."""

from __future__ import annotations

from .messages import Body, HubCall, Message

STDOUT = 1
STDERR = 2


class Open(HubCall[None], tag="stream.open"):
    """Connects to `port`, or else runs `argv`, a shell's `command`, an `sftp` server, or a shell."""

    id: str
    port: int | None = None
    argv: list[str] | None = None
    command: str | None = None
    sftp: bool = False
    cwd: str | None = None
    #: The columns and rows of a terminal, and its type.
    size: tuple[int, int] | None = None
    term: str | None = None
    #: The command counts as a job of the user's.
    is_work: bool = False


class Data(Message):
    """Pieces of output with the stream of each, and the exit status once there are no more."""

    streams: list[int]
    status: int | None
    sizes: list[int]
    body: Body = b""


class Read(HubCall[Data], tag="stream.read"):
    """Confirms the first `after` pieces, and waits a while for more."""

    id: str
    after: int


class Write(HubCall[None], tag="stream.write"):
    """Input, numbered from 1. An empty body ends it."""

    id: str
    number: int
    body: Body = b""


class Resize(HubCall[None], tag="stream.resize"):
    """Sets the terminal's columns and rows."""

    id: str
    size: tuple[int, int]


class Interrupted(Message):
    """The names of the commands."""

    names: list[str]


class Interrupt(HubCall[Interrupted], tag="stream.interrupt"):
    """Interrupts the commands that count as jobs, and whatever they have left running."""

    #: New for each interrupt, so that one which is sent again has no second effect.
    token: str


class Close(HubCall[None], tag="stream.close"):
    """Ends the stream, and hangs up on a command that still runs."""

    id: str
