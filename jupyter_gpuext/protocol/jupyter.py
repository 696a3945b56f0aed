"""What we need to know of Jupyter's own messages, which pass through the hub unread."""

from __future__ import annotations

import re
import zlib
from typing import Any

from ..model.api import EXEC

COMM_TYPES = ("comm_open", "comm_msg", "comm_close")
#: What the box's kernel publishes when it has handled one of those.
COMM_HANDLED = "gpuext_comm_handled"
#: In a request's metadata: the execution count that the cell is to have.
COUNT_KEY = "gpuext_count"
#: Likewise: the source of each earlier cell, by count.
HISTORY_KEY = "gpuext_history"
#: Likewise, where the code is only a part of a cell: the `source_crc` of the whole.
SOURCE_KEY = "gpuext_source"
#: Likewise: the laptop's paths that the editor has put into `__file__` and its kin, by name.
FILES_KEY = "gpuext_files"
#: And from the editor, its id of the cell.
CELL_ID_KEY = "cellId"
#: The parts of a Jupyter message in a record's body. Any binary buffers follow.
HEADER, PARENT, METADATA, CONTENT = range(4)
_SETUP = re.compile(r"\A\s*%%gpu[ \t]+setup[ \t]*(?:#.*)?(?=\r?\n|\Z)")
_TORCHRUN = re.compile(r"\A\s*%%gpu[ \t]+torchrun(?!\S)")

#: One part of a Jupyter message.
Json = dict[str, Any]


def source_crc(source: str) -> int:
    """What an editor compares to tell whether a cell was edited since it ran. It counts in UTF-16."""
    return zlib.crc32(source.encode("utf-16-le", "surrogatepass"))


def setup_body(code: str) -> str | None:
    """What follows `%%gpu setup`, if the cell starts with it."""
    match = _SETUP.match(code)
    return code[match.end() :].lstrip("\r\n") if match else None


def is_cell_magic_of_box(code: str) -> bool:
    return bool(_SETUP.match(code) or _TORCHRUN.match(code))


def is_by_user(content: Json) -> bool:
    """Whether a person asked for this execution, as opposed to a variable viewer or another helper of the editor."""
    return not content.get("silent", False) and bool(content.get("store_history", True))


def is_exec(request_id: str | None) -> bool:
    return request_id is not None and request_id.startswith(EXEC)


def stops_on_error(content: Json) -> bool:
    """Whether a failure of this execution calls off the cells behind it."""
    return bool(content.get("stop_on_error", True))


def error_reply(name: str, message: str) -> Json:
    return {"status": "error", "ename": name, "evalue": message, "traceback": [message]}
