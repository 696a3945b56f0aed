"""What a new kernel does about the session that an earlier kernel of its notebook was attached to."""

from __future__ import annotations

import contextlib
from collections.abc import Callable

from ..cli.front import Front
from ..client import HubClient
from ..model.api import SessionInfo
from ..model.errors import GpuextError, Refused
from ..model.states import State
from ..model.units import format_price
from . import ties
from .identity import Identity
from .ties import Tie

_STILL_RUNS = (
    "A cell from before the restart still runs on the box, so this one did not run. Press Resume in the GPU sidebar "
    "to follow that cell, or interrupt it. `%gpu attach --resume` does the former."
)


class EarlierSession:
    """Dealt with once, before the first cell."""

    def __init__(
        self, client: HubClient, found: list[Tie], identity: Callable[[], Identity], rejoin: Callable[[Front], None]
    ) -> None:
        self._client = client
        self._ties = found
        self._identity = identity
        self._rejoin = rejoin

    @property
    def is_pending(self) -> bool:
        return bool(self._ties)

    def dismiss(self) -> None:
        self._ties = []

    def next_session(self) -> SessionInfo | None:
        """The one that the next cell is going to run in."""
        with contextlib.suppress(GpuextError):
            if any(tie.is_by_click for tie in self._ties) and (found := self._find()) and found[0].is_by_click:
                return found[1]
        return None

    def before_cell(self, front: Front) -> None:
        """Raises if the cell belongs on the box and cannot get there. The next one then tries again."""
        try:
            found = self._find()
        except GpuextError as error:
            found = None
            front.warn(f"{error} This notebook's GPU session may still be up, and cells run on the laptop.")
        if found and found[0].is_by_click:
            try:
                self._rejoin(front)
            except Refused as error:
                raise (Refused(_STILL_RUNS) if error.code == "session_in_use" else error) from None
        elif found and (info := found[1]).box_id:
            price = f", at {format_price(info.price_per_hour)} USD an hour" * bool(info.price_per_hour)
            front.warn(
                f"This cell runs on the laptop, as the kernel is new. The box of {info.name} is still up{price}. "
                "Run `%gpu attach` to go back to it, with --resume for its variables, or `%gpu down`."
            )
        self.dismiss()

    def _find(self) -> tuple[Tie, SessionInfo] | None:
        who = self._identity()
        for info in self._client.sessions(key=who.key, kernel=who.kernel):
            is_anothers = info.attached and info.kernel != who.kernel
            for tie in self._ties:
                is_its = (tie.session, tie.kernel) == (info.id, info.kernel)
                if is_its and info.state is not State.ENDED and not info.is_detached and not is_anothers:
                    return tie, info
        in_use = {info.id for info in self._client.sessions() if not info.is_detached}
        for session in {tie.session for tie in self._ties} - in_use:
            ties.forget(self._client.home, session)
        self.dismiss()
        return None
