"""The editor's debugger, whose requests and events are those of the Debug Adapter Protocol."""

from __future__ import annotations

import re
import zlib

from .jupyter import Json
from .messages import HubNote

REQUEST = "debug_request"
EVENT = "debug_event"
#: In a cell's metadata: the editor's debugger is on.
DEBUGGED_KEY = "gpuext_debugged"
#: The agent's own request to the kernel, to read the `DebugSetup` again.
READ_SETUP = "gpuextReadSetup"
#: An editor sends these without the user's doing.
UNASKED = ("inspectVariables", "modules")
#: These run the user's code.
EVALUATING = ("evaluate", "setVariable", "setExpression", "copyToGlobals")
_CELL_FILE = re.compile(r"[/\\]ipykernel_[0-9]+[/\\]([0-9]+)\.py\Z")
_CELL_NAME = re.compile(r"<ipython-cell-([0-9]+)>")


class DebugSetup(HubNote, tag="debug_setup"):
    """All that the editor has set. Each replaces the one before, and the hub gives the last to every box."""

    is_on: bool = False
    just_my_code: bool = True
    #: By a file's path on the laptop, or by `cell_name`. A cell's lines count from its first that is not blank.
    breakpoints: dict[str, list[Json]] = {}
    #: The arguments of the requests that set other kinds of breakpoint, by command.
    other_breakpoints: dict[str, Json] = {}


def cell_name(digest: str) -> str:
    """The same in every kernel. debugpy takes such a name for the user's code, and looks for no file."""
    return f"<ipython-cell-{digest}>"


def digest_in_name(name: str) -> str | None:
    match = _CELL_NAME.fullmatch(name)
    return match and match[1]


def digest_in_file(path: str) -> str | None:
    """ipykernel names a cell's code by a digest of its text, in a folder that differs from process to process."""
    match = _CELL_FILE.search(path)
    return match and match[1]


def source_reference(path: str) -> int:
    """With one, which is above 0, the editor asks for a file's text and does not open its path."""
    return zlib.crc32(path.encode(errors="backslashreplace")) >> 1 or 1


def blank_lines_before(text: str) -> int:
    lines = text.splitlines()
    return next((index for index, line in enumerate(lines) if line.strip()), 0)


def response(request: Json, body: Json | None = None) -> Json:
    about = {"seq": 0, "type": "response", "request_seq": request.get("seq"), "command": request.get("command")}
    return {**about, "success": True, "body": body or {}}


def refusal(request: Json, why: str) -> Json:
    """Editors read these lists without a look at `success`."""
    empty: Json = {name: [] for name in ("breakpoints", "modules", "scopes", "stackFrames", "threads", "variables")}
    return {**response(request, empty), "success": False, "message": why}


def event(name: str, body: Json | None = None) -> Json:
    return {"seq": 0, "type": "event", "event": name, "body": body or {}}


def continued(stop: Json) -> Json:
    """What undoes that `stopped` event."""
    return event("continued", {"threadId": stop["body"]["threadId"], "allThreadsContinued": True})
