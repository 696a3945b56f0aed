"""What a button asks for, and how it is carried out."""

from __future__ import annotations

from argparse import Namespace
from collections.abc import Callable
from typing import NamedTuple

from ...cli import grammar
from ...cli.front import Front
from ...cli.verbs import Report
from ...client import HubClient
from ...model import api
from ..verbs import Notebook, NotebookVerbs


class Command(NamedTuple):
    """A `%gpu` line, or a verb with a request for the hub."""

    words: list[str]
    #: Asked first.
    question: str | None = None
    #: For values that must not be read as flags, such as a file's name.
    request: api.Action | None = None
    #: For an `attach` whose button showed the most that a wake would pay.
    as_wake: bool = False
    #: Takes the outcome, and then says all that is to be said about it.
    on_outcome: Callable[[api.Outcome], None] | None = None


Run = Callable[[Command], None]


class ButtonVerbs(NotebookVerbs):
    """Runs one command, on a connection of its own that Cancel can close."""

    def __init__(self, notebook: Notebook, front: Front, command: Command) -> None:
        super().__init__(notebook, front)
        self.client = HubClient(self.client.home)
        self._command = command
        self.outcome: api.Outcome | None = None

    def carry_out(self, session: str | None) -> None:
        """`session` is the one on the card, which may have ended."""
        words, _, request, *_ = self._command
        if request is None:
            self.perform(grammar.parse(words, in_notebook=True))
        else:
            args = Namespace(yes=False, json=False)
            self.show(args, self.report(self.act(args, words[0], request, session)))

    def attach(self, args: Namespace, *, as_wake: bool = False) -> Report:
        return super().attach(args, as_wake=self._command.as_wake)

    def show(self, args: Namespace, report: Report) -> None:
        """An outcome's summary leaves out the flags to type, for which there are buttons."""
        if isinstance(outcome := report.data, api.Outcome):
            self.outcome = outcome
            if self._command.on_outcome:
                return self._command.on_outcome(outcome)
            if outcome.summary:
                report = report._replace(text="\n".join([outcome.summary, *outcome.notes]))
        return super().show(args, report)
