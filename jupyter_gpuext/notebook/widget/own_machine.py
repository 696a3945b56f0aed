"""The picker's row for a machine or a cluster that the user has access to already."""

from __future__ import annotations

import shlex
from collections.abc import Callable

import ipywidgets as widgets

from ..tags import tag
from .markup import button, field, row, show

#: By scheme: its name, and what follows the scheme.
PLACES = {
    "ssh": ("SSH host", "user@host:port, or an alias"),
    "slurm": ("Slurm cluster", "login-host/partition"),
    "k8s": ("Kubernetes", "context/namespace, or empty"),
}


class OwnMachine:
    """The picker's fields for an SSH host or a cluster."""

    def __init__(self, attach: Callable[[list[str]], None]) -> None:
        names = [(name, scheme) for scheme, (name, _) in PLACES.items()]
        self._kind = field(widgets.Dropdown, "Or your own", 210, options=names)
        self._address = field(widgets.Text, "Address", 270)
        self._gpus = field(widgets.Text, "GPUs", 140, placeholder="1, a100:2…")
        self._button = button("Connect", lambda: attach(self._words()))
        self._line = widgets.HTML()
        controls = (self._kind, self._address, self._gpus)
        for control in controls:
            control.observe(lambda _: self._show(), "value")
        self.view = row(*controls, self._button, self._line)
        self._show()

    def _words(self) -> list[str]:
        scheme = self._kind.value
        gpus = self._gpus.value.strip()
        target = f"{scheme}://{self._address.value.strip().removeprefix(f'{scheme}://')}"
        return [target, *([f"--gpus={gpus}"] if gpus and scheme != "ssh" else [])]

    def _show(self) -> None:
        scheme = self._kind.value
        self._address.placeholder = PLACES[scheme][1]
        show(self._gpus, scheme != "ssh")
        self._button.disabled = not self._address.value.strip() and scheme != "k8s"
        self._line.value = "" if self._button.disabled else tag("code", f"%gpu attach {shlex.join(self._words())}")
