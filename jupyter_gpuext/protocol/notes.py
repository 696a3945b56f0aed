"""The notes on the link between the hub and the agent. The hub also passes on four of the client's."""

from __future__ import annotations

from .messages import AgentNote, Body, HubNote, Message
from .own_files import Terms


class Webhook(Message):
    """Where the box posts news while the hub is away."""

    url: str
    session: str
    #: Cells that ran this long are news when they end.
    after_s: float | None


class Configure(HubNote, tag="configure"):
    """The session's settings that the agent needs."""

    checkpoint: str
    autoreload: str
    exclude: tuple[str, ...] = ()
    #: The kind of metadata service that announces preemptions, and its address.
    notice_at: tuple[str, str] | None = None
    own_files: Terms | None = None
    #: Where a new kernel starts, below the folder.
    start: str = ""
    save_loops: str = "on"
    webhook: Webhook | None = None


class LaptopFolder(HubNote, tag="laptop_folder"):
    """The project's path on the laptop."""

    path: str


class Follow(HubNote, tag="follow"):
    """Asks for the journal's records after `after`, from now on."""

    #: Tells this run of pieces from what is left of an earlier one.
    token: str
    after: int


class GoAhead(HubNote, tag="go_ahead"):
    """The laptop's newest files are on the box, so the cell that asked may start."""

    cell: str


class EndAfter(HubNote, tag="end_after"):
    """The user wants the bill to end once this cell has succeeded. None takes that back."""

    cell: str | None


class Credit(HubNote, tag="credit"):
    """The hub has passed on so many more bytes of output, and has room for as many again."""

    token: str
    size: int


class Shown(HubNote, tag="ack"):
    """Every record up to `seq` has been shown or kept on the laptop, so the journal may drop it."""

    seq: int


class HubIsHere(HubNote, tag="hub_is_here"):
    """The hub's watchdog is at work. Other traffic does not show that anyone watches the bill."""


class RunState(Message):
    """How far a detached run has got."""

    #: The number of cells that have succeeded.
    done: int
    #: Once it is over: why it failed, or "".
    verdict: str | None


class State(AgentNote, tag="state"):
    """What the agent is doing. It is sent with each change, and after `Hello`."""

    #: The user's cell that is queued or running.
    cell: str | None = None
    #: Whether that cell waits for `GoAhead`.
    asks_first: bool = False
    #: Whether the cell of `EndAfter` was the last to run.
    is_asked_to_end: bool = False
    #: The newest checkpoint, and the number of cells that have run since.
    checkpoint: str | None = None
    unsaved: int = 0
    #: The checkpoint that has variables which the kernel could not load.
    partly_loaded: str | None = None
    run: RunState | None = None
    #: What has told the box that it is about to be taken away.
    notice: str | None = None
    #: Whether the last `WorkIsHome` still holds.
    is_confirmed_home: bool = False
    #: Variables that it has failed to save for a cause that may pass.
    postponed: list[str] = []
    #: Whether it has output that no client has shown, and whether processes work while no cell runs.
    unseen: bool = False
    working: bool = False
    #: Whether its own files have changed since the newest checkpoint, and why no checkpoint holds some of them.
    files_unsaved: bool = False
    files_left: dict[str, str] = {}
    #: Those that no checkpoint is meant to hold. They are named, and keep no box.
    files_not_carried: list[str] = []
    #: A request that has just ended.
    finished: str | None = None
    succeeded: bool = False


class OutputPiece(AgentNote, tag="output"):
    """A piece of record `seq` of the journal, which has `size` bytes in all."""

    token: str
    seq: int
    offset: int
    size: int
    #: Only on the first piece of a cell's end: whether the folder has news for the laptop.
    files_changed: bool | None = None
    body: Body = b""


class FilesChanged(AgentNote, tag="files"):
    """The box's folder has something to report."""


class Ports(AgentNote, tag="ports"):
    """The ports that the user's processes listen on."""

    ports: list[int]


class Heartbeat(AgentNote, tag="beat"):
    """Keeps a quiet link from being taken for a dead one."""
