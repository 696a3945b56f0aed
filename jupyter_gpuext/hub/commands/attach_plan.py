"""Which session, folder and settings an `attach` means."""

from __future__ import annotations

import asyncio
import os
import re
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from ...environment.translate import oldest_cuda
from ...home import Home
from ...model.api import AttachRequest
from ...model.errors import GpuextError, NotFound, Refused, UsageError, needs_consent
from ...model.states import State
from ...model.targets import parse_target
from ...model.text import printable, quoted, slug, some
from ...project import project_of
from ...settings import OF_ALLOCATION, Settings, read_file, resolve
from ..core import Hub
from ..files.includes import check_include, clear_of_project
from ..files.places import check_folder, with_parents
from ..files.project_folder import moved, moved_setup
from ..session.lifecycle import Lifecycle
from ..session.registry import Sessions
from ..session.session import Session
from ..state.events import Reporter
from ..state.records import SessionRecord, Setup


def check_request(request: AttachRequest) -> None:
    if request.resume and request.fresh:
        raise UsageError("--resume and --fresh are opposites. Give one of them.")
    if request.offer is not None and not re.fullmatch(
        r"[\w.-]{1,40}(:[\w.-]{1,200}){1,3}", request.offer.strip(), re.ASCII
    ):
        raise UsageError(f"{quoted(request.offer)} is not the id of an offer. Copy one from `offers`.")
    if request.offer and request.target and not parse_target(request.target).wish:
        raise UsageError("--offer is for renting a GPU. Leave out either it or the target.")
    if request.name is not None and request.name != slug(request.name, ""):
        raise UsageError(f"{quoted(request.name)} cannot be a name. Use up to 40 letters, digits, dots and dashes.")
    if request.name == "" or (request.relay is not None and not re.fullmatch("[0-9a-f]{16}", request.relay)):
        raise UsageError("The name is empty, or the relay's id is not 16 hex digits. Correct it and try again.")


async def find_session(
    hub: Hub, request: AttachRequest, hints: Sequence[Path]
) -> tuple[Lifecycle | None, AttachRequest]:
    """The session that the request is for, if there is one, and the request with paths that follow a moved folder."""
    hints = [Path(one) for one in (request.folder, request.default_folder, *hints) if one and os.path.isabs(one)]
    await hub.sessions.follow_folders(hints, also_ended=True)
    await hub.notebooks.follow(request.notebook)
    request = _with_projects_key(hub.sessions, request)
    if known := by_name_or_key(hub, request):
        await known.session.folder.follow(hints, searches=True)
        request = _as_moved(request, known.session.record)
    return by_name_or_key(hub, request) or await _by_folder(hub, request), request


def by_name_or_key(hub: Hub, request: AttachRequest) -> Lifecycle | None:
    record = _record_of(hub.sessions, request)
    return hub.sessions.open(record.id).lifecycle if record else None


async def make_folder_beside(request: AttachRequest, session: Session | None, report: Reporter) -> Path | None:
    """For a notebook in the home folder, which is never sent. A dry run returns the folder that it has not made."""
    folder = _default_project(request)
    is_going_on = session is not None and (session.state is not State.ENDED or request.resume)
    if request.folder or is_going_on or folder.parent != Path(os.path.realpath(request.default_folder)):
        return None
    if session and session.record.setup.folder == str(folder) and folder.is_dir():
        return None
    if request.dry_run:
        return None if folder.is_dir() else folder
    cause = "This notebook is in your home directory, which is too much to copy to a box."
    offer = printable(f"Its cells can work in {folder}, so that the box gets only that folder.")
    if not await report.confirm(f"{cause} {offer} Use it?"):
        raise needs_consent(f"{cause} {offer}", "Add --yes to use it, or name another with --folder.")
    try:
        folder.mkdir(exist_ok=True)
    except OSError as error:
        raise GpuextError(f"Cannot create {folder}: {error.strerror}. Name another with --folder.") from None
    return None


def plan_setup(
    home: Home, request: AttachRequest, session: Session | None, unmade: Path | None = None
) -> tuple[Setup, list[str]]:
    """What is not given stays as it was, for as long as the session lasts. Also returns warnings."""
    record = session.record if session else None
    before = record.setup if record and (record.state is not State.ENDED or request.resume) else None
    folder_text = request.folder or (_choose_folder(request, session) if session and before else None)
    folder = unmade or check_folder(folder_text or str(_default_project(request)), _users_home(request))
    first_folder = ""
    if before and session and session.folder.is_missing:
        before = moved_setup(before, Path(before.folder), folder)
    if before and before.folder == str(folder):
        first_folder = before.first_folder
    elif before and before.origin == str(folder):  # another folder, at the path by which the boxes know the last
        first_folder = f"{folder}{os.sep}"
    flags = dict(before.flags) if before else {}
    if before and request.target and parse_target(request.target).provider != parse_target(before.target).provider:
        flags = {name: value for name, value in flags.items() if name not in OF_ALLOCATION}  # each has its own names
    standing_includes = flags.get("include", read_file(home.config_file).get("include", ""))
    flags |= request.options
    if added := request.options.get("include"):  # an empty one clears them
        flags["include"] = "\n".join(dict.fromkeys(filter(None, f"{standing_includes}\n{added}".split("\n"))))
    if request.offer and request.offer.strip().lower().endswith(":spot"):
        flags["spot"] = "true"  # or no wake could find the like of it at the like of its price
    settings, warnings = resolve(home.config_file, folder, flags)
    standing = before.target if before else settings.get("gpu")
    target = request.target or ("any" if request.offer else standing)
    if not target:
        raise UsageError("Say where the cells are to run: `attach A100`, `attach local`, or `attach ssh://host`.")
    context = request.context
    if before and record and record.relay and request.relay is None:
        context = replace(before.context, environ=context.environ)  # a terminal's Python is not the notebook's
    chosen = Settings(**settings)
    earlier = Settings(**before.settings).include if before else ()
    for text in chosen.include:
        if text not in earlier or text in request.options.get("include", "").split("\n"):
            check_include(text, folder, _users_home(request), home)
    for values in (settings, flags):
        if "include" in values:
            values["include"] = clear_of_project(chosen.include, folder)
    if "min_cuda" not in settings and chosen.env == "auto":
        settings["min_cuda"] = f"{max(chosen.min_cuda, oldest_cuda(context.versions)):g}"
    consented = list(before.consented) if before else []
    setup = Setup(str(parse_target(target)), str(folder), context, settings, flags, consented, first_folder)
    setup.start = _start_in(folder, request, record.notebook if record and before else None, before)
    return setup, warnings


def _users_home(request: AttachRequest) -> Path:
    return Path(request.context.environ.get("HOME") or Path.home())


def _default_project(request: AttachRequest) -> Path:
    return project_of(Path(request.default_folder), _users_home(request), request.notebook)


def _start_in(folder: Path, request: AttachRequest, own_notebook: str | None, before: Setup | None) -> str:
    """A terminal's request leaves it to the session's notebook."""
    notebook = request.notebook or (None if request.relay else own_notebook)
    place = Path(notebook).parent if notebook else Path(os.path.realpath(request.default_folder))
    if (notebook or request.relay) and place.is_relative_to(folder) and ".." not in place.parts:
        return "/".join(place.relative_to(folder).parts)
    return before.start if before and before.folder == str(folder) else ""


def _with_projects_key(sessions: Sessions, request: AttachRequest) -> AttachRequest:
    """A terminal's key is where it stands. It means the nearest session there or above it, in the project."""
    if request.folder or request.notebook or request.relay or request.key != request.default_folder:
        return request
    project = _default_project(request)
    keys = {one.key for one in sessions.records if one.state is not State.ENDED or request.resume}
    upward = (str(one) for one in with_parents([Path(request.key)]) if one.is_relative_to(project))
    return replace(request, key=next((key for key in upward if key in keys), str(project)))


def _record_of(sessions: Sessions, request: AttachRequest) -> SessionRecord | None:
    own = sessions.of_notebook(request.key, request.kernel)
    named = sessions.by_name(request.name) if request.name else None
    if request.key.startswith("run:"):  # it ends its session, which so must be nobody else's
        if named and named is not own and named.state is not State.ENDED:
            raise Refused(
                f"The session {named.name} is in use, and `run` would end it. "
                f"Choose another --name, or share its box with --with {named.name}."
            )
        return named if named and request.resume and (own is None or own.state is State.ENDED) else own
    if named is None or named is own:
        # From a terminal, a new name means a second session on the folder.
        return None if request.name and request.relay is None and named is None else own
    own_in_use = own is not None and own.state is not State.ENDED
    if request.relay is None or (request.resume and not own_in_use):
        return named
    if named.state is not State.ENDED:
        take_over = (
            "end this notebook's own session with `down` first" if request.resume else "add --resume to take it over"
        )
        raise Refused(f"Another session is named {request.name}. Choose another --name, or {take_over}.")
    return own


def _as_moved(request: AttachRequest, record: SessionRecord) -> AttachRequest:
    """A kernel that has outlived a move still knows its notebook by the old path, or by none."""
    if not record.notebook or not request.kernel or request.kernel != record.kernel or record.state is State.ENDED:
        return request
    old = Path(record.setup.origin)
    new = Path(request.folder or record.setup.folder)
    if request.notebook and moved(request.notebook, old, Path(record.setup.folder)) != record.notebook:
        return request  # the notebook itself was renamed
    notebook = moved(record.notebook, Path(record.setup.folder), new) if record.folder_is_missing else record.notebook
    return replace(request, key=notebook, notebook=notebook)


async def _by_folder(hub: Hub, request: AttachRequest) -> Lifecycle | None:
    """For a request whose key no session has: the one that `--folder` or `--resume` gives a new place."""
    if request.name or not (request.folder or request.resume):
        return None
    folder = Path(os.path.realpath(request.folder or _default_project(request)))
    found: list[Lifecycle] = []
    for record in hub.sessions.records:
        is_ended = record.state is State.ENDED
        if not is_ended and request.key.startswith("run:"):
            continue
        if request.notebook and moved(record.notebook or "", Path(record.setup.folder), folder) != request.notebook:
            continue
        if is_ended and (found or not request.resume):
            break
        lifecycle = hub.sessions.open(record.id).lifecycle
        project = lifecycle.session.folder
        if is_ended:
            await project.follow([folder])
        # With a target it may be a new project, which must not get the box of one whose disk is unplugged.
        is_named = bool(request.folder) and not request.target and not is_ended
        if project.path == folder and not project.is_missing:
            if request.notebook or is_named or record.key == str(folder):
                return lifecycle
        elif project.is_missing and (is_named or await asyncio.to_thread(project.is_like, folder)):
            found.append(lifecycle)
    if len(found) > 1:
        names = some(one.session.record.name for one in found)
        raise UsageError(f"The folders of several sessions are missing: {names}. Choose one with --name.")
    return next(iter(found), None)


def _choose_folder(request: AttachRequest, session: Session) -> str:
    """For a session that goes on, and a request that names none."""
    record = session.record
    project = session.folder
    default = _default_project(request)
    is_inside = Path(request.default_folder).is_relative_to(project.path)
    is_elsewhere = (record.key != request.key or record.notebook_has_left) and request.notebook is not None
    if not project.is_missing:
        stays = not is_elsewhere or (is_inside and (record.notebook_has_left or project.path.is_relative_to(default)))
        return record.setup.folder if stays else str(default)
    # A folder that was not named may be any, so it gets no box's files.
    has_files = record.rescue or session.boxes()
    is_there = is_inside and project.path.is_dir()
    if is_elsewhere and request.kernel != record.kernel and (not has_files or project.is_like(default)):
        return str(default)
    if is_there and not has_files:
        return record.setup.folder
    raise NotFound(project.problem or "")
