"""The lines of sh that start, reach and end the agent in a box's folder."""

from __future__ import annotations

import msgspec

from ..model.box_files import AGENT_LOCK, UNLINK_SCRIPT
from ..model.errors import GpuextError
from ..model.guard import SharerList
from ..protocol import BULK_SOCKET, EXIT_GONE
from .shell import Shell, quote_path, sh
from .transport import Transport

_AGENT = "../env/bin/python -m jupyter_gpuext.agent"
#: In the state folder.
START_AGENT = f"{_AGENT} start"


def connect_command(root: str) -> str:
    """Joins its standard input and output to the agent, which it starts if need be."""
    return sh(f"cd {quote_path(root + '/state')} || exit {EXIT_GONE}; exec {_AGENT} connect")


def job_command(root: str) -> str:
    """For sh: become the agent."""
    return f"cd {quote_path(root + '/state')} && exec {_AGENT} job"


def bulk_command(root: str) -> str:
    """A further channel to the running agent. It loads none of our package, so that it starts at once."""
    pipe = f"../env/bin/python -I -S ../code/jupyter_gpuext/agent/pipe.py {BULK_SOCKET}"
    return sh(f"cd {quote_path(root + '/state')} && exec {pipe}")


async def vacate(transport: Transport, root: str, *, keep_disk: bool) -> None:
    """End our processes on a borrowed machine, and remove our folder unless it is kept."""
    state = quote_path(root + "/state")
    stop = f"if [ -f {state}/{AGENT_LOCK} ]; then (cd {state} && {_AGENT} stop); fi"
    if keep_disk:
        script = f"{stop} && {_unlink(root)}"
        await Shell(transport, "/").must(script, to="end our processes", otherwise="Log in and look at that folder.")
    else:
        await remove_root(transport, root, first=stop)


async def set_sharers(transport: Transport, root: str, sharers: SharerList) -> None:
    """`root` is that of the session for which the machine was got."""
    # No verb of the agent's: an earlier release takes any that it does not know for `stop`.
    await Shell(transport, f"{root}/state").must(
        f"umask 077 && {_AGENT}.shutdown.sharing",
        msgspec.json.encode(sharers),
        to="share the box",
        otherwise="Try again.",
    )


async def remove_root(transport: Transport, root: str, first: str = "true") -> None:
    if not root.rpartition("/")[2].startswith("gpuext-"):
        raise GpuextError(f"Refusing to remove {root}, which is not a folder of ours. Remove it yourself.")
    script = f"{first}; {_unlink(root)}; rm -rf {quote_path(root)}"
    await Shell(transport, "/").must(script, to=f"remove {root}", otherwise="Log in and look at that folder.")


def _unlink(root: str) -> str:
    return f"{{ sh {quote_path(f'{root}/state/{UNLINK_SCRIPT}')} 2>/dev/null || true; }}"
