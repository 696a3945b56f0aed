"""The agent's part: it keeps the copies as the hub says, and tells each `git` command whether they can be trusted."""

from __future__ import annotations

import asyncio
import contextlib
import json
import logging
import os
import secrets
import shlex
import shutil
import sys
from collections import defaultdict
from collections.abc import Callable
from pathlib import Path
from typing import Any

from ...link.tasks import Changes, Tasks
from ...protocol.files import AddGitBlobs, AwaitGit, GitIsWanted, GitResult, InstallGit
from ...protocol.messages import HubCall, Route
from ...sync.disk.stamps import digest_of
from ...sync.git import records as r
from ...sync.git.pointer import COPIES, remove_pointer
from ...sync.git.program import GitFailed, bytes_of
from ...sync.reasons import reason_for
from ...system import write_atomically
from ..layout import Layout
from .copy import Copy, Kinds, point
from .facts import SOCKET, UNCONFIRMED, find_git

log = logging.getLogger(__name__)

_LAUNCH = "import sys; sys.path.append(sys.argv.pop(1)); from jupyter_gpuext.agent.git.command import main; main()"


class GitService:
    """Builds the copies from the hub's records, and holds each `git` command until they are current."""

    def __init__(self, layout: Layout, has_hub: Callable[[], bool]) -> None:
        self._layout = layout
        self._has_hub = has_hub
        self._root = layout.state / COPIES
        self._command = layout.env / "bin" / "git"
        self._program: str | None = None
        self._records: r.Records = {}
        self._installed = ""
        self._copies: dict[str, Copy] = {}
        self._tops: dict[Path, Path] = {}
        #: Why git cannot answer, by the copy's folder, or under "" for all.
        self._refusals: dict[str, str] = {}
        self._unsafe_to_clean = ""
        self._lock = asyncio.Lock()
        self._changes = Changes()
        self._tasks = Tasks()
        self._storing = asyncio.Lock()
        self._has_new_git = False
        #: The ticket of the hub's newest `AwaitGit`.
        self._turn = ""
        #: One command has waited in vain, so the next need not.
        self._hub_is_silent = False
        #: The commands that wait, with the ticket under which the hub was asked, and then its answer.
        self._waiting: dict[asyncio.StreamWriter, str | AwaitGit] = {}
        self.routes: list[Route[HubCall[Any]]] = [
            InstallGit.route(self._install),
            AddGitBlobs.route(self._add_blobs),
            AwaitGit.route(self._wait),
        ]

    async def start(self) -> None:
        # A host's home folder may be a repository, to which all of ours would be untracked files.
        ceilings = (os.environ.get("GIT_CEILING_DIRECTORIES"), str(self._layout.work.parent))
        os.environ["GIT_CEILING_DIRECTORIES"] = ":".join(filter(None, ceilings))
        self._find_git()
        with contextlib.suppress(OSError):
            await asyncio.start_unix_server(self._serve_command, SOCKET)

    def cell_ran(self) -> None:
        """It may have installed git."""
        if not self._program:
            self._find_git()
            self._has_new_git = bool(self._program)
            self._changes.notify()

    def _find_git(self) -> None:
        """Our command exists only where git does, so that `which git` tells the truth."""
        program = find_git(str(self._command))
        if program:
            code = Path(__file__).parents[3]
            words = [sys.executable, "-I", "-S", "-X", "utf8", "-c", _LAUNCH, code, self._command, self._layout.state]
            script = f'#!/bin/sh\nexec {shlex.join(map(str, [*words, self._layout.work]))} "$@"\n'
            with contextlib.suppress(OSError):
                if not self._command.exists():
                    write_atomically(self._command, bytes_of(script))
                self._command.chmod(0o755)
                self._program = program

    async def _serve_command(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        async def until_it_gives_up() -> None:
            with contextlib.suppress(OSError):
                await reader.read()
            self._changes.notify()

        with contextlib.closing(writer), contextlib.suppress(OSError):
            must_wait = await reader.readline() == b"clean\n" or not self._hub_is_silent
            self._waiting[writer] = ""
            patience = self._tasks.spawn(until_it_gives_up())
            self._changes.notify()
            await self._changes.until(
                lambda: (
                    isinstance(self._waiting[writer], AwaitGit)
                    or reader.at_eof()
                    or not (must_wait and self._has_hub())
                )
            )
            patience.cancel()
            answer = self._waiting.pop(writer)
            self._hub_is_silent = not isinstance(answer, AwaitGit)
            unsafe = self._unsafe_to_clean or UNCONFIRMED
            if isinstance(answer, AwaitGit) and answer.digest == self._installed:
                unsafe = self._unsafe_to_clean or answer.unsafe_to_clean
            reply = {"refusals": self._refusals, "unsafe_to_clean": unsafe, "tops": list(map(str, self._tops))}
            writer.write(json.dumps(reply).encode())

    async def _wait(self, call: AwaitGit) -> GitIsWanted:
        """Takes the answer for the commands that waited before, and returns when others do."""
        answered = [writer for writer, ticket in self._waiting.items() if ticket == call.ticket]
        if answered:
            async with self._lock:
                self._guarded(self._repair)
            self._waiting |= {writer: call for writer in answered if writer in self._waiting}
        turn = secrets.token_hex(8)
        self._turn = turn
        self._hub_is_silent = False
        self._changes.notify()
        await self._changes.until(
            lambda: self._turn != turn or self._has_new_git or any(isinstance(t, str) for t in self._waiting.values())
        )
        if self._turn == turn:  # or else this call's link has dropped
            self._has_new_git = False
            self._waiting |= {writer: turn for writer, ticket in self._waiting.items() if isinstance(ticket, str)}
        return GitIsWanted(turn, again=not self._installed)

    async def _install(self, call: InstallGit) -> GitResult:
        async with self._lock:
            reply = await asyncio.to_thread(self._take_records, call)
        if any(copy.put_off for copy in self._copies.values()):
            self._tasks.spawn(self._store_large_files())
        return reply

    async def _store_large_files(self) -> None:
        async with self._storing:
            for copy in list(self._copies.values()):
                with contextlib.suppress(OSError, GitFailed):  # a diff of such a file is then refused
                    await asyncio.to_thread(copy.store_put_off)

    async def _add_blobs(self, call: AddGitBlobs) -> GitResult:
        def add() -> None:
            blobs: r.Records = {}
            r.take_batch(call.contents, blobs)
            for key, data in blobs.items():
                copy = self._copies.get(key.repository)
                if copy:
                    copy.add_objects({key.name: data})

        async with self._lock:
            await asyncio.to_thread(self._guarded, add)
        return GitResult(failure=self._failure)

    @property
    def _failure(self) -> str:
        return ", and ".join(dict.fromkeys(self._refusals.values()))

    def _take_records(self, call: InstallGit) -> GitResult:
        if not self._program:
            self._find_git()
        if not self._program:
            return GitResult(has_no_git=True)
        r.take_batch(call.contents, self._records)
        if call.more:
            return GitResult()
        if r.digest_of(self._records) != call.digest:
            self._records = {}
            return GitResult(differs=True)
        lacks: set[str] = set()
        self._installed = call.digest
        self._guarded(lambda: lacks.update(self._build()))
        return GitResult(lacks=sorted(lacks), failure=self._failure)

    def _guarded(self, work: Callable[[], object]) -> None:
        """Without the copies git refuses, whereas it would believe a half-made one."""
        try:
            work()
        except Exception as error:
            if not isinstance(error, OSError):
                log.exception("Copying a repository failed")
            self._refusals = {"": _describe(error)}
            self._installed = ""
            self._copies = {}
            shutil.rmtree(self._root, ignore_errors=True)
            with contextlib.suppress(OSError):
                self._repair()

    def _build(self) -> set[str]:
        assert self._program
        by_repository: defaultdict[str, Kinds] = defaultdict(lambda: defaultdict(dict))
        for key, value in self._records.items():
            by_repository[key.repository][key.kind][key.name] = value
        layout = self._layout
        earlier = self._copies
        earlier_tops = self._tops
        self._copies = {}
        self._tops = {}
        self._refusals = {}
        self._unsafe_to_clean = ""
        lacks: set[str] = set()
        for name, kinds in by_repository.items():
            about = r.About(*json.loads(kinds[r.ABOUT][""]))
            git_dir = self._root / digest_of(bytes_of(f"{name} {about.prefix} {about.algorithm}"))
            top = layout.folder / name
            refusal = about.unreadable
            if about.prefix and layout.folder == layout.work / about.prefix:
                top = layout.work
                shutil.rmtree(top / ".git", ignore_errors=True)  # nothing above the folder is a cell's to keep
            elif about.prefix:
                refusal = refusal or "the folder has another place in its repository than when this box was started"
            self._tops[top] = git_dir
            if not refusal:
                copy = earlier.pop(name) if name in earlier and earlier[name].git_dir == git_dir else None
                copy = copy or Copy(git_dir, top, self._program)
                try:
                    lacks |= copy.install(kinds, about)
                    self._copies[name] = copy
                except GitFailed as error:
                    refusal = _describe(error)
                    self._installed = ""
            if refusal:
                self._refusals[str(git_dir)] = refusal
            unsafe = f"the box has no copy of the repository in {name}/" if refusal else about.unsafe_to_clean
            self._unsafe_to_clean = self._unsafe_to_clean or unsafe
        for copy in earlier.values():
            copy.remove_rules()
        for top in {layout.work, layout.folder, *earlier_tops} - self._tops.keys():
            remove_pointer(top)
        for git_dir in set(self._root.glob("*")) - {copy.git_dir for copy in self._copies.values()}:
            shutil.rmtree(git_dir)
        self._repair()
        return lacks

    def _repair(self) -> None:
        """Also puts back what a cell has removed."""
        for copy in self._copies.values():
            copy.write_rules()
        for top, git_dir in self._tops.items():
            point(top, git_dir)


def _describe(error: Exception) -> str:
    return f"the box could not copy the repository ({reason_for(error) if isinstance(error, OSError) else error})"
