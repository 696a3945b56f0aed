"""One box of a sweep: an ordinary session, whose detached run works through a share of the runs."""

from __future__ import annotations

import contextlib
import threading
from argparse import Namespace
from dataclasses import replace
from pathlib import Path
from typing import Any

import msgspec

from ...client import HubClient, running_hub
from ...model import api
from ...model.errors import GpuextError, NotFound, Unreachable
from ...model.states import AT_REST, State
from ...model.sweeps import Share
from ...model.text import counted
from ..verbs import Verbs
from .claims import Claim, Claims
from .single import start_detached
from .source import one_cell

LOOK_S = 0.3


class _BoxVerbs(Verbs):
    def warn(self, text: str) -> None:
        """The table says how its runs have ended."""
        if not text.startswith("The detached run was ended early") and " has finished. Its output is in " not in text:
            super().warn(text)


class SweepBox:
    """Its methods block. `call_off` is for another thread than the one that is in them."""

    def __init__(
        self,
        verbs: Verbs,
        args: Namespace,
        request: api.AttachRequest,
        share: Share,
        log: Path,
        claims: Claims,
        claim: Claim,
    ) -> None:
        self.share = share
        self.name = claim.name
        #: The outcome of its attach, and its session as last seen.
        self.attached: api.Outcome | None = None
        self.info: api.SessionInfo | None = None
        self.error: GpuextError | None = None
        self._home = verbs.client.home
        self._front = verbs.front
        self._args = args
        self._request = request
        self._log = log
        self._claims = claims
        self._claim = claim
        self._verbs = self._new_verbs()
        self._is_called_off = threading.Event()

    def start(self) -> None:
        """A failure is left in `error`."""
        self.error = None
        try:
            attached, started = start_detached(
                self._verbs,
                self._args,
                self._request,
                self._notebook_for,
                self._log,
                lambda session: self._claims.note_session(self._claim, session),
            )
        except GpuextError as error:
            if not self._is_called_off.is_set():
                self.end()
                self.error = error
        else:
            self.attached = attached
            self.info = started.session

    def follow(self) -> None:
        """Until its run is over or paused, and then end the session."""
        assert self.info
        client = self._verbs.client
        hub = running_hub(self._home)
        while not self._is_called_off.wait(LOOK_S):
            try:
                self.info = client.session(self.info.id)
                if self.info.state is State.BUSY and not self.info.secrets:
                    hub = running_hub(self._home)
                elif is_paused(self.info) and hub != running_hub(self._home):
                    # A hub that died between two boxes has left it so, or has taken its secrets along.
                    hub = running_hub(self._home)
                    self._verbs.act(self._args, "wake", api.Action(), self.info.id)
                    continue
                if not self.info.run or is_paused(self.info):
                    break
            except Unreachable:  # the next request starts another hub
                continue
            except GpuextError as error:
                self.error = error
                break
        if not self._is_called_off.is_set():
            self.end()

    def call_off(self) -> None:
        self._is_called_off.set()
        if not self.attached and not self._claim.session:
            self._verbs.client.hang_up()

    def end(self) -> None:
        """By its key too, since a start that was cut short has not said which session it made."""
        verbs = self._new_verbs()
        for _ in range(3):
            try:
                own = [self._claim.session] if self._claim.session else self._sessions_by_key(verbs.client)
                for session in own:
                    with contextlib.suppress(NotFound):
                        ended = verbs.act(self._args, "down", api.Action(interrupt=True), session)
                        self.info = ended.session
                        self.error = verbs.report(ended, must_release=True).failure or self.error
                return
            except GpuextError as error:
                failure = GpuextError(f"It has not ended. {error}", code="not_released")
                if error.code != "hub_unreachable":
                    break
        self.error = failure

    def _sessions_by_key(self, client: HubClient) -> list[str]:
        return [one.id for one in client.sessions(key=self._request.key) if one.state is not State.ENDED]

    def _new_verbs(self) -> Verbs:
        return _BoxVerbs(HubClient(self._home), self._front)

    def _notebook_for(self, session: api.SessionInfo | None) -> Any:
        share = replace(self.share, price_per_hour=session.price_per_hour) if session else self.share
        return one_cell(
            f"# {counted(len(share.runs), 'run')} of a sweep\n"
            "from jupyter_gpuext.agent.runs import sweep\n"
            f"sweep.work_through({msgspec.json.encode(share).decode()!r})\n"
            "del sweep"
        )


def is_paused(info: api.SessionInfo) -> bool:
    """Its detached run has no box, and is getting none."""
    return info.state in AT_REST and (info.run or "").startswith("is paused")
