"""Checks a `run` before anything is rented, and chooses how it is carried out."""

from __future__ import annotations

import os
import re
from argparse import Namespace
from pathlib import Path

from ...model.errors import Refused, UsageError
from ...model.parameters import combinations
from ...model.targets import parse_via
from ...project import project_of
from ...settings import FILTERS, LIMITS, SAVING, resolve
from .. import grammar
from ..verbs import Report, Verbs, absolute
from .pipes import outliving_readers
from .single import run_once
from .source import Source
from .sweep import boxes_wanted, run_sweep

_ALWAYS_TAKEN = (*LIMITS, *FILTERS, *SAVING, "store", "include")


def run(verbs: Verbs, args: Namespace) -> Report:
    _check_via(args)
    runs = combinations(args.parameters, args.sweep)
    boxes = boxes_wanted(args)
    source = Source.read(Path(os.path.expanduser(args.file)).resolve(), args.arguments)
    path = source.path
    source.check_parameters(runs[0])
    _take_notebooks_own_attach(source, args)
    project = Path(absolute(args.folder)).resolve() if args.folder else project_of(path.parent, Path.home(), str(path))
    if args.folder and not path.is_relative_to(project):
        raise UsageError(f"{path} is not inside {project}. Give a --folder that holds it.")
    settings = resolve(verbs.client.home.config_file, project, args.options)[0]
    if not (args.target or args.offer or args.resume or args.with_session or settings.get("gpu")):
        raise UsageError("Say where to run it: `--gpu A100`, `--gpu local`, or `--gpu ssh://host`.")
    with outliving_readers() as has_lost_reader:
        if args.sweep:
            return run_sweep(verbs, args, source, project, settings, runs, boxes)
        _refuse_to_resume_open_notebook(verbs, args, path)
        return run_once(verbs, args, source, runs[0], has_lost_reader)


def _check_via(args: Namespace) -> None:
    if args.via is not None:
        parse_via(args.via)
        if not args.detach:
            raise UsageError("--via is for a run that goes on without the laptop. Add --detach.")
        if args.with_session:
            raise UsageError("The host of --via cannot reach the box that --with names. Leave one out.")
    elif args.via_python:
        raise UsageError("--via-python is for the host of --via. Add that, or name the box's Python with --env.")


def _refuse_to_resume_open_notebook(verbs: Verbs, args: Namespace, path: Path) -> None:
    """The run would get none of that session's variables, which is not what --resume asks for."""
    if args.resume and not args.name:
        for info in verbs.client.sessions(key=str(path)):
            if info.state != "ended":
                raise Refused(
                    f"{path.name} has the session {info.name}, which `run` leaves alone. End it with `down` first, "
                    f"or share its box with --with {info.name} in the place of --resume."
                )


def _take_notebooks_own_attach(source: Source, args: Namespace) -> None:
    """Its flags hold under the command line's. Its target, and how to reach it, only if none was given."""
    line = source.own_attach
    if not line or re.search("[${]", line):  # variables have no values yet
        return
    folder = source.path.parent
    own = grammar.parse(grammar.split(line), in_notebook=True, relative_to=folder)
    has_place = args.target or args.with_session
    taken = {name: text for name, text in own.options.items() if name in _ALWAYS_TAKEN or not has_place}
    if not has_place and not args.offer:
        args.target = own.target
        args.offer = own.offer
        args.with_session = None if args.via else own.with_session
    args.options = taken | args.options
    args.yes = args.yes or own.yes
    args.folder = args.folder or (own.folder and str(folder / os.path.expanduser(own.folder)))
