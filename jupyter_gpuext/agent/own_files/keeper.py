"""The box's own files, as the rest of the agent and the hub see them."""

from __future__ import annotations

import asyncio
import contextlib
import time
from collections.abc import AsyncIterator, Callable
from typing import Any, TypeVar

from ...checkpoint.storage.errors import StoreFailed
from ...checkpoint.storage.listing import shown
from ...checkpoint.storage.manifest import Manifest, OwnFiles
from ...link.tasks import Changes, Tasks, uninterrupted, within
from ...model.errors import GpuextError
from ...model.text import printable
from ...protocol import own_files as calls
from ...protocol.from_client import Request
from ...protocol.jupyter import setup_body
from ...protocol.messages import HubCall, Route
from ...protocol.streams import Open
from ...sync.disk.ignore import IgnoreRules
from ...system import file_clock_ns
from ..layout import Layout
from . import credentials
from .collection import Collection
from .package_edits import edited_modules
from .timeline import Doing, Timeline

T = TypeVar("T")

#: Lets a burst of events pass. A look waits longer while a cell runs, and takes at most one part in `PACE` of the time.
SETTLE_S = 0.1
SETTLE_IN_CELL_S = 2
PACE = 20
#: How often to search for changes that send no event, and for the end of a background process.
DEEP_S = 30
JOBS_S = 1
SURVEY_STEP = 300
#: The hub is told of no more.
MOST_LEFT = 20


class Keeper:
    """Follows what cells and shells write, and runs each job on those files in a thread, one at a time."""

    def __init__(self, layout: Layout, rules: Callable[[], IgnoreRules | None], on_change: Callable[[], None]) -> None:
        """`rules` gives the sync's ignore rules, once the hub has sent them."""
        self._layout = layout
        self._rules = rules
        self._on_change = on_change
        self._head: Callable[[], Manifest | None] = lambda: None
        self._timeline = Timeline(layout.box_id)
        self._collection: Collection | None = None
        self._lock = asyncio.Lock()
        self._tasks = Tasks()
        self._has_events = asyncio.Event()
        self._cell: str | None = None
        self._is_setup_cell = False
        self._is_set_up = False
        self._is_loading = False
        self._is_in_place = False
        #: When the first cell ended, of those that may have left a process behind.
        self._cell_ended_ns: int | None = None
        self._credentials: dict[str, bytes] = {}
        self._files: OwnFiles | None = None
        self._version = 0
        self._not_carried: list[str] = []
        self._edited: list[str] = []
        self._elsewhere: list[str] = []
        self._sought_edits_ns = 0
        self._listed_version = 0
        self.changes = Changes()
        self.routes: list[Route[HubCall[Any]]] = [
            calls.BeginSetUp.route(self._begin_set_up),
            calls.PlaceFiles.route(self._place),
            calls.EndSetUp.route(self._end_set_up),
            calls.WatchWorker.route(self._watch_worker),
            calls.GetCredentials.route(self._get_credentials),
            calls.Park.route(lambda _: self.park()),
        ]

    @property
    def version(self) -> int:
        return self._collection.finder.version if self._collection else 0

    @property
    def is_unsaved(self) -> bool:
        """Whether the newest checkpoint may lack a change."""
        if not self._collection or not self._is_set_up or self._layout.is_worker:
            return False
        is_unknown = not self._collection.finder.is_surveyed and self._timeline.has_worked
        return is_unknown or self.version != self._version or self._files != self._saved

    @property
    def left(self) -> dict[str, str]:
        """What no checkpoint holds, and why."""
        files = self._files if self._collection else self._saved
        left = list(files.left.items()) if files else []
        more = {f"{len(left) - MOST_LEFT:,} more": "`files` lists them"} if left[MOST_LEFT:] else {}
        return dict(left[:MOST_LEFT]) | more

    @property
    def not_carried(self) -> list[str]:
        """What no checkpoint is meant to hold: files of the machine or of a package, and all of a worker's."""
        return [printable(shown(name)) for name in (*self._not_carried, *self._elsewhere, *self._edited)]

    @property
    def _saved(self) -> OwnFiles | None:
        head = self._head()
        return head.own_files if head else None

    def start(self, head: Callable[[], Manifest | None]) -> None:
        """An earlier agent's terms hold until the hub gives others."""
        self._head = head
        if terms := Collection.earlier_terms(self._layout):
            self.configure(terms)

    def configure(self, terms: calls.Terms) -> None:
        if self._layout.only_collects:
            return
        if not self._collection:
            loop = asyncio.get_running_loop()

            def on_event() -> None:
                with contextlib.suppress(RuntimeError):  # the agent is ending
                    loop.call_soon_threadsafe(self._has_events.set)

            self._collection = Collection(self._layout, terms, self._timeline, on_event)
            has_run = self._collection.was_in_use or self._head() is not None
            self._is_set_up = has_run and not self._collection.awaits_set_up
            self._note_doing()
            self._tasks.spawn(self._follow(self._collection))
        self._collection.use_terms(terms)

    async def until_in_place(self) -> None:
        """After a boot, the newest checkpoint's files are put back before its variables."""
        await self.changes.until(lambda: self._is_in_place or not self._collection)

    def cell_begins(self, request: Request) -> None:
        self._cell = request.id
        self._is_setup_cell = setup_body(request.code) is not None
        self._note_doing()

    def request_ended(self, request_id: str) -> None:
        if request_id == self._cell:
            self._cell = None
            self._note_doing()
            self._cell_ended_ns = self._cell_ended_ns or file_clock_ns()
            if self._is_setup_cell:  # before the next cell writes into its folders
                self._tasks.spawn(self.look())

    def noting_shells(self, route: Route[HubCall[Any]]) -> Route[HubCall[Any]]:
        """The same route. If it starts a command of the user's, that counts as a job from then on."""

        async def open_stream(call: Open) -> None:
            began_ns = file_clock_ns()
            await route.handler(call)
            if call.is_work or call.size or call.sftp or call.command:
                self._timeline.note_job(began_ns)

        return Open.route(open_stream) if route.message_type is Open else route

    async def look(self, *, deep: bool = False) -> None:
        collection = self._collection
        if collection and (deep or not self._is_current(collection)):
            await self._run(lambda: self._look(collection, deep=deep))

    async def capture(
        self, *, thorough: bool, should_abandon: Callable[[], bool] = lambda: False
    ) -> tuple[OwnFiles | None, int]:
        """The files for a checkpoint, and how many bytes of them are new in the store. Raises `Abandoned`."""
        collection = self._collection
        await self.until_in_place()
        if not collection or (collection.is_owing and not self._is_set_up):
            return self._saved, 0
        if not thorough and self._is_current(collection) and self.version == self._version:
            return self._files, 0

        def capture() -> int:
            while thorough and not collection.finder.is_surveyed:
                collection.finder.survey(SURVEY_STEP)
            self._look(collection, deep=thorough)
            if thorough or self.version != self._version:
                self._pack(collection, should_abandon)
            return collection.take_new_bytes()

        new_bytes = await self._run(capture)
        return self._files, new_bytes

    @contextlib.asynccontextmanager
    async def loading(self) -> AsyncIterator[None]:
        """What a load of variables writes, as its set-up cells do, is made again by the next."""
        await self.look()
        self._is_loading = True
        self._note_doing()
        try:
            yield
        finally:
            self._is_loading = False
            self._note_doing()

    async def put_back(self, manifest: Manifest, *, may_wait: bool) -> tuple[list[str], bool]:
        """Returns warnings for the user, and whether any file waits for its folder."""
        collection = self._collection
        files = manifest.own_files
        if not collection or not files:
            return [], False

        def put_back() -> tuple[list[str], bool]:
            self._look(collection)
            placer = collection.put_back(files, self._credentials, may_replace=True, may_wait=may_wait)
            if not placer.waiting:
                self._pack(collection)
            return collection.missing_of(files, placer, manifest.id), bool(placer.waiting)

        return await self._run(put_back)

    async def park(self) -> None:
        if collection := self._collection:
            try:
                await self._run(collection.park)
            except OSError as error:
                raise GpuextError(f"A stop would not keep {', '.join(self.left)}: {error.strerror}.") from None

    async def _run(self, work: Callable[[], T]) -> T:
        async with self._lock:
            try:
                return await uninterrupted(asyncio.to_thread(work))
            finally:
                self.changes.notify()
                asyncio.get_running_loop().call_soon(self._on_change)  # once the caller has made its checkpoint

    def _is_current(self, collection: Collection) -> bool:
        return not self._lock.locked() and collection.is_quiet(self._rules())

    def _look(self, collection: Collection, *, deep: bool = False) -> None:
        self._look_for_jobs(collection)
        collection.look(self._rules(), deep=deep)
        if self.version != self._listed_version:
            self._listed_version = self.version
            self._not_carried = collection.finder.not_carried(of_all=self._layout.is_worker)[:MOST_LEFT]
        if deep and self._timeline.has_worked:
            self._elsewhere = collection.written_elsewhere()[:MOST_LEFT]
        if deep and self._timeline.may_have_worked_since(self._sought_edits_ns):
            self._sought_edits_ns = file_clock_ns()
            self._edited = edited_modules(self._layout.env, self._timeline)[:MOST_LEFT]

    def _look_for_jobs(self, collection: Collection) -> None:
        since_ns = self._cell_ended_ns
        if (since_ns or self._timeline.has_job) and not self._cell and collection.is_watching_others:
            self._cell_ended_ns = None
            self._timeline.look_for_jobs(since_ns or file_clock_ns())

    def _pack(self, collection: Collection, should_abandon: Callable[[], bool] = lambda: False) -> None:
        """A full disk must not cost the variables their checkpoint."""
        try:
            files = None if self._layout.is_worker else collection.pack(should_abandon)
        except StoreFailed as error:
            kept = self._saved or OwnFiles()
            files = OwnFiles(kept.packs, kept.private, {"the newest of its own files": f"no copy can be made: {error}"})
        self._files = files if files != self._files else self._files
        self._version = self.version

    def _note_doing(self) -> None:
        if self._cell:
            self._timeline.note(Doing.SET_UP if self._is_setup_cell else Doing.WORK)
        else:
            self._timeline.note(Doing.NOTHING if self._is_set_up and not self._is_loading else Doing.SET_UP)

    async def _follow(self, collection: Collection) -> None:
        def take_up() -> None:
            collection.take_up(self._saved)
            if self._saved:
                self._pack(collection)

        try:
            with contextlib.suppress(GpuextError, OSError):  # a damaged checkpoint is passed over as it is loaded
                await self._run(take_up)
        finally:
            self._is_in_place = True
            self.changes.notify()
        self._tasks.spawn(self._follow_jobs(collection))
        with contextlib.closing(collection):
            await self._follow_events(collection)

    async def _follow_events(self, collection: Collection) -> None:
        deep_at = time.monotonic() + DEEP_S
        while True:
            while not collection.finder.is_surveyed:
                await self._run(lambda: collection.finder.survey(SURVEY_STEP))
            with contextlib.suppress(asyncio.TimeoutError):
                await within(self._has_events.wait(), max(deep_at - time.monotonic(), 0))
            await asyncio.sleep(SETTLE_IN_CELL_S if self._cell else SETTLE_S)
            self._has_events.clear()
            began = time.monotonic()
            await self.look(deep=began >= deep_at)
            cost_s = time.monotonic() - began
            if began >= deep_at:
                deep_at = began + max(DEEP_S, 5 * PACE * cost_s)
            await asyncio.sleep(min(PACE * cost_s, SETTLE_IN_CELL_S))

    async def _follow_jobs(self, collection: Collection) -> None:
        while collection.is_watching_others:
            await asyncio.sleep(JOBS_S)
            if self._cell_ended_ns or self._timeline.has_job:
                await self._run(lambda: self._look_for_jobs(collection))

    async def _begin_set_up(self, call: calls.BeginSetUp) -> None:
        self._credentials = credentials.decode(bytes(call.body))
        await self.look()
        self._is_set_up = False
        if self._collection:
            self._collection.is_being_set_up = True
        self._note_doing()

    async def _place(self, call: calls.PlaceFiles) -> calls.Placed:
        collection = self._collection
        manifest = Manifest.decode(bytes(call.body))
        files = manifest.own_files
        if not call.is_early:
            return calls.Placed((await self.put_back(manifest, may_wait=False))[0])
        if collection and files:
            await self._run(lambda: collection.put_back(files, self._credentials, may_replace=False, may_wait=True))
        return calls.Placed([])

    async def _end_set_up(self, call: calls.EndSetUp) -> calls.Placed:
        collection = self._collection
        if not collection:
            return calls.Placed([])

        def finish(head: Manifest | None) -> list[str]:
            notices = collection.finish_take_up(head, self._credentials)
            self._look(collection)
            if self.version != self._version:
                self._pack(collection)
            return notices

        notices = await self._run(lambda: finish(self._head()))
        self._is_set_up = True
        collection.is_being_set_up = False
        self._note_doing()
        return calls.Placed(notices)

    async def _watch_worker(self, call: calls.WatchWorker) -> None:
        self.configure(call.terms)
        await self._end_set_up(calls.EndSetUp())

    async def _get_credentials(self, call: calls.GetCredentials) -> calls.Credentials:
        self._credentials |= self._collection.private if self._collection else {}
        return calls.Credentials(credentials.encode(self._credentials))
