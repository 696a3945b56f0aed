"""A session's folder on the laptop: whether it may be synced, and the engine that does it."""

from __future__ import annotations

import asyncio
import os
from collections.abc import Iterable
from pathlib import Path

from ..home import Home
from ..model.errors import UsageError
from ..model.text import counted, printable, some
from ..model.units import format_bytes
from ..sync.agreed import Agreed
from ..sync.courier import Shared
from ..sync.engine import SyncEngine
from ..sync.ignore import IGNORE_FILE, IgnoreFile, literal
from ..sync.rounds import Rounds
from ..sync.service import TreeService
from ..sync.survey import survey
from ..sync.trash import Trash
from ..sync.tree import Tree
from ..system import private_dir
from .agent_link import AgentLink
from .records import BoxRecord
from .session import Session

CONSENT_BYTES = 2_000_000_000
CONSENT_PATHS = 200_000


def check_folder(text: str, users_home: Path) -> Path:
    folder = Path(text)
    if not folder.is_absolute() or not os.path.isdir(folder):  # which takes a name that is too long for a no
        raise UsageError(f"There is no folder {text}. Create it, or choose another with --folder.")
    folder, users_home = folder.resolve(), Path(os.path.realpath(users_home))
    if users_home.is_relative_to(folder) or folder == folder.parent:
        what = "is" if folder == users_home else "holds"
        raise UsageError(
            f"{folder} {what} your home directory, which is too much to copy to a box. "
            "Move the notebook into a folder of its own, or name one with --folder."
        )
    return folder


async def large_upload(folder: Path, home: Home, fetched: Iterable[str] = ()) -> str | None:
    """Describes the folder, if its first upload needs consent."""
    sizes, counts = await asyncio.to_thread(
        survey, folder, IgnoreFile(folder, _left_out(folder, home, fetched)).rules()
    )
    if sizes.total() > CONSENT_BYTES:
        parts = {name: format_bytes(size) for name, size in sizes.most_common(3)}
    elif counts.total() > CONSENT_PATHS:
        parts = {name: counted(count, "file") for name, count in counts.most_common(3)}
    else:
        return None
    largest = some((f"{name} ({amount})" for name, amount in parts.items()), 3)
    return printable(
        f"{folder} holds {format_bytes(sizes.total())} in {counted(counts.total(), 'file')}, most of it in {largest}. "
        f"A line such as `{literal(next(iter(parts)))}` in {IGNORE_FILE} leaves a part out."
    )


def sync_state(session: Session, box: BoxRecord) -> Path:
    """Each worker of a group is synced with the laptop by itself."""
    return session.dir / "workers" / box.id if box.rank else session.dir


def open_sync(session: Session, box: BoxRecord, folder_id: str, link: AgentLink) -> SyncEngine:
    record, box_id, state = session.record, box.id, private_dir(sync_state(session, box))
    folder = Path(record.setup.folder)

    def on_conflict(path: str, copy: str) -> None:
        session.report.warn(f"{path} changed on both sides. Yours is unchanged, and the box's is now {copy}.")

    ignore_file = IgnoreFile(folder, _left_out(folder, session.home, session.settings.data))
    trash = Trash(session.home.trash / record.name, folder)
    local = TreeService(Tree(folder, box_id if box.rank else record.id, state / "digests", trash))
    shared = Shared(Agreed(state / "agreed.sqlite", f"{folder} {box_id} {folder_id}"), link.window)
    calls = (local.call, link.call, link.bulk_call)
    rounds = Rounds(calls, shared, ignore_file, box_id, lambda: _open_notebooks(session), on_conflict)
    return SyncEngine(local, rounds, shared)


def _open_notebooks(session: Session) -> list[str]:
    """Its own, and those of the other sessions that share the folder."""
    folder = Path(session.record.setup.folder)
    notebooks = map(Path, filter(None, [session.record.notebook, *session.ledger.open_notebooks()]))
    return [notebook.relative_to(folder).as_posix() for notebook in notebooks if notebook.is_relative_to(folder)]


def _left_out(folder: Path, home: Home, fetched: Iterable[str]) -> list[str]:
    """What the box fetches itself, and our state, which holds the hub's token and the local boxes."""
    if folder == home.state:
        raise UsageError(f"{folder} is GPUEXT_HOME, where our own state lives. Choose another with --folder.")
    paths = (home.state, home.config_file)
    own = [path.relative_to(folder).as_posix() for path in paths if path.is_relative_to(folder)]
    return [literal(path) for path in (*own, *fetched)]
