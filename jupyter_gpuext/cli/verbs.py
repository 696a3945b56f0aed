"""What each verb does. As written here they serve a terminal; the notebook overrides what needs a kernel."""

from __future__ import annotations

import contextlib
import os
import re
from argparse import Namespace
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

from .. import settings
from ..client import HubClient
from ..environment import laptop, logins
from ..model import api, hints
from ..model.errors import GpuextError, NotFound, UsageError
from ..model.targets import parse_target
from ..model.text import printable, quoted, some
from ..model.units import parse_duration, parse_money, parse_number
from ..model.via import ViaRequest
from ..system import working_folder
from . import cell_output, render
from .cost_table import cost_csv, cost_text
from .front import Front
from .json_output import PartialFailure, result_json
from .offer_table import offer_table


class Report(NamedTuple):
    """A verb's result, as data for `--json` and as text."""

    data: object
    text: str
    #: Raised after the rest is shown.
    failure: PartialFailure | None = None


class Verbs:
    """One method for each verb, which takes the parsed command and returns a `Report`."""

    program = "gpuext"

    def __init__(self, client: HubClient, front: Front) -> None:
        self.client = client
        self.front = front
        self._leaves_questions = False
        self._warnings: list[str] = []

    def perform(self, args: Namespace) -> None:
        self._leaves_questions = getattr(args, "ask_elsewhere", False)
        try:
            self.show(args, getattr(self, args.verb)(args))
        finally:
            self.front.progress("")

    def show(self, args: Namespace, report: Report) -> None:
        data = replace(report.data, warnings=self._warnings) if isinstance(report.data, api.Outcome) else report.data
        text = result_json(data, report.failure) if args.json else report.text
        if text:
            self.front.say(text)
        if report.failure:
            raise report.failure

    def warn(self, text: str) -> None:
        """Show a warning now, and keep it for the JSON."""
        self._warnings.append(text)
        self.front.warn(text)

    def offers(self, args: Namespace) -> Report:
        found = self.find_offers(args)
        return Report(found.offers, offer_table(found, args.hours, self.program, everything=args.all))

    def find_offers(self, args: Namespace) -> api.OfferList:
        self.front.progress("Asking the providers")
        request = api.OffersRequest(laptop.provider_environ(), args.gpu, args.options, args.hours, self.folder())
        found = self.client.offers(request)
        for warning in found.warnings:
            self.front.warn(warning)
        return found

    def attach(self, args: Namespace) -> Report:
        folder = os.path.realpath(absolute(args.folder or "."))
        return self.report(self.send_attach(self.attach_request(args, folder, folder)))

    def set(self, args: Namespace) -> Report:
        return self.report(self.act(args, "set", api.SetRequest(options=args.options)))

    def detach(self, args: Namespace) -> Report:
        outcome = self.act(args, "detach", api.DetachRequest(keep=args.keep))
        return self.report(
            replace(outcome, message=f"{outcome.message} The notebook gets its variables with its next cell.")
        )

    def _plain_action(self, args: Namespace) -> Report:
        return self.report(self.act(args, args.verb, api.Action()))

    sleep = wake = checkpoint = sync = _plain_action

    def restore(self, args: Namespace) -> Report:
        from ..checkpoint.storage.manifest import is_id  # slow to load

        if args.session and not args.id:  # one word, which may be either
            names = [info.name for info in self.client.sessions()]
            if args.session not in names and (is_id(args.session) or len(names) == 1):
                args.id = args.session
                args.session = None
        return self.report(self.act(args, "restore", api.RestoreRequest(checkpoint=args.id)))

    def drill(self, args: Namespace) -> Report:
        notice_s = parse_number(args.notice, 0, api.LONGEST_NOTICE_S, "s")
        return self.report(self.act(args, "drill", api.DrillRequest(notice_seconds=notice_s)))

    def forward(self, args: Namespace) -> Report:
        if not (ports := re.fullmatch("([0-9]{1,5})(?::([0-9]{1,5}))?", args.port)):
            raise UsageError(f"{quoted(args.port)} is not a port. Write it like 6006, or 6006:16006.")
        request = api.ForwardRequest(port=int(ports[1]), local=int(ports[2]) if ports[2] else None)
        return self.report(self.act(args, "forward", request))

    def push(self, args: Namespace) -> Report:
        raise UsageError(f"A terminal has no variables. Run `%gpu {args.verb}` in the notebook.")

    def pull(self, args: Namespace) -> Report:
        return Verbs.push(self, args)

    def trash(self, args: Namespace) -> Report:
        request = api.TrashRequest(paths=args.paths, restore=args.restore, version=args.version)
        return self.report(self.act(args, "trash", request, self.session(args, or_ended=True)))

    def files(self, args: Namespace) -> Report:
        if args.to and not args.get:
            raise UsageError("--to says where fetched files go. Name them with --get.")
        request = api.FilesRequest(get=args.get, to=absolute(args.to or "."), home=os.path.expanduser("~"))
        return self.report(self.act(args, "files", request, self.session(args, or_ended=True)))

    def down(self, args: Namespace) -> Report:
        if not args.all:
            return self.report(self.act(args, "down", api.Action()), must_release=True)
        if args.session:
            raise UsageError("Give a session's name or --all, not both.")
        outcomes = []
        failures = []
        self._reconcile()
        for info in self.client.sessions():
            try:
                outcomes.append(self.act(args, "down", api.Action(), info.id))
            except GpuextError as error:  # one that will not end must not keep the others running
                failures.append(f"{info.name}: {error}")
        failures += map(str, filter(None, map(_unreleased, outcomes)))
        text = "\n".join(outcome.message for outcome in outcomes) or ("" if failures else "There is no session to end.")
        if failures:
            return Report({"outcomes": outcomes}, text, PartialFailure("\n".join(failures), code="not_released"))
        return Report(outcomes, text)

    def clean(self, args: Namespace) -> Report:
        self.front.progress("Looking")
        request = api.CleanRequest(laptop.provider_environ(), args.dry_run, args.yes)
        outcome = self._with_warnings(self.client.clean(request, self._on_event))
        return Report(outcome, "\n".join(filter(None, [render.holdings(outcome.holdings), outcome.message])))

    def cost(self, args: Namespace) -> Report:
        if args.csv and args.json:
            raise UsageError("--csv and --json are two formats. Give one of them.")
        for flag, text, parse in (("--last", args.last, parse_duration), ("--buy", args.buy, parse_money)):
            try:
                parse("off" if text is None else text)
            except UsageError as error:
                raise UsageError(f"{flag}: {error}") from None
        report = self.client.cost(session=args.session, last=args.last, buy=args.buy)
        return Report(report, cost_csv(report) if args.csv else cost_text(report))

    def status(self, args: Namespace) -> Report:
        if args.all:
            self._reconcile()
        infos = self.sessions_in_view(args)
        nothing = f"No session. Start one with `{self.program} attach` and a GPU such as A100, local, or ssh://host."
        return Report(infos, "\n\n".join(map(render.session_card, infos)) or nothing)

    def logs(self, args: Namespace) -> Report:
        lines = self.client.logs(self.session(args, or_ended=True))
        return Report(lines, render.log(lines))

    def output(self, args: Namespace) -> Report:
        session = self.session(args, or_ended=True)
        if not args.follow:
            runs = self.client.output(session, only_last=not args.all).runs
            return Report(runs, cell_output.render(runs))
        say = None if args.json else self.front.say
        runs, _ = cell_output.follow(self.client, session, say, only_last=not args.all)
        return Report(runs, "" if runs else cell_output.render(runs))

    def interrupt(self, args: Namespace) -> Report:
        return self.report(self.act(args, "interrupt", api.Action()))

    def checkpoints(self, args: Namespace) -> Report:
        infos = self.client.checkpoints(self.session(args, or_ended=True))
        return Report(infos, render.checkpoints(infos))

    def folder(self) -> str:
        return absolute(".")

    def sessions_in_view(self, args: Namespace) -> list[api.SessionInfo]:
        return [self.client.session(args.session)] if args.session else self.client.sessions(everything=args.all)

    def session(self, args: Namespace, *, or_ended: bool = False) -> str:
        """The name or id of the session that a verb is about."""
        return str(args.session) if args.session else self._only_session(args, or_ended=or_ended).id

    def session_info(self, args: Namespace) -> api.SessionInfo:
        return self.client.session(args.session) if args.session else self._only_session(args, or_ended=False)

    def _only_session(self, args: Namespace, *, or_ended: bool) -> api.SessionInfo:
        infos = self.client.sessions() or (self.client.sessions(everything=True)[:1] if or_ended else [])
        if not infos:
            raise self.no_session("There is no session.")
        infos = [info for info in infos if path_below(info.folder) is not None] or infos
        if len(infos) > 1:
            names = some((info.name for info in infos), 10)
            example = f"gpuext {args.verb} {'--name ' * (args.verb in ('trash', 'files'))}{infos[0].name}"
            example += {"forward": " PORT", "exec": " -c CODE"}.get(args.verb, "")
            raise UsageError(f"There are several sessions: {names}. Name one, as in `{example}`.")
        return infos[0]

    def no_session(self, message: str) -> NotFound:
        return NotFound(message, hint=hints.run(f"Start one with `{self.program} attach`.", "Attach", "attach"))

    def attach_request(self, args: Namespace, key: str, default_folder: str) -> api.AttachRequest:
        is_local = args.target is not None and parse_target(args.target).provider == "local"
        self.front.progress("Starting")
        return api.AttachRequest(
            key=key,
            context=laptop.describe(with_packages=not is_local),
            default_folder=default_folder,
            folder=args.folder and absolute(args.folder),
            target=args.target,
            name=args.name,
            options=args.options,
            resume=args.resume,
            fresh=args.fresh,
            dry_run=args.dry_run,
            yes=args.yes,
            offer=args.offer,
            with_session=args.with_session,
            provider_environ=laptop.provider_environ(),
            secrets=laptop.secrets(self._secret_names(args)),
        )

    def send_attach(self, request: api.AttachRequest) -> api.Outcome:
        return self._with_warnings(self.client.attach(request, self._on_event))

    def hand_over(self, request: ViaRequest) -> api.Outcome:
        return self._with_warnings(self.client.hand_over(request, self._on_event))

    def act(self, args: Namespace, verb: str, request: api.Action, session: str | None = None) -> api.Outcome:
        self._begin(args, request)
        session = session or self.session(args)
        if verb in ("wake", "push", "drill"):  # these may need a new box
            request.secrets = laptop.secrets(self.client.session(session).secrets)
        return self._with_warnings(self.client.act(session, verb, request, self._on_event))

    def send_exec(
        self, args: Namespace, info: api.SessionInfo, request: api.ExecRequest, on_text: Callable[[api.Event], None]
    ) -> api.Executed:
        def on_event(event: api.Event) -> None:
            (on_text if event.type in ("stdout", "stderr") else self._on_event)(event)

        self._begin(args, request)
        self.front.progress("")
        request.secrets = laptop.secrets(info.secrets)
        executed = self._with_warnings(self.client.act(info.id, "exec", request, on_event)).executed
        assert executed
        return executed

    def _begin(self, args: Namespace, request: api.Action) -> None:
        request.yes = args.yes
        request.environ = laptop.shared_environ()
        request.provider_environ = laptop.provider_environ()
        self.front.progress("Working")

    def _reconcile(self) -> None:
        self.front.progress("Asking the providers")
        for warning in self.client.reconcile(api.ProviderRequest(laptop.provider_environ())):
            self.front.warn(warning)

    def _secret_names(self, args: Namespace) -> tuple[str, ...]:
        """Without the flag, a session keeps those that it has, and the hub takes only what is that session's."""
        if "secret" in args.options:
            return (*settings.Settings(secret=args.options["secret"]).secret, *logins.VARIABLES)
        standing = settings.Settings(**settings.read_file(self.client.home.config_file)).secret
        return (
            *standing,
            *logins.VARIABLES,
            *(name for info in self.client.sessions(everything=True) for name in info.secrets),
        )

    @staticmethod
    def report(outcome: api.Outcome, *, must_release: bool = False) -> Report:
        return Report(outcome, outcome.message, _unreleased(outcome) if must_release else None)

    def _with_warnings(self, outcome: api.Outcome) -> api.Outcome:
        for warning in dict.fromkeys(outcome.warnings):
            self.warn(warning)
        return outcome

    def _on_event(self, event: api.Event) -> None:
        if event.type == "progress" and event.text:
            self.front.progress(event.text)
        elif event.type in ("notice", "warning") and event.text:
            self.front.warn(printable(event.text))
        elif event.type == "prompt" and event.prompt and not self._leaves_questions:
            answer = self.front.ask(event.prompt)
            with contextlib.suppress(NotFound):  # another front end was quicker
                self.client.answer(event.prompt, answer)


def absolute(path: str) -> str:
    try:
        return os.path.abspath(os.path.expanduser(path))
    except FileNotFoundError:
        raise UsageError("The current folder has been deleted. Go to another, or give --folder a full path.") from None


def path_below(folder: str) -> str | None:
    """Where this process stands in `folder`, with `/` between names. None if it is elsewhere."""
    here = Path(working_folder() or "")
    return "/".join(here.relative_to(folder).parts) if folder and here.is_relative_to(folder) else None


def _unreleased(outcome: api.Outcome) -> PartialFailure | None:
    if not (outcome.session and outcome.session.unreleased):
        return None
    return PartialFailure(
        f"{some(outcome.session.unreleased)} may still be billed. The release is tried again while the laptop is on, "
        "and `status` shows it until it is confirmed.",
        code="not_released",
    )
