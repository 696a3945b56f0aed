"""`%%gpu torchrun`, in the head's kernel: hand the cell to every node, and show the ranks' lines as they come."""

from __future__ import annotations

import ast
import contextlib
import json
import os
import re
import selectors
import socket
import subprocess
import sys
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from ...checkpoint.pickling.namespace import user_variables
from ...checkpoint.storage.errors import describe
from ...model.errors import GpuextError, UsageError
from ...model.roster import Member, Roster
from ...model.text import last_lines, quoted
from ...resumable import cell_names
from ..cells.kernel_process import cause_of_death
from ..host import usage
from ..layout import Layout
from . import calls, rank_variables

MOST_PER_NODE = 256
#: How long the other nodes have to end their ranks, and send their last lines.
LAST_WORDS_S = 15


class Torchrun:
    """One run of a `%%gpu torchrun` cell."""

    def __init__(self, shell: Any, layout: Layout, environ_changes: Callable[[], Mapping[str, str]]) -> None:
        self._shell = shell
        self._layout = layout
        self._environ_changes = environ_changes

    def run(self, arguments: str, code: str) -> None:
        per_node = _per_node(arguments)
        variables = self._variables_for(code)
        roster = calls.stored_roster(self._layout.state)
        members = roster.members if roster else [Member(self._layout.box_id, "127.0.0.1", 0)]
        with socket.create_server((members[0].address, 0)) as free:
            port = free.getsockname()[1]
        here = Path.cwd()
        order = {
            "code": code,
            "variables_bytes": len(variables),
            "environ": dict(self._environ_changes()),
            "cwd": str(here.relative_to(self._layout.folder) if here.is_relative_to(self._layout.folder) else here),
            "nodes": len(members),
            "per_node": per_node,
            "sharing_cpus": per_node * (len(members) if roster and roster.is_on_one_machine else 1),
            "master": members[0].address,
            "port": port,
        }
        with contextlib.ExitStack() as stack:
            nodes = {stack.enter_context(self._reach(roster, member, stack)): member for member in members}
            for node, (connection, member) in enumerate(nodes.items()):
                try:
                    connection.sendall(calls.line({**order, "node": node, "address": member.address}))
                    connection.sendall(variables)
                except OSError as error:
                    raise calls.lost(member, error.strerror or "it hung up") from None
            _Watch(nodes).until_all_end()

    def _variables_for(self, code: str) -> bytes:
        try:
            ast.parse(code)
        except (SyntaxError, ValueError) as error:
            place = f" in line {error.lineno + 1}" if isinstance(error, SyntaxError) and error.lineno else ""
            raise UsageError(
                f"The cell is not plain Python{place}: {getattr(error, 'msg', error)}. "
                "It runs as a script, so put any % or ! line in another cell."
            ) from None

        def left_out(name: str, error: Exception) -> None:
            print(f"The ranks do not get {name} ({describe(error)}). Make it in this cell.", file=sys.stderr)

        wanted = cell_names.reads(code)
        return rank_variables.pack(
            {name: one for name, one in user_variables(self._shell).items() if name in wanted}, left_out
        )

    def _reach(self, roster: Roster | None, member: Member, stack: contextlib.ExitStack) -> socket.socket:
        if roster:
            return calls.call(roster, member, "torchrun")
        ours, theirs = socket.socketpair()
        with theirs:
            argv = [sys.executable, "-m", "jupyter_gpuext.agent.nodes.ranks"]
            end = theirs.fileno()
            stack.callback(subprocess.Popen(argv, stdin=end, stdout=end, cwd="/", start_new_session=True).wait)
        return ours


class _Watch:
    def __init__(self, nodes: dict[socket.socket, Member]) -> None:
        self._running = dict(nodes)
        self._unread = dict.fromkeys(nodes, b"")
        self._failure: GpuextError | None = None

    def until_all_end(self) -> None:
        """The first failure, or an interrupt, ends the ranks on every node."""
        try:
            self._show(lambda: self._failure is not None, None)
        finally:
            for connection in self._running:
                with contextlib.suppress(OSError):
                    connection.shutdown(socket.SHUT_WR)
            self._show(lambda: False, LAST_WORDS_S)
        if self._failure:
            raise self._failure

    def _show(self, is_enough: Callable[[], bool], patience_s: float | None) -> None:
        while self._running and not is_enough():
            with selectors.DefaultSelector() as selector:
                for connection in self._running:
                    selector.register(connection, selectors.EVENT_READ, connection)
                ready = selector.select(patience_s)
                if not ready:
                    return
            for key, _ in ready:
                self._read(key.data)

    def _read(self, connection: socket.socket) -> None:
        member = self._running[connection]
        data = b""
        with contextlib.suppress(OSError):
            data = connection.recv(1 << 20)
        if not data:
            return self._end(connection, calls.lost(member, "it hung up"))
        *lines, self._unread[connection] = (self._unread[connection] + data).split(b"\n")
        for news in map(json.loads, lines):
            if "status" in news:
                return self._end(connection, _failure_in(news, member))
            stream = sys.stdout if news["stream"] == "stdout" else sys.stderr
            stream.write("".join(f"[rank {news['rank']}] {_unlabelled(line)}\n" for line in news["lines"]))
        return None

    def _end(self, connection: socket.socket, failure: GpuextError | None) -> None:
        del self._running[connection]
        self._failure = self._failure or failure


def _unlabelled(line: str) -> str:
    """PyTorch puts a label of its own on a traceback."""
    return re.sub(r"^\[rank\d+\]: ?", "", line)


def _failure_in(verdict: dict[str, Any], member: Member) -> GpuextError | None:
    if not verdict["status"]:
        return None
    if "rank" in verdict:
        cause = cause_of_death(verdict["status"])
        return GpuextError(f"Rank {verdict['rank']} failed: {cause}. The others were ended. Its output is above.")
    if "No module named 'torch'" in verdict["said"]:
        return GpuextError(f"{member.box} has no PyTorch. Run `%pip install torch`, then this cell again.")
    return GpuextError(f"torchrun failed on {member.box}: {last_lines(verdict['said'], 2)}. Try again.")


def _per_node(arguments: str) -> int:
    arguments = arguments.partition("#")[0].strip()
    if not arguments:
        visible = os.environ.get("CUDA_VISIBLE_DEVICES")
        return max(len(usage.gpus()) if visible is None else len(visible.split(",")), 1)
    given = re.fullmatch("--nproc[-_]per[-_]node[ =]+([0-9]{1,3})", arguments)
    if not given or not 0 < int(given[1]) <= MOST_PER_NODE:
        raise UsageError(
            f"`%%gpu torchrun` cannot take {quoted(arguments)}. Its one option is --nproc-per-node N, from 1 to "
            f"{MOST_PER_NODE}; without it, each GPU gets a rank."
        )
    return int(given[1])
