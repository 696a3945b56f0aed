"""Keeps the widgets on the page tied to whichever kernel has them now."""

from __future__ import annotations

import contextlib
import json
from collections.abc import Sequence

from ..checkpoint.widgets import TARGET, on_page
from ..protocol.frames import Buffer
from ..protocol.jupyter import CONTENT, HEADER
from ..protocol.records import Output
from .kernel_internals import KernelInternals


class BoxComms:
    """The comms that the session's boxes have opened."""

    def __init__(self, kernel: KernelInternals) -> None:
        self._kernel = kernel
        self._ids: set[str] = set()
        self.were_used = False

    def __contains__(self, comm_id: object) -> bool:
        return comm_id in self._ids

    def forget_page(self) -> None:
        """It was reloaded while no box could tell it of the widgets."""
        on_page.clear()

    def for_the_page(self, output: Output) -> Sequence[Buffer]:
        """Each box opens a widget under its old id. If the page has it, a second one would orphan the views."""
        self.were_used = True
        parts: list[Buffer] = [*output.parts()]
        if output.type == "comm_msg":
            return parts
        with contextlib.suppress(ValueError, LookupError, TypeError):  # a box may send anything
            content = json.loads(bytes(parts[CONTENT]))
            comm_id = content["comm_id"]
            if output.type == "comm_close":
                self._ids.discard(comm_id)
                on_page.discard(comm_id)
            elif content["target_name"] == TARGET:
                if comm_id in on_page or self._kernel.owns_comm(comm_id):
                    update = {"comm_id": comm_id, "data": {**content["data"], "method": "update"}}
                    parts[HEADER] = json.dumps({**json.loads(bytes(parts[HEADER])), "msg_type": "comm_msg"}).encode()
                    parts[CONTENT] = json.dumps(update).encode()
                self._ids.add(comm_id)
                on_page.add(comm_id)
        return parts
