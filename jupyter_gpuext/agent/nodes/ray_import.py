"""In the kernel: `import ray` waits until the cluster has every node, so that `ray.init()` sees them all."""

from __future__ import annotations

import functools
import importlib.machinery
import sys
from concurrent.futures import ThreadPoolExecutor

from ...model.errors import GpuextError
from ...model.roster import Member, Roster
from ..layout import Layout
from . import calls


class RayImportHook:
    """An import hook that starts Ray on every node. It comes after the hook that installs packages."""

    def __init__(self, layout: Layout) -> None:
        self._layout = layout

    def install(self) -> None:
        sys.meta_path.insert(sys.meta_path.index(importlib.machinery.PathFinder), self)

    def find_spec(self, name: str, path: object = None, target: object = None) -> None:
        if name != "ray" or not (roster := calls.stored_roster(self._layout.state)):
            return
        if not importlib.machinery.PathFinder.find_spec(name):
            return
        pool = ThreadPoolExecutor(len(roster.members))
        problems = pool.map(functools.partial(_start, roster), roster.members)
        pool.shutdown(wait=False)  # an interrupt need not wait for them
        # The import goes on all the same, since a checkpoint's variables may hang on it.
        problem = next(filter(None, problems), None)
        if problem:
            print(f"{problem} `%gpu sleep` gets new nodes.", file=sys.stderr)


def _start(roster: Roster, member: Member) -> str | None:
    try:
        problem = calls.ask(roster, member, "ray")["problem"]
    except GpuextError:
        problem = "the node does not answer"
    return problem and f"Ray did not start on {member.box}: {problem}."
