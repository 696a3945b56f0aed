"""The verbs as `%gpu` runs them: about this notebook's session, and with its variables."""

from __future__ import annotations

import contextlib
import secrets
from argparse import Namespace
from dataclasses import dataclass, field, replace
from pathlib import Path

from ..checkpoint.load import Loaded
from ..cli import grammar
from ..cli.front import Front
from ..cli.json_output import PartialFailure
from ..cli.offer_table import offer_table
from ..cli.verbs import Report, Verbs
from ..client import HubClient
from ..environment import laptop
from ..model import api
from ..model.errors import Refused
from ..model.states import State
from ..model.text import counted, some, with_reasons
from ..project import project_of
from ..protocol.jupyter import is_by_user
from ..settings import Settings, resolve
from ..system import working_folder
from . import parcels, ties
from .cell_front import CellFront
from .earlier_session import EarlierSession
from .exchange import run_blocking
from .identity import Identity, identify
from .kernel_internals import KernelInternals
from .offers_html import offers_html
from .relay import Relay
from .router import Router


@dataclass
class Notebook:
    """The state that lasts from one `%gpu` line to the next."""

    kernel: KernelInternals
    client: HubClient
    earlier: EarlierSession = field(init=False)
    router: Router = field(init=False)
    #: Under `gpuext run`: the session's key, and a relay for the session that the command itself attached.
    run_key: str | None = None
    run_relay: Relay | None = None

    def __post_init__(self) -> None:
        found = ties.find(self.client.home, self.kernel.shell)
        self.earlier = EarlierSession(
            self.client, found, self.identity, lambda front: NotebookVerbs(self, front).rejoin()
        )
        self.router = Router(
            self.kernel,
            self.earlier,
            lambda session, front: front.warn(NotebookVerbs(self, front).bring_home(session)[0]),
        )

    def identity(self) -> Identity:
        found = identify(self.kernel.shell)
        return found._replace(key=self.run_key) if self.run_key else found


class NotebookVerbs(Verbs):
    """The verbs that need the notebook's kernel."""

    program = "%gpu"

    def __init__(self, notebook: Notebook, front: Front) -> None:
        super().__init__(notebook.client, front)
        self._notebook = notebook
        self._router = notebook.router
        self._shell = notebook.kernel.shell

    def perform(self, args: Namespace) -> None:
        if self._router.relay:  # no further cell may run on the box
            self._router.relay.show_notices(self.warn)
        super().perform(args)

    def offers(self, args: Namespace) -> Report:
        if args.json or not isinstance(self.front, CellFront):
            return super().offers(args)
        found = self.find_offers(args)
        text = offer_table(found, args.hours, self.program, everything=args.all)
        self.front.say_html(offers_html(found, args.hours, everything=args.all), text)
        return Report(None, "")

    def rejoin(self) -> None:
        """Before the first cell of a new kernel. As after any restart, the namespace is empty."""
        outcome = self.attach(grammar.parse(["attach"], in_notebook=True), as_wake=True).data
        assert isinstance(outcome, api.Outcome) and outcome.session and isinstance(self.front, CellFront)
        info = outcome.session
        place = info.offer.gpu if info.offer else info.target
        text = f"The kernel is new, and cells go on running on {place} ({info.box_id})."
        if info.earlier:
            text += f" Resume brings back the {counted(len(info.earlier.variables), 'variable')} from before."
        self.front.conclude(text)

    def attach(self, args: Namespace, *, as_wake: bool = False) -> Report:
        relay = self._router.attached
        home = self.client.home
        if self._notebook.run_relay and not self._notebook.run_relay.has_ended:
            info = self.join_run()
            self._router.take_over_cell(self.front)
            return self.report(api.Outcome(f"Attached to {info.target} by `gpuext run`.", info))
        who = self._notebook.identity()
        request = self.attach_request(args, who.key, self._folder_of(who))
        request = replace(
            request,
            notebook=who.notebook,
            kernel=who.kernel,
            as_wake=as_wake,
            relay=relay.id if relay else secrets.token_hex(8),
        )
        folder = self._folder_for(request)
        chosen = Settings(**resolve(home.config_file, folder, request.options)[0])
        environ = parcels.environ_of_cells(folder, request.secrets, chosen.include)
        request.secrets_of_cells = environ.secret
        request.secrets |= laptop.secrets(environ.secret)
        with contextlib.ExitStack() as stack:
            if (not relay or args.fresh) and not args.dry_run:
                if environ.of_the_laptop:
                    self.warn(f"Not set on the box, as it describes the laptop: {some(environ.of_the_laptop, 10)}.")
                self.front.progress("Packing the variables")
                request.parcel = stack.enter_context(
                    parcels.packed(
                        self._shell,
                        home,
                        folder,
                        secret_names=request.secrets,
                        exclusions=chosen.checkpoint_exclude,
                        includes=chosen.include,
                    )
                )
                self.front.progress("Starting")
            outcome = self.send_attach(request)
        if not outcome.session:
            return self.report(outcome)
        assert request.relay
        if maps := parcels.let_go_of_files(self._shell, Path(outcome.session.folder)):
            moved = f"Only the box has these memory maps now, so that its writes come home: {some(maps)}."
            self.warn(moved)
        if not relay or relay.session != outcome.session.id or relay.dismissal:  # it may hear of a `down` only now
            relay = Relay(self._notebook.kernel, home, outcome.session.id, request.relay)
        relay.name_secrets(outcome.session.secrets)
        relay.debugger.folder = outcome.session.folder
        self._router.use(relay)
        is_in_cell = isinstance(self.front, CellFront) and not as_wake
        is_typed = is_in_cell and is_by_user(self._notebook.kernel.current_request().message["content"])
        if not self._notebook.run_key:
            ties.note(home, ties.Tie(relay.session, who.kernel, is_by_click=not is_typed), who.notebook)
        if is_in_cell:
            self._router.take_over_cell(self.front)
        if not outcome.backlog:
            relay.start()
            return self.report(outcome)
        self.show(args, self.report(outcome))
        args.json = False
        return Report(None, "", self._catch_up(relay, outcome.backlog))

    def join_run(self) -> api.SessionInfo:
        relay = self._notebook.run_relay
        assert relay
        info = self.client.session(relay.session)
        if self._router.relay is not relay:
            with parcels.packed(self._shell, self.client.home, Path(info.folder), secret_names=info.secrets) as parcel:
                self.act(Namespace(yes=False), "push", api.PushRequest(parcel=parcel), info.id)
            relay.name_secrets(info.secrets)
            self._router.use(relay)
            relay.start()
        return info

    def detach(self, args: Namespace) -> Report:
        if not self._router.relay and (waiting := self._notebook.earlier.next_session()):
            ties.forget(self.client.home, waiting.id)
            self._router.use(None)
            return self.report(api.Outcome(f"Cells run on the laptop. The session {waiting.name} keeps its variables."))
        if not (relay := self._router.relay):
            raise Refused("This notebook is not attached, so its cells already run on the laptop.")
        if relay.dismissal and not relay.dismissal.detached:
            self._router.use(None)
            return self.report(api.Outcome(f"{relay.dismissal.text} Cells run on the laptop, without its variables."))
        # The session ends only once its variables have loaded, so an interrupt leaves the notebook attached.
        packed = self.act(args, "detach", api.DetachRequest(keep=args.keep, prepare=True), relay.session)
        assert packed.session
        try:
            loaded = self._load(packed, []) if packed.parcel else None
            request = api.DetachRequest(keep=args.keep, loaded=packed.checkpoint.id if packed.checkpoint else None)
            outcome = self.act(args, "detach", request, relay.session)
        except BaseException:
            parcels.let_go_of_files(self._shell, Path(packed.session.folder))
            raise
        newest = outcome.session and outcome.session.checkpoint
        is_current = loaded is not None and newest is not None and newest.id == request.loaded
        text, names = self.bring_home(relay.session, loaded if is_current else None)
        ties.forget(self.client.home, relay.session)
        self._router.use(None)
        return self.report(replace(outcome, message=f"{outcome.message} {text}", variables=names))

    def bring_home(self, session: str, loaded: Loaded | None = None) -> tuple[str, list[str]]:
        names, _ = self._take(loaded) if loaded else self._fetch(session, [])
        return f"Brought {counted(len(names), 'variable')} home.", names

    def push(self, args: Namespace) -> Report:
        session = self.session(args)
        info = self.client.session(session)
        with parcels.packed(
            self._shell, self.client.home, Path(info.folder), _names(args), secret_names=info.secrets
        ) as parcel:
            outcome = self.act(args, "push", api.PushRequest(parcel=parcel), session)
        return self._copied(outcome, [name for name in _names(args) if name not in outcome.variables])

    def pull(self, args: Namespace) -> Report:
        names, lost = self._fetch(self.session(args, or_ended=True), _names(args), yes=args.yes)
        return self._copied(
            api.Outcome(f"Copied {some(names, 10) or 'nothing'} from the box.", variables=names), list(lost)
        )

    def down(self, args: Namespace) -> Report:
        report = super().down(args)
        relay = self._router.relay
        if relay and self.client.session(relay.session).state is State.ENDED:
            ties.forget(self.client.home, relay.session)
            self._router.use(None)
            return report._replace(
                text=f"{report.text}\nCells run on the laptop again, with the variables that it had."
            )
        return report

    def folder(self) -> str:
        return self._folder_of(self._notebook.identity())

    def _folder_for(self, request: api.AttachRequest) -> Path:
        """The folder that the hub will choose. Paths in the variables are packed relative to it."""
        own = [] if request.folder else self.client.sessions(key=request.key, kernel=request.kernel)
        folder = request.folder or next((info.folder for info in own if info.state is not State.ENDED), None)
        return Path(folder or project_of(Path(request.default_folder), Path.home(), request.notebook)).resolve()

    def _folder_of(self, who: Identity) -> str:
        return str(Path(who.notebook).parent) if who.notebook else working_folder() or self._shell.starting_dir

    def sessions_in_view(self, args: Namespace) -> list[api.SessionInfo]:
        return self.client.sessions(everything=True) if args.all else self.own_sessions(or_ended=False)

    def session(self, args: Namespace, *, or_ended: bool = False) -> str:
        if args.session:
            return str(args.session)
        if relay := self._router.attached:
            return relay.session
        if not (own := self.own_sessions(or_ended=or_ended)):
            raise self.no_session("This notebook has no session.")
        return own[0].id

    def own_sessions(self, *, or_ended: bool) -> list[api.SessionInfo]:
        if relay := self._router.attached:
            return [self.client.session(relay.session)]
        who = self._notebook.identity()
        return self.client.sessions(everything=or_ended, key=who.key, kernel=who.kernel)

    def _fetch(self, session: str, names: list[str], *, yes: bool = False) -> tuple[list[str], dict[str, str]]:
        outcome = self.act(Namespace(yes=yes), "pull", api.PullRequest(names=names), session)
        return self._take(self._load(outcome, names))

    def _load(self, outcome: api.Outcome, names: list[str]) -> Loaded:
        assert outcome.parcel and outcome.session
        self.front.progress("Loading the variables")
        folder = Path(outcome.session.folder)
        return parcels.unpack(self._shell, self.client.home, outcome.parcel, folder, names or None, self.front.progress)

    def _take(self, loaded: Loaded) -> tuple[list[str], dict[str, str]]:
        self._shell.user_ns.update(loaded.variables)
        for text in loaded.notices:
            self.warn(text)
        if loaded.failed:
            self.warn(f"Not brought home: {with_reasons(loaded.failed)}.")
        return sorted(loaded.variables), loaded.failed

    def _catch_up(self, relay: Relay, backlog: list[api.Backlog]) -> PartialFailure | None:
        done = run_blocking(relay.catch_up(self._notebook.kernel.current_request(), backlog))
        if not done or not done.reply or done.reply["status"] == "ok":
            return None
        reply = done.reply
        if reply["status"] == "aborted":
            return PartialFailure("The queued cells were stopped before the last one. `%gpu status` lists the rest.")
        return PartialFailure(
            reply["evalue"] if done.failed else f"The cell that was followed ended with {reply.get('ename')}."
        )

    @staticmethod
    def _copied(outcome: api.Outcome, left: list[str]) -> Report:
        failure = PartialFailure(f"Could not copy {some(left)}. Make it again on the other side.") if left else None
        return Report(outcome, outcome.message, failure)


def _names(args: Namespace) -> list[str]:
    """`a, b` reads as `a b`."""
    return [name for word in args.names for name in word.split(",") if name] or args.names
