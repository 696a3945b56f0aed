"""The contract between the hub and a provider."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field
from decimal import Decimal
from pathlib import Path
from typing import Literal, Protocol

from ..link.tasks import Progress, quietly
from ..link.transport import Transport
from ..model.api import Ask, ClientContext
from ..model.capabilities import Capabilities
from ..model.offers import Offer
from ..model.targets import SshAddress, Target
from ..settings import Settings
from .catalog.cache import Catalog
from .clock import Clock
from .images import NoImage
from .keys import Key, KeyStore

LABEL_PREFIX = "gpuext-"
#: `ending` is past the point at which the bill stops. One that `failed` must still be destroyed.
InstanceState = Literal["booting", "running", "stopping", "stopped", "failed", "ending"]


@dataclass(frozen=True)
class Box:
    """A box as the hub describes it to a provider. It holds all that is needed to find it after a crash."""

    id: str
    target: Target
    offer: Offer
    #: Names our installation and this box: `gpuext-INSTALLATION-ID`.
    label: str
    #: Our own folder on the box. It may start with `~/`.
    root: str
    #: From now until the provider itself is to end it, where it has such a timer.
    expires_in_s: float | None = None
    #: With `--nodes`, the label of its group's head. All of a group are created at the same time.
    group: str = ""
    #: It is started only to hand its work over, so the cheapest machine will do. See `keeps_work_apart`.
    to_collect: bool = False
    #: For `destroy`: its `root` was made, perhaps in a job or a pod of another session that it shared.
    has_folder: bool = False


@dataclass(frozen=True)
class Instance:
    """A machine as its provider lists it."""

    id: str
    #: None where the provider cannot tell us whose it is.
    label: str | None
    state: InstanceState
    #: Where its SSH server listens, best route first.
    addresses: tuple[SshAddress, ...] = ()
    detail: str = ""
    #: What it is really billed at, where that can differ from the offer.
    price_per_hour: Decimal | None = None
    #: Where it really is, if the provider takes a region as no more than a preference.
    region: str | None = None
    #: False for one that was started again without.
    has_gpu: bool = True
    #: Since its last start, where a restart empties its disk.
    up_s: float | None = None
    #: The provider has lost touch with its host.
    is_offline: bool = False
    #: It has no address of its own yet.
    is_by_proxy: bool = False


@dataclass(frozen=True)
class Access:
    """The client's settings and credentials, and the hub's services, for one call to a provider."""

    context: ClientContext
    settings: Settings
    ask: Ask = field(repr=False)
    #: The client's keys, endpoints and proxies, by variable name.
    environ: Mapping[str, str] = field(repr=False)
    keys: KeyStore
    catalog: Catalog
    progress: Progress = quietly
    #: In place of the keys that would be looked for. Empty means anonymous access.
    only_keys: tuple[Key, ...] | None = None
    clock: Clock = field(default_factory=Clock)
    #: The user's own, never a folder's.
    config_file: Path | None = None


class Provider(Protocol):
    """A source of boxes. `abilities.py` has what it may offer besides.

    It is built with one argument: a private folder for its own state, which may not exist yet.
    One that rents machines over HTTP subclasses `CloudProvider`, which does all of this from four requests.
    """

    title: str
    capabilities: Capabilities
    #: Where a user gets a key.
    key_page: str = ""

    async def settle(self, target: Target, access: Access) -> Target:
        """The target with its defaults filled in, so that a wake goes to the same place whatever they are by then."""
        return target

    async def key(self, access: Access) -> Key | None:
        """The key that a new box would be rented with."""
        return None

    async def offers(self, target: Target, access: Access) -> list[Offer]:
        """All that might fit `target`, in any order: the hub filters. Raises where the request cannot work."""

    async def with_image(self, offers: list[Offer], access: Access) -> list[Offer]:
        """Those that can run `--image`, with their `image` filled in. Raises `NoImage` where none ever could."""
        raise NoImage("It has no choice of image.")

    def root(self, label: str, session: str, access: Access) -> str:
        """Where on the box everything of ours will live. Variables hold paths, so it should not vary by box."""

    async def create(self, box: Box, access: Access) -> Decimal | None:
        """Returns once the box lets us in, with its price if that is not the offer's. `destroy` follows a failure."""

    async def connect(self, box: Box, access: Access) -> Transport:
        """Called again after each dropped link. Raises `BoxGone` only where that is certain."""

    async def destroy(self, box: Box, access: Access) -> None:
        """Return once the box is confirmed gone. Succeeds for one that is gone already, or never was."""
