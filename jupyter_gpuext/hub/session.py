"""A session's record, its state, and the parts that outlive its boxes."""

from __future__ import annotations

import functools
import time
from collections.abc import Awaitable, Callable, Mapping

from ..home import Home
from ..model.api import Event
from ..model.secrets import MIN_GUARDED
from ..model.states import State, Trigger, advance
from ..model.targets import parse_target
from ..settings import Settings
from .events import Events, Reporter
from .laptop_settings import LaptopSettings
from .ledger import Ledger
from .limits import Limit, monthly_limit, session_limits
from .records import SessionRecord, Setup
from .vault import Vault


class Session:
    def __init__(self, record: SessionRecord, home: Home, ledger: Ledger, events: Events) -> None:
        self.record, self.home, self.ledger = record, home, ledger
        self.dir = home.session(record.id)
        self.report = Reporter(events, record.id, self.dir / "log")
        self.vault = Vault(self.dir / "checkpoints", ledger, record)
        self.settings = Settings(**record.setup.settings)
        #: When the user last did something through the hub, and when the box last saw their work.
        self.used_at = self._worked_at = time.monotonic()
        #: Its cell waits in `input()` or at a debugger's prompt, which is no work.
        self.is_asking = False
        #: As its box last said: nothing would be lost if the guard destroyed it.
        self.work_is_home = False
        #: While it has a box: tells the guard and the provider's timer of the limits as they are now.
        self.send_terms: Callable[[], Awaitable[None]] | None = None
        #: Never stored. After a restart, the next client brings them again.
        self.secrets: dict[str, str] = {}

    @property
    def state(self) -> State:
        return self.record.state

    @property
    def sleeps_in_s(self) -> float | None:
        if self.settings.idle is None or not (
            self.state is State.READY or (self.state is State.BUSY and self.is_asking)
        ):
            return None
        return max(0.0, max(self.used_at, self._worked_at) + self.settings.idle - time.monotonic())

    def save(self) -> None:
        self.ledger.save_session(self.record)

    def configure(self, setup: Setup) -> None:
        self.record.setup, self.settings = setup, Settings(**setup.settings)
        self.save()

    def take_secrets(self, values: Mapping[str, str]) -> None:
        """From a client other than the one that attached, whose own values stay."""
        self.secrets = {
            name: value for name, value in values.items() if name in self.settings.secret and value
        } | self.secrets

    def mask(self, text: str) -> str:
        for value in self.secrets.values():
            text = text.replace(value, "***") if len(value) >= MIN_GUARDED else text
        return text

    def touch(self) -> None:
        self.used_at, self.is_asking = time.monotonic(), False

    def saw_work(self, seconds_ago: float) -> None:
        self._worked_at = max(self._worked_at, time.monotonic() - seconds_ago)

    def fire(self, trigger: Trigger) -> None:
        self.record.state = advance(self.state, trigger)
        self.work_is_home = False
        # After a crash, ready and busy mean the same, so a cell costs no write.
        if trigger not in (Trigger.CELL_STARTED, Trigger.CELL_ENDED):
            self.save()
            self.report.log(f"{self.state.value}: {trigger.value}")
        self.report.events.publish(Event("state", self.record.id, state=self.state))

    def limits(self) -> list[Limit]:
        rents = _is_for_rent(self.record.setup.target)
        limits = session_limits(self.ledger, self.record, self.settings, rents=rents)
        if rents and (cap := LaptopSettings.of(self.home.config_file).read().monthly_cap) is not None:
            limits.append(monthly_limit(self.ledger, cap, str(self.home.config_file)))
        return limits

    def limit_reached(self) -> str | None:
        """Which limit forbids holding a box, as a sentence with its next step."""
        return next((limit.refusal for limit in self.limits() if limit.share_used >= 1), None)


@functools.lru_cache(maxsize=256)
def _is_for_rent(target: str) -> bool:
    return parse_target(target).wish is not None
