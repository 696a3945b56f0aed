"""What every part of a session reads: its ledger row, settings, secrets and log."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace

from ...home import Home
from ...model.secrets import guarded_values
from ...model.states import State
from ...settings import Settings, strictest
from .events import Events, Reporter
from .laptop_settings import LaptopSettings
from .ledger import Ledger
from .records import BoxRecord, SessionRecord, Setup
from .session_secrets import secret_names, secret_values


class SessionContext:
    """A session's row, and the means to store it and to talk to its user. It holds no box and starts nothing."""

    def __init__(self, record: SessionRecord, home: Home, ledger: Ledger, events: Events) -> None:
        self.record = record
        self.home = home
        self.ledger = ledger
        self.dir = home.session(record.id)
        self.report = Reporter(events, record.id, self.dir / "log")
        self._values = dict(record.setup.settings)
        self._settings = Settings(**self._values)
        #: Never stored. After a restart, the next client brings them again.
        self.secrets: dict[str, str] = {}
        self._masked: set[str] = set()

    @property
    def state(self) -> State:
        return self.record.state

    @property
    def sharers(self) -> list[SessionRecord]:
        """The other sessions on its box, awake or asleep."""
        return [one for one in self.ledger.sharing_with(self.record) if one.state is not State.ENDED]

    @property
    def setup_in_force(self) -> Setup:
        """On a shared box, the strictest of the sessions' limits hold."""
        setup = self.record.setup
        others = [one.setup.settings for one in self.sharers]
        return replace(setup, settings=strictest(setup.settings, others)) if others else setup

    @property
    def settings(self) -> Settings:
        values = self.setup_in_force.settings
        if values != self._values:
            self._values = dict(values)
            self._settings = Settings(**values)
        return self._settings

    @property
    def laptop_settings(self) -> LaptopSettings:
        return LaptopSettings.of(self.home.config_file)

    def boxes(self) -> list[BoxRecord]:
        """Its boxes that may still exist."""
        return self.ledger.boxes(self.record.id)

    def save(self) -> None:
        self.ledger.save_session(self.record)

    def configure(self, setup: Setup) -> None:
        self.record.setup = setup
        self.save()

    def note_problem(self, text: str | None) -> None:
        """For `status`. It is stored with the next save."""
        self.record.problem = text

    @property
    def secret_names(self) -> list[str]:
        return secret_names(self.record.setup, self.settings)

    def secret_values(self) -> dict[str, str]:
        """With the stored logins that it may use."""
        values = secret_values(self.record.setup, self.settings, self.secrets)
        self.mask_too(values)
        return values

    def replace_secrets(self, values: dict[str, str]) -> None:
        self.secrets = values

    def add_secrets(self, values: Mapping[str, str]) -> None:
        """From a client other than the one that attached, whose own values stay."""
        named = {name: value for name, value in values.items() if name in self.secret_names and value}
        self.secrets = named | self.secrets

    def mask_too(self, values: Mapping[str, str]) -> None:
        self._masked.update(form.decode(errors="surrogatepass") for form in guarded_values(values, values))

    def mask(self, text: str) -> str:
        self.mask_too(self.secrets)
        for value in sorted(self._masked, key=len, reverse=True):
            text = text.replace(value, "***")
        return text
