"""`attach --with`: whose box a session shares, and what it takes over from that session."""

from __future__ import annotations

import secrets
from dataclasses import replace
from pathlib import Path

from ...model.api import AttachRequest
from ...model.errors import Refused, UsageError
from ...model.states import State
from ...model.targets import parse_target
from ...model.text import some
from ...settings import (
    FOLDER_FILE,
    LIMITS,
    OF_BOX,
    REPLACE_AWAY,
    SETTINGS,
    Settings,
    away_in_force,
    read_file,
    strictest,
)
from ..core import Hub
from ..session.session import Session
from ..state.records import Setup
from .boxes_up import WITH, has_gpus

#: Where the project is the same, it is set up alike.
_OF_PROJECT = ("setup", "data", "include")


def with_offered_session(request: AttachRequest) -> AttachRequest:
    """A front end passes on the id of whichever row the user chose."""
    if not (request.offer or "").strip().startswith(WITH):
        return request
    return replace(request, with_session=(request.offer or "").strip().removeprefix(WITH), offer=None)


def session_to_share(hub: Hub, request: AttachRequest, own: Session | None) -> Session | None:
    if request.with_session is None:
        return None
    record = hub.sessions.named(request.with_session)
    others = [one for one in hub.ledger.sharing_with(record) if one.state is not State.ENDED]
    if record.state is State.ENDED and not others:
        raise Refused(f"The session {record.name} has ended, so it has no box to share. Leave out --with.")
    if own and own.record.id == record.id:
        raise UsageError(f"{record.name} is this very session. Name another, or from a terminal add a new --name.")
    if request.offer:
        raise UsageError("--offer rents a box, and --with shares one. Give one of them.")
    if int(request.options.get("nodes", 1)) > 1 or int(record.setup.settings.get("nodes", 1)) > 1:
        raise UsageError("The boxes of --nodes cannot be shared. Leave out --with or --nodes.")
    other = hub.sessions.open(others[0].id if record.state is State.ENDED else record.id).session
    _check_target(request, other)
    return other


def request_on_box_of(hub: Hub, request: AttachRequest, other: Session) -> AttachRequest:
    """Whichever session wakes first gets the box for all, so each has the same target and keys."""
    keys = hub.fleet.environs.of(other.record.id) | request.provider_environ
    return replace(request, target=other.record.setup.target, provider_environ=keys)


def take_over_settings(setup: Setup, request: AttachRequest, other: Session, own: Session | None) -> list[str]:
    """Returns warnings. A limit that was not given is the other's, and follows it until it is set here."""
    theirs = other.record.setup
    before = own.record.setup if own and own.state is not State.ENDED else None
    away = away_in_force(theirs.settings)
    limits = {name: theirs.settings[name] for name in LIMITS if name in theirs.settings}
    if away is None and "away" in setup.settings:
        limits.setdefault("away", "off")
    given = {*request.options, *(before.chosen_limits & before.flags.keys() if before else ())}
    given |= {name for name in limits if _is_stricter(name, setup, theirs) and theirs.folder != setup.folder}
    by_default = set(LIMITS).difference(REPLACE_AWAY, setup.settings)
    setup.inherited = [name for name in LIMITS if name not in given and (name in limits or name in by_default)]
    taken = {name: limits[name] for name in setup.inherited if name in limits}
    if theirs.folder == setup.folder:
        taken |= {name: theirs.settings[name] for name in _OF_PROJECT if name in theirs.settings.keys() - given}
    asked = Settings(**request.options)
    ignored = [
        "--" + name.replace("_", "-")
        for name in OF_BOX
        if name in request.options and getattr(asked, name) != getattr(other.settings, name)
    ]
    taken |= {name: theirs.settings[name] for name in OF_BOX if name in theirs.settings}
    for values in (setup.settings, setup.flags):
        for name in OF_BOX:
            values.pop(name, None)
        values.update(taken)
    if "max_price" in setup.inherited and "max_price" not in theirs.flags:  # as a flag it would lift a wake's cap
        setup.flags.pop("max_price", None)
    if "keep_disk" not in theirs.flags:
        setup.flags.pop("keep_disk", None)
    setup.consented = list(dict.fromkeys([*setup.consented, *theirs.consented]))
    return [f"The box is that of {other.record.name}, so this does not apply: {some(ignored)}."] * bool(ignored)


def with_limits_of(setup: Setup, member: Session, own: Session | None) -> Setup:
    """`setup` as it will hold in the group of `member`."""
    others = (one for one in (member.record, *member.sharers) if not own or one.id != own.record.id)
    return replace(setup, settings=strictest(setup.settings, [one.setup.settings for one in others]))


def awake_in_group(hub: Hub, member: Session) -> Session | None:
    group = [member, *hub.sessions.open(member.record.id).lifecycle.sharing.others]
    return next((one for one in group if one.lease and one.lease.is_sound), None)


def begin_sharing(other: Session) -> str:
    """Returns the name of its group."""
    if not other.record.share:
        other.record.join_group(secrets.token_hex(6), other.ledger.spans.next_id)
        other.save()
    return other.record.share


def group_kept_by(session: Session | None, setup: Setup, request: AttachRequest) -> str:
    """Without `--with`, a session stays with the others for as long as it asks for no other box."""
    if not session or session.state is State.ENDED or not session.record.share:
        return ""
    before = session.record.setup
    is_same_box = before.target == setup.target and all(
        before.settings.get(name) == setup.settings.get(name) for name in ("image", "volume", "nodes", "remote_dir")
    )
    offer = session.lease.box.record.offer.id if session.lease else None
    if not is_same_box or (request.offer and request.offer.strip().lower() != offer):
        return ""
    setup.inherited = [name for name in before.inherited if name not in request.options]
    return session.record.share


def _is_stricter(name: str, setup: Setup, theirs: Setup) -> bool:
    """Whether the project's own file sets a lower limit."""
    ours, other = (SETTINGS[name].parse(one.settings.get(name, "off")) for one in (setup, theirs))
    return ours is not None and (other is None or ours < other) and name in read_file(Path(setup.folder, FOLDER_FILE))


def _check_target(request: AttachRequest, other: Session) -> None:
    if not request.target:
        return
    target = parse_target(request.target)
    theirs = other.record.setup.target
    offer = other.lease.box.record.offer if other.lease else None
    if str(target) != theirs and not (target.wish and offer and has_gpus(offer, target.wish)):
        raise UsageError(f"{other.record.name} runs on {theirs}, not on {target}. Leave out the target, or --with.")
