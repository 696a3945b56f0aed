"""The hub's calls about the box's own files: what cells wrote outside the folder, or to ignored paths in it."""

from __future__ import annotations

from .messages import Body, HubCall, Message


class Terms(Message):
    """What the agent must know to tell the box's own files from others, and how much of them it may save."""

    limit_bytes: int
    #: What `system.system_id` gives on the laptop. A box that gives the same is the laptop.
    laptop: str
    #: The path of a `--volume`, which outlasts the box by itself.
    volume: str | None
    #: A stop keeps only our own folder, and the next start is on a fresh system.
    loses_system: bool


class Credentials(Message):
    """The content of the files that hold credentials. The hub keeps it in memory, and does not read it."""

    body: Body = b""


class BeginSetUp(HubCall[None], tag="own_files.begin_set_up"):
    """What is written from now on is made again on each box. The body is that of the last `Credentials`."""

    body: Body = b""


class Placed(Message):
    """Warnings for the user about files that are not in place."""

    notices: list[str]


class PlaceFiles(HubCall[Placed], tag="own_files.place"):
    """Puts back the files of a manifest. A `Load` that replaces the variables does that too."""

    #: Only those that are in the way of no set-up step, since packages may be installed from them.
    is_early: bool
    body: Body = b""


class EndSetUp(HubCall[Placed], tag="own_files.end_set_up"):
    """What is written from now on is the user's."""


class WatchWorker(HubCall[None], tag="own_files.watch_worker"):
    """Ends a worker's set-up. It has no checkpoint, so from now on it only names its own files."""

    terms: Terms


class GetCredentials(HubCall[Credentials], tag="own_files.credentials"):
    """Asks for the files that no checkpoint may hold."""


class SaveFiles(HubCall[None], tag="own_files.save"):
    """Makes a checkpoint of the files as they are now, with the variables of the last one."""


class Park(HubCall[None], tag="own_files.park"):
    """Before a stop, puts the files that no checkpoint holds where the stop keeps them."""
