"""One command of the laptop's hub, in the run's folder. Its request is the first line of standard input."""

from __future__ import annotations

import contextlib
import json
import logging
import os
import queue
import sys
import tarfile
import threading
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import TypeVar

import msgspec

from ..client import HubClient
from ..hub.via import archive
from ..hub.via.messages import IS_OVER, MARK, OUTPUT, PROJECT, SESSION, Order, Question, Reply, Snapshot
from ..model import api
from ..model.errors import GpuextError, Refused, Unreachable
from ..retry import retry_blocking
from ..sync.disk.ignore import IgnoreFile
from ..sync.scan.folder_size import walk
from ..system import private_dir, write_atomically
from . import keeper
from .place import Place
from .start import start

T = TypeVar("T")
#: What an ended session needs. The rest is about the host's copy of the project.
_OF_A_SESSION = ("checkpoints", "cells.sqlite*", "log*", "additions.json", "away.json", "last-cell")


def _read(kind: type[T]) -> T:
    return msgspec.json.decode(sys.stdin.buffer.readline(), type=kind)


def _send(reply: Reply) -> None:
    sys.stdout.buffer.write(MARK + msgspec.json.encode(reply) + b"\n")
    sys.stdout.buffer.flush()


def _answer(result: object) -> None:
    _send(Reply(result=msgspec.Raw(msgspec.json.encode(result))))


def _passing_on(client: HubClient) -> Callable[[api.Event], None]:
    """Gives the laptop each event, and the hub its answers. When the laptop hangs up, so does `client`."""
    answers = queue.SimpleQueue[str | None]()

    def listen() -> None:
        with contextlib.suppress(OSError, ValueError):
            for line in sys.stdin.buffer:
                answers.put(json.loads(line))
        client.hang_up()
        answers.put(None)

    def pass_on(event: api.Event) -> None:
        _send(Reply(event))
        if event.type == "prompt" and event.prompt:
            # With a client of its own, so that `hang_up` still means the request that asked.
            HubClient(client.home).answer(event.prompt, answers.get())

    threading.Thread(target=listen, daemon=True).start()
    return pass_on


def _stamps(project: Path) -> Iterator[tuple[str, list[int]]]:
    for prefix, item in walk(project, IgnoreFile(project)):
        if not item.is_dir(follow_symlinks=False):
            info = item.stat(follow_symlinks=False)
            yield prefix + item.name, [info.st_size, info.st_mtime_ns, info.st_ctime_ns]


def _unpack(place: Place) -> None:
    project = private_dir(place.work / _read(str))
    with archive.open_stream(sys.stdin.buffer, writes=False) as stream:
        for member in stream:
            archive.take(stream, member, project / member.name)
    sys.stdin.buffer.read()
    write_atomically(place.stamps, json.dumps(dict(_stamps(project))).encode(), durable=True)


def _results(place: Place, stream: tarfile.TarFile) -> None:
    """The output comes last, so that whoever sees it has the files too."""
    before = json.loads(place.stamps.read_bytes())
    for path, stamp in _stamps(place.project):
        if before.get(path) != stamp:
            archive.add(stream, place.project / path, f"{PROJECT}/{path}")
    for output in place.outputs:
        archive.add(stream, output, OUTPUT)


def _session(place: Place, stream: tarfile.TarFile) -> None:
    last = place.last_snapshot()
    assert last and last.ending and last.ending.record
    folder = place.home.session(last.ending.record.id)
    for top in (path for pattern in _OF_A_SESSION for path in sorted(folder.glob(pattern))):
        for path in filter(Path.is_file, [top, *top.rglob("*")]):
            archive.add(stream, path, f"{SESSION}/{path.relative_to(folder).as_posix()}")


def _look(place: Place, client: HubClient, cap_left: str) -> Snapshot:
    with place.lock(keeper.CONFIGURING):
        if last := place.last_snapshot():
            return last
        if order := place.order():
            place.write_config(order, cap_left)
    is_starting = place.is_locked(keeper.STARTING)
    keeper.ensure(place)
    info = client.session(order.session) if order else None
    return Snapshot(info, place.spans(), is_starting, bool(place.outputs))


def _ask(place: Place, client: HubClient, question: Question) -> object:
    if not (order := place.order()):
        raise Refused("The run is over.", code=IS_OVER)
    keeper.ensure(place)
    if question.action:
        return client.act(order.session, question.verb, question.action, _passing_on(client))
    if question.verb == "output":
        return client.output(order.session, since=question.since, only_last=question.only_last)
    return client.logs(order.session) if question.verb == "logs" else client.checkpoints(order.session)


def _once_more_if_cut(look: Callable[[], T]) -> T:
    """The keeper may have just stopped the hub."""
    return retry_blocking(look, Unreachable, (0,))


def _carry_out(operation: str, place: Place, client: HubClient) -> None:
    if operation == "keep":
        keeper.keep(place, client)
    elif operation == "unpack":
        _unpack(place)
        _answer(None)
    elif operation == "start":
        _answer(start(place, _read(Order), client, _passing_on(client)))
    elif operation == "look":
        _answer(_once_more_if_cut(partial(_look, place, client, _read(str))))
    elif operation == "ask":
        question = _read(Question)
        ask = partial(_ask, place, client, question)
        _answer(ask() if question.action else _once_more_if_cut(ask))
    else:
        _answer(None)
        with archive.open_stream(sys.stdout.buffer, writes=True) as stream:
            (_results if operation == "results" else _session)(place, stream)


def main() -> int:
    logging.basicConfig(format="%(asctime)s %(message)s")
    place = Place(Path(os.getcwd()))
    place.use_environment(place.order())
    try:
        _carry_out(sys.argv[1], place, HubClient(place.home))
    except (GpuextError, OSError) as error:
        failure = error if isinstance(error, GpuextError) else GpuextError(f"On the host: {error}.")
        _send(Reply(api.Event("error", error=failure.info)))
        return 1
    return 0


status = main()
sys.stdout.flush()
os._exit(status)  # an orderly exit would wait for the thread that reads standard input
