"""One run, in a session of its own, which ends with it."""

from __future__ import annotations

import contextlib
import itertools
import json
import os
import secrets
import sys
from argparse import Namespace
from collections.abc import Callable, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

import nbformat

from ...client import HubClient
from ...model import api
from ...model.errors import GpuextError, Refused, UsageError
from ...model.via import ViaRequest
from ..verbs import Report, Verbs
from .claims import Claim, Claims
from .source import Source, without_laptop


def run_once(
    verbs: Verbs, args: Namespace, source: Source, parameters: Mapping[str, str], has_lost_reader: Callable[[], bool]
) -> Report:
    path = source.path
    notebook = source.with_parameters(parameters)
    if args.detach:
        notebook = without_laptop(notebook, "--detach")
    with Claims(verbs.client) as claims:
        with claims.choosing() as held:
            output = _output_path(source, args, {one for claim in held for one in claim.outputs})
            claim = claims.add(Claim([str(output)] if output else []))
        key = claims.own_key(f"run:{path}:{args.name or ''}", takes_over=args.resume or args.fresh)
        request = replace(verbs.attach_request(args, key, str(path.parent)), notebook=str(path))
        if not args.detach:
            return _run_attached(verbs, args, request, source, notebook, output, has_lost_reader)
        assert output
        attached, started = start_detached(
            verbs, args, request, lambda info: notebook, output, lambda session: claims.note_session(claim, session)
        )
    if not (session := attached.session):
        return verbs.report(attached)
    data = {"ok": True, "output": str(output), "session": started.session, "worst_case_usd": attached.worst_case_usd}
    worst_case = attached.notes[-1:] if session.rents else []
    goes_on = f"{started.message} Its output will be in {output}."
    return Report(data, "\n".join([attached.summary, *about_the_folder(attached), goes_on, *worst_case]))


def start_detached(
    verbs: Verbs,
    args: Namespace,
    request: api.AttachRequest,
    notebook_for: Callable[[api.SessionInfo | None], Any],
    output: Path,
    on_session: Callable[[str], None],
) -> tuple[api.Outcome, api.Outcome]:
    """Returns the outcomes of the attach and of the start. With `--via`, the notebook precedes the session."""
    if args.via:
        text = json.dumps(notebook_for(None))
        attached = verbs.hand_over(ViaRequest(request, args.via, text, str(output), args.via_python, args.yes))
    else:
        attached = verbs.send_attach(request)
    if not (session := attached.session):
        return attached, attached
    if args.via:
        on_session(session.id)
        return attached, attached
    try:
        on_session(session.id)
        run = api.RunRequest(notebook=json.dumps(notebook_for(session)), output=str(output))
        return attached, verbs.act(args, "run", run, session.id)
    except BaseException:
        verbs.act(args, "down", api.Action(interrupt=True), session.id)
        raise


def about_the_folder(attached: api.Outcome) -> list[str]:
    return [note for note in attached.notes if attached.session and f" {attached.session.folder}:" in note]


def _run_attached(
    verbs: Verbs,
    args: Namespace,
    request: api.AttachRequest,
    source: Source,
    notebook: Any,
    output: Path | None,
    has_lost_reader: Callable[[], bool],
) -> Report:
    from .attached import Runner  # it imports much

    relay = secrets.token_hex(8)
    attached = verbs.send_attach(replace(request, relay=relay))
    if not (session := attached.session):
        return verbs.report(attached)
    failure = None
    try:
        if not args.json:
            verbs.front.say("\n".join([attached.summary, *about_the_folder(attached)]))
        runner = Runner(source, notebook, verbs.front, sys.stderr if args.json else sys.stdout, has_lost_reader)
        try:
            failure = runner.run_all(session, request.key, relay)
        finally:
            if output:
                output = _followed(output, session, verbs.client)
                _write(notebook, output)
    finally:
        ended = verbs.act(args, "down", api.Action(interrupt=True), session.id)
    unreleased = verbs.report(ended, must_release=True).failure
    released = "" if unreleased or session.shared_with else ", and the box is released"
    text = f"{'Stopped' if failure else 'Finished'}. The files are home{released}."
    failure = unreleased or failure
    data = {"ok": failure is None, "output": output and str(output), "session": ended.session}
    return Report(data, text + (f" The executed notebook is {output}." if output else ""), failure)


def _output_path(source: Source, args: Namespace, taken: set[str]) -> Path | None:
    path = source.path
    if args.output:
        output = Path(os.path.expanduser(args.output)).resolve()
        if str(output) in taken:
            raise Refused(f"Another run is going to write {output}. Give -o another file, or wait for that run.")
    elif source.is_script and not args.detach:
        return None
    else:
        kind = "txt" if source.is_script else "ipynb"
        numbers = itertools.chain([""], (f".{number}" for number in itertools.count(2)))
        choices = (path.with_suffix(f"{number}.out.{kind}") for number in numbers)
        output = next(one for one in choices if str(one) not in taken)
    if output.is_dir() or not os.access(output.parent, os.W_OK) or output.suffix == ".py":
        raise UsageError(f"Cannot write a notebook to {output}. Give -o a .ipynb file in a folder that exists.")
    return output


def _followed(output: Path, before: api.SessionInfo, client: HubClient) -> Path:
    """The folder may have moved during the run."""
    with contextlib.suppress(GpuextError, ValueError):
        return Path(client.session(before.id).folder) / output.relative_to(before.folder)
    return output


def _write(notebook: Any, output: Path) -> None:
    staged = output.with_name(f".gpuext-{output.name}")
    try:
        nbformat.write(notebook, staged)
        staged.replace(output)
    except OSError as error:
        raise GpuextError(f"Cannot write {output}: {error.strerror}. Choose another place with -o.") from None
