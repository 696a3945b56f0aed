"""The IPython extension that each kernel loads as it starts while any notebook is attached, so it imports little.

Up to the first cell, it looks whether an earlier kernel of this notebook was attached. Only then is the rest loaded.
"""

import os
import sys

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any


def load_ipython_extension(shell: "Any") -> None:
    handlers = getattr(getattr(shell, "kernel", None), "shell_handlers", None)
    if not handlers or "GPUEXT_BOX" in os.environ:
        return
    # VS Code says which notebook it is only in a first request. The sidebar asks for comms to learn where cells run.
    originals = {name: handlers[name] for name in ("execute_request", "comm_info_request")}

    def look(stream: "Any", ident: "Any", message: "Any") -> "Any":
        name = message["header"]["msg_type"]
        content = message["content"]
        if handlers[name] is not look:  # the router is there, and passes this on
            return originals[name](stream, ident, message)
        is_cell = name == "execute_request" and not content.get("silent") and content.get("store_history", True)
        was_attached = _was_attached(shell)
        if is_cell or was_attached:
            handlers.update({one: original for one, original in originals.items() if handlers[one] is look})
        return (handlers if was_attached and _route_cells() else originals)[name](stream, ident, message)

    handlers.update(dict.fromkeys(originals, look))


def _route_cells() -> bool:
    try:
        from .magic import route_cells

        route_cells()
    except Exception as error:  # or the request would never get a reply
        print(f"Cells run on the laptop, though a box may still be up: gpuext did not load ({error}).", file=sys.stderr)
        return False
    return True


def _was_attached(shell: "Any") -> bool:
    try:
        from ..home import Home
        from . import ties

        return bool(ties.find(Home.find(), shell))
    except Exception:  # nothing of ours may break a kernel that does not use us
        return False
