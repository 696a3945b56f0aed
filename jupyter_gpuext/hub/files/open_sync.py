"""Opens the engine that syncs a session's folder with a box."""

from __future__ import annotations

from collections.abc import Iterable
from pathlib import Path

from ...home import Home
from ...link.agent_link import AgentLink
from ...model.errors import UsageError
from ...protocol.messages import Caller
from ...sync.disk.ignore import IgnoreFile, literal
from ...sync.engine import SyncEngine
from ...sync.rounds.runner import Rounds
from ...sync.rounds.state import SyncState
from ...sync.service import TreeService
from ...sync.tree import Tree
from ...sync.write.trash import Trash
from ...system import private_dir
from ..state.context import SessionContext
from ..state.records import BoxRecord
from .folder_check import FolderCheck
from .last_sync import DatedAgreed
from .rescue import SETTINGS_FILES, against_last_sync


def sync_state(session: SessionContext, box: BoxRecord) -> Path:
    """Each worker of a group is synced with the laptop by itself."""
    return session.dir / "workers" / box.id if box.rank else session.dir


def open_sync(
    session: SessionContext, box: BoxRecord, folder_id: str, link: AgentLink, folder_check: FolderCheck
) -> SyncEngine:
    record = session.record
    box_id = box.id
    state = private_dir(sync_state(session, box))
    folder = folder_check.project.path
    notebooks = folder_check.project.open_notebooks
    box_call: Caller = link.call
    agreed = DatedAgreed(state, f"{record.setup.origin} {box_id} {folder_id}")
    left_out = left_out_of(folder, session.home, session.settings.data)
    if rescue := folder_check.rescue:  # the project's agreed state stays as it is, for when it comes back
        folder = rescue
        notebooks = list
        left_out = [*left_out, *SETTINGS_FILES]
        projects_state = state
        state = private_dir(state / "rescue")
        agreed = DatedAgreed(state, f"{rescue} {box_id} {folder_id}")
        box_call = against_last_sync(link.call, projects_state, rescue, agreed, takes_all=folder_check.rescues_all)

    def on_conflict(path: str, copy: str, is_the_laptops: bool) -> None:
        if is_the_laptops:
            outcome = f"The box's is in use and keeps its name, and yours is now {copy}."
        else:
            outcome = f"Yours is unchanged, and the box's is now {copy}."
        session.report.warn(f"{path} changed on both sides. {outcome}")

    trash = Trash(session.home.trash / record.name, folder)
    local = TreeService(Tree(folder, box_id if box.rank else record.id, state / "digests", trash))
    shared = SyncState(agreed, link.window)
    calls = (folder_check.to_laptop(local), box_call, folder_check.counting(link.bulk_call))
    rounds = Rounds(calls, shared, IgnoreFile(folder, left_out), box_id, notebooks, on_conflict)
    return SyncEngine(local, rounds, shared)


def left_out_of(folder: Path, home: Home, fetched: Iterable[str]) -> list[str]:
    """What the box fetches itself, and our state, which holds the hub's token and the local boxes."""
    if folder == home.state:
        raise UsageError(f"{folder} is GPUEXT_HOME, where our own state lives. Choose another with --folder.")
    paths = (home.state, home.config_file)
    own = [path.relative_to(folder).as_posix() for path in paths if path.is_relative_to(folder)]
    return [literal(path) for path in (*own, *fetched)]
