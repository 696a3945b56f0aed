"""The picker while cells run on the laptop, and the session's card while there is one."""

from __future__ import annotations

import contextlib
import threading
from argparse import Namespace
from collections.abc import Callable
from functools import partial

import ipywidgets as widgets
from IPython.display import display

from ...cli import grammar
from ...client import HubClient
from ...model.api import Prompt, SessionInfo
from ...model.errors import GpuextError
from ...model.states import AT_REST, State
from ..verbs import Notebook, NotebookVerbs
from .activity import Activity
from .card import Card
from .markup import STYLE, show
from .picker import Picker

EVERY_S = 1
_MOVING_ON = (State.STARTING, State.BUSY, State.RECOVERING, State.RELEASING)
_VIEW = "application/vnd.jupyter.widget-view+json"


class Panel:
    """The whole widget, of which a kernel has one. Threads keep it live, so a running cell does not hold it up."""

    def __init__(self, notebook: Notebook) -> None:
        self._notebook = notebook
        self._router = notebook.router
        self._activity = Activity()
        self._card = Card(self._run)
        self._verbs = NotebookVerbs(notebook, self._activity)
        self._picker = Picker(notebook.client, self._verbs.folder, lambda words: self._run(["attach", *words], None))
        self._working = threading.Lock()
        self._changed = threading.Event()
        self._info: SessionInfo | None = None
        self._is_picking = False
        self._seen: object = None
        self._listed: object = None
        parts = [widgets.HTML(STYLE, layout={"display": "none"}), self._card.view, self._picker.view]
        self.view = widgets.VBox([*parts, self._activity.view]).add_class("gpuext-w")
        threading.Thread(target=self._keep_live, name="gpuext-widget", daemon=True).start()

    def display(self) -> None:
        """With `status` as its text, for a front end that has no widgets."""
        report = self._verbs.status(Namespace(all=False, session=None))
        self._info = next(iter(report.data), None) if isinstance(report.data, list) else None
        self._is_picking = False
        self._seen = None
        self._draw()
        self._changed.set()
        view = {"version_major": 2, "version_minor": 0, "model_id": self.view.model_id}
        display({"text/plain": report.text, _VIEW: view}, raw=True)

    def _run(self, words: list[str], question: str | None) -> None:
        if self._working.acquire(blocking=False):
            threading.Thread(target=self._work, args=(words, question), daemon=True).start()

    def _work(self, words: list[str], question: str | None) -> None:
        activity = self._activity
        verbs = NotebookVerbs(self._notebook, activity)
        client = verbs.client = HubClient(verbs.client.home)
        activity.begin(client.hang_up if words[0] in ("attach", "wake") else None)
        self._changed.set()
        error = None
        buttons: dict[str, Callable[[], None]] = {}
        try:
            if not question or activity.ask(Prompt("", question, "confirm")) == "yes":
                with self._router.holding_cells(activity.cancel) if words[0] == "attach" else contextlib.nullcontext():
                    verbs.perform(grammar.parse(words, in_notebook=True))
        except GpuextError as failure:
            if client.has_hung_up:
                error = "Cancelled. Any box that was rented for it is being released."
            else:
                buttons = self._buttons_for(failure, words, question)
                error = failure.message if buttons else str(failure)
        finally:
            activity.end(error, buttons)
            self._seen = None
            self._working.release()
            self._changed.set()

    def _buttons_for(self, error: GpuextError, words: list[str], question: str | None) -> dict[str, Callable[[], None]]:
        """One for each step of the error's hint that the widget can take."""
        buttons: dict[str, Callable[[], None]] = {}
        for step in error.hint.steps if error.hint else ():
            # --yes would agree to questions that the user has not seen. Without it, they are asked again.
            flags = [f"--{step.flag}"] if step.flag and step.flag != "yes" else []
            if step.verb == "wake":
                buttons[step.label] = partial(self._run, ["wake"], None)
            elif step.verb is None and "--offer" in words:  # its price is checked again
                buttons[step.label] = partial(self._picker.attach_chosen, *flags)
            elif step.verb is None:
                buttons[step.label] = partial(self._run, [*words, *flags], question)
        return buttons

    def _keep_live(self) -> None:
        while True:
            self._changed.wait(EVERY_S)
            self._changed.clear()
            with contextlib.suppress(GpuextError, OSError):
                self._fetch()
            self._draw()

    def _fetch(self) -> None:
        """A session at rest is asked about only once its log has grown, so that the hub may end."""
        client = self._notebook.client
        before = self._info
        relay = self._router.attached
        if not (session := relay.session if relay else before and before.id):
            return
        seen = session, (client.home.session(session) / "log").stat().st_size
        if before and before.state in AT_REST and seen == self._seen:
            return
        self._seen = seen
        info = client.session(session)
        if before and before.state is not info.state and info.state in _MOVING_ON and not self._working.locked():
            self._activity.begin(None)  # the last button's outcome no longer holds
        self._info = None if info.state is State.ENDED and not info.unreleased else info
        head = (session, info.checkpoint and info.checkpoint.id)
        if self._listed != head:
            self._card.list_earlier([one for one in client.checkpoints(session) if one.id != head[1] and one.variables])
            self._listed = head

    def _draw(self) -> None:
        if info := self._info:
            self._card.update(info, is_attached=bool(self._router.attached or self._router.attaching))
        was_picking = self._is_picking
        self._is_picking = not self._router.attached and not self._router.attaching
        if self._is_picking and not was_picking:
            self._picker.refresh()
        show(self._card.view, info)
        show(self._picker.view, self._is_picking)
        self._activity.draw()
