"""A session and a box as the ledger stores them. A new field needs a default, so that older rows still open."""

from __future__ import annotations

import re
import time
from dataclasses import dataclass, field
from decimal import Decimal
from typing import Literal

from ..model.api import ClientContext
from ..model.capabilities import Capabilities
from ..model.errors import BoxGone, BoxStopped
from ..model.guard import Way
from ..model.offers import Offer
from ..model.states import BoxState, State

EndsBy = Literal["idle", "limit", "guess"]
#: Among a box's `stranded`, for what the hub had no chance to hear of.
UNSEEN_WORK = {"any written since the last contact": "it was stopped"}


@dataclass
class Setup:
    """What a session's boxes are made from."""

    target: str
    folder: str
    context: ClientContext
    #: The settings in force, and those of them that were given as flags.
    settings: dict[str, str] = field(default_factory=dict)
    flags: dict[str, str] = field(default_factory=dict)
    #: The providers that the user agreed to rent from although their boxes cannot end themselves.
    consented: list[str] = field(default_factory=list)


@dataclass
class SessionRecord:
    id: str
    name: str
    key: str
    setup: Setup
    state: State = State.ASLEEP
    notebook: str | None = None
    kernel: str | None = None
    relay: str | None = None
    #: The checkpoint on the laptop that the next box starts from.
    head: str | None = None
    #: The variables that a restarted kernel left behind, for `attach --resume`.
    earlier: str | None = None
    #: The relay that `detach` sent home, which may still have to fetch its variables.
    detached_relay: str | None = None
    #: The checkpoint that `detach` loaded into the notebook's own kernel.
    brought_home: str | None = None
    since: float = field(default_factory=time.time)
    #: Limits and cost count from this span on.
    first_span: int = 0
    #: The limits that it has been warned of.
    warned: list[str] = field(default_factory=list)
    problem: str | None = None
    #: What the box that `attach` rented cost, which bounds what a wake may pay.
    first_price: Decimal | None = None
    #: Its variables have been on a stranger's computer and could bring its code to the laptop.
    met_stranger: bool = False
    #: What `forward` was asked for: the laptop's port, by the box's.
    forwards: dict[int, int] = field(default_factory=dict)
    #: Its last preemptions: when, and from which offer.
    preemptions: list[tuple[float, str]] = field(default_factory=list)
    #: Where the output of its detached run goes, for as long as there is one.
    run_output: str | None = None

    @property
    def open_notebook(self) -> str | None:
        return None if self.state is State.ENDED else self.notebook

    @property
    def ssh_host(self) -> str:
        return "gpuext-" + re.sub(r"[^a-z0-9_.-]", "-", self.name.lower())


@dataclass
class BoxRecord:
    id: str
    session: str
    label: str
    root: str
    offer: Offer
    setup: Setup
    state: BoxState = BoxState.CREATING
    was_reached: bool = False
    #: Files and variables that may exist only on its stopped disk, and why.
    stranded: dict[str, str] = field(default_factory=dict)
    #: The session's checkpoint when it lost this box. While that holds, the box's own checkpoint is no older.
    lost_at: str | None = None
    #: What its provider could do when it was made.
    can: Capabilities = field(default_factory=Capabilities)
    on_demand_price: Decimal | None = None
    #: How long its environment, files and variables took, and until when its stopped disk is kept to save that.
    set_up_s: float = 0
    keep_until: float | None = None
    #: What its guard can do, or None until that is armed; and why it cannot be relied on, if so.
    guard_ways: list[Way] | None = None
    unguarded: str | None = None
    #: When its present bill is taken to have ended, should it be found ended, and on what grounds.
    ends_at: float | None = None
    ends_by: EndsBy = "guess"
    released_at: float | None = None
    #: Its create got no answer that we saw, and the guard has had the time to end it. So it counts as billed.
    may_have_run: bool = False
    #: Found at the provider with our label, and known from nowhere else.
    is_stray: bool = False
    #: With `--nodes`: the label of its group's head, and its place there. The head's is 0.
    group: str = ""
    rank: int = 0

    @property
    def price_per_hour(self) -> Decimal:
        return self.offer.price_per_hour

    @property
    def is_rented(self) -> bool:
        return self.can.rents

    @property
    def can_keep_disk(self) -> bool:
        return self.can.can_keep_disk(spot=self.offer.spot) and (self.can.kind != "pod" or bool(self.offer.volume))

    def outlasts(self, loss: BoxGone) -> bool:
        """Whether its disk may still be there. A cluster's is taken to be, since an outage looks like a deletion."""
        return self.can_keep_disk and (self.can.is_queued or isinstance(loss, BoxStopped))

    @property
    def own_way(self) -> Way:
        """What it comes to when a job or a pod ends itself."""
        return "stop" if self.can_keep_disk else "destroy"

    @property
    def was_set_up(self) -> bool:
        return self.guard_ways is not None or self.unguarded is not None

    def has_expired(self, now: float) -> bool:
        return self.state is BoxState.STOPPED and self.is_rented and not self.stranded and (self.keep_until or 0) <= now
