"""Takes in the work that a box which is gone has left in the bucket or on the volume."""

from __future__ import annotations

import asyncio
import contextlib
import os
import shutil
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

from ...checkpoint.storage import signed_urls, transfer
from ...checkpoint.storage.manifest import Manifest
from ...checkpoint.storage.store import Store
from ...model.errors import BoxGone, GpuextError, UsageError
from ...model.stores import BucketAddress, parse_store
from ...model.text import counted, printable, quoted, slug, some, with_reasons
from ...protocol import records
from ...protocol.away_copy import MAX_INDEX_BYTES, Chunks, Index, ReadIndex, RemoveCopy
from ...protocol.checkpoints import FromBucket
from ...protocol.frames import read_frame
from ...protocol.messages import encode, from_frame
from ...protocol.to_client import Ended, Piece
from ...sync.write.trash import Trash
from ...system import private_dir, write_atomically
from ..box.lease import Lease
from ..cells.requests import WENT_AWAY, Pending
from ..checkpoints.away_copies import Description, Located, locate, read_index
from ..checkpoints.buckets import Bucket
from ..checkpoints.parcels import new_parcel
from ..files import last_sync, rescue, stored_files
from ..files.open_sync import left_out_of
from ..setup.packages import additions_file
from .session import Session


async def take_from_lost_box(session: Session, lease: Lease) -> None:
    """Before its loss is settled, so that the session goes on from where the box really got to."""
    away = session.checkpoints.away
    if writer := away.writers.get(lease.box.id):
        writer.is_lost = True
        writer.head = session.record.head  # the box may not have heard of the last one
        with contextlib.suppress(OSError):
            away.write(session.dir)
        if writer.is_in_bucket:
            await _take_or_warn(session, lease.box.id, lease)


async def keep_last_sync(session: Session, new_box: str) -> None:
    """Before a box's first sync, after which nothing would tell the laptop's edits from those in an unread copy."""
    shutil.rmtree(_last_sync_with(session, new_box), ignore_errors=True)
    for box in list(session.checkpoints.away.writers):
        if box != new_box and not (state := _last_sync_with(session, box)).exists():
            await asyncio.to_thread(last_sync.copy_to, session.dir, private_dir(state))


async def take_before_end(session: Session) -> None:
    """No wake follows that would read what its boxes have left."""
    for box, writer in list(session.checkpoints.away.writers.items()):
        if writer.is_in_bucket:
            await _take_or_warn(session, box, None)
        elif writer.is_lost:
            session.report.warn(
                f"{box} may have left work in {writer.place}. `attach --resume` on that volume reads it."
            )


async def take_from_earlier_boxes(session: Session, lease: Lease) -> None:
    """On a new box, before its variables are loaded. Only a box can read a volume."""
    volume = session.fleet.volume_path(lease.box.record)
    for box, writer in list(session.checkpoints.away.writers.items()):
        is_readable = writer.is_in_bucket or (volume and writer.place.startswith(f"{volume}/"))
        if box != lease.box.id and is_readable:
            await _take_or_warn(session, box, lease)


async def find_in_bucket(bucket: Bucket, name: str, *, must_match: bool) -> tuple[str, Description] | None:
    """The newest session of that name or id, with its folder. Else the only one, unless the name `must_match`."""
    found = {folder: Description.decode(data) for folder, data in (await bucket.descriptions()).items()}
    newest = {one.name: (folder, one) for folder, one in sorted(found.items(), key=lambda pair: pair[1].time)}
    if by_id := [pair for pair in found.items() if pair[0].rpartition("/")[2] == name]:
        return by_id[0]
    if name in newest or not newest:
        return newest.get(name)
    if must_match or len(newest) > 1:
        names = some(map(printable, newest), 10)
        raise UsageError(f"{bucket.address} has no session {quoted(name)}. Give one of these to --name: {names}.")
    return next(iter(newest.values()))


async def take_from_other_laptop(session: Session, address: BucketAddress, folder: str, found: Description) -> None:
    """That session's part of the bucket is only read, as its own laptop may still be using it."""
    checkpoints = session.checkpoints
    bucket = checkpoints.buckets.at(address)
    box = slug(found.box, "box")
    copy = f"{folder}/boxes/{slug(found.folder, 'box')}"
    index = read_index(await bucket.read(f"{copy}/0", MAX_INDEX_BYTES))
    if found.manifest:
        manifest = Manifest.decode(found.manifest.encode())
        loose = {digest: (f"{folder}/{digest}", 0, size) for digest, size in manifest.to_copy.items()}
        async with checkpoints.lock:
            _add_from_bucket(session, manifest, loose | found.located, address)
    if found.additions:
        write_atomically(additions_file(session), found.additions.encode(), durable=True)
    if index and index.round >= found.round:
        await _Copy(session, box, index, locate(index, copy), bucket, None, is_ours=False).take()
    session.report.warn(
        f"The session goes on from {address}. If the other laptop's box {box} is still rented, this laptop does not "
        "end it: its own guard does, or you can at its provider."
    )


async def _take_or_warn(session: Session, box: str, lease: Lease | None) -> None:
    """A volume takes a lease."""
    away = session.checkpoints.away
    writer = away.writers[box]
    address = parse_store(writer.place) if writer.is_in_bucket else None
    try:
        bucket = address and session.checkpoints.buckets.at(address)
        folder = bucket.box_folder(writer.folder) if bucket else writer.place
        if bucket:
            index = read_index(await bucket.read(f"{folder}/0", MAX_INDEX_BYTES))
        else:
            assert lease
            index = read_index(bytes((await lease.box.link.call(ReadIndex(folder))).body))
        if index and index.round >= writer.round:
            await _Copy(session, box, index, locate(index, folder), bucket, lease, is_ours=True).take()
        del away.writers[box]
        away.write(session.dir)
        shutil.rmtree(_last_sync_with(session, box), ignore_errors=True)
        if bucket:
            await bucket.remove_unused_copies()
        elif lease:
            await lease.box.link.call(RemoveCopy(folder))
    except (GpuextError, OSError) as error:
        if isinstance(error, BoxGone) and not address:
            raise
        text = f"What {box} may have left in {writer.place} was not read, and the next wake tries again. {error}"
        session.report.warn(text) if box in away.writers else session.report.log(str(error))


def _last_sync_with(session: Session, box: str) -> Path:
    return session.dir / "last-sync" / box


def _add_from_bucket(session: Session, manifest: Manifest, located: Located, address: BucketAddress) -> None:
    checkpoints = session.checkpoints
    wanted = manifest.to_copy
    checkpoints.away.located.update({digest: place for digest, place in located.items() if digest in wanted})
    checkpoints.away.write(session.dir)
    _add(session, manifest, address)


def _add(session: Session, manifest: Manifest, address: BucketAddress | None) -> None:
    checkpoints = session.checkpoints
    if midway := manifest.midway:
        checkpoints.store.commit(midway.state)
        checkpoints.add_midway(midway, safe=True, store=address)
    manifest = replace(manifest, midway=None)
    checkpoints.store.commit(manifest)
    checkpoints.add(manifest, safe=True, store=address)
    checkpoints.pin(manifest.id)


class _Copy:
    """One box's copy. It is a box's word, and is checked like anything that comes over the link."""

    def __init__(
        self,
        session: Session,
        box: str,
        index: Index,
        located: Located,
        bucket: Bucket | None,
        lease: Lease | None,
        *,
        is_ours: bool,
    ) -> None:
        self._session = session
        self._box = box
        self._index = index
        self._located = located
        self._bucket = bucket
        self._lease = lease
        self._is_ours = is_ours
        #: Otherwise the box's loss has been settled without it, or was another laptop's.
        self._is_last_word = lease is not None and lease.box.id == box

    async def take(self) -> None:
        session = self._session
        session.checkpoints.require_room(3 * sum(size for _, size in self._index.output))
        manifest = Manifest.decode(bytes(self._index.body)) if self._index.body else None
        with new_parcel(session.home) as (parcel_id, chunks):
            scratch = session.home.parcel(parcel_id)
            files = await self._take_files(chunks, scratch / "files")
            await self._fetch(dict(self._index.output), chunks)
            await asyncio.to_thread(_join, self._index.output, chunks, scratch / "output")
            checkpoint = await self._take_checkpoint(manifest)
            if not self._cells_go_on() or (manifest and manifest.id == session.record.head and self._is_up_to_date()):
                self._take_output(scratch / "output")
        await asyncio.to_thread(shutil.rmtree, scratch, ignore_errors=True)
        if self._lease and self._is_last_word:
            self._lease.take_last_word(self._index.state, checkpoint)
        elif self._lease and files:  # the variables may need a module among them
            await self._lease.box.files.before_cell()
        taken = [f"checkpoint {checkpoint.id}" for checkpoint in [checkpoint] if checkpoint]
        taken += [counted(files, "file")] * bool(files)
        lacking = f" It could not copy {some(map(printable, self._index.left_out))}." * bool(self._index.left_out)
        if taken or lacking:
            what = " and ".join(taken) or "its output"
            session.report.warn(f"With the laptop away, {self._box} left {what} in the store.{lacking}")

    def _cells_go_on(self) -> bool:
        """Whether cells that the lost box had are about to run on the next."""
        requests = self._session.requests
        had_some = any(requests.box_of(cell.id) == self._box for cell in requests.cells)
        return not self._is_last_word and (had_some or requests.has_replays)

    def _is_up_to_date(self) -> bool:
        """Whether its checkpoint holds each cell that ended there, so that none of them has to run again."""
        return not self._index.state.unsaved and not self._session.requests.has_replays

    def _suits_next_cell(self, manifest: Manifest) -> bool:
        """No cell may run on variables that already hold its work, or that of a later one."""
        requests = self._session.requests
        first = next(requests.cells, None)
        is_its_loop = bool(first and manifest.loop and manifest.loop.request == first.id and not requests.has_replays)
        return not self._cells_go_on() or self._is_up_to_date() or is_its_loop

    async def _take_checkpoint(self, manifest: Manifest | None) -> Manifest | None:
        session = self._session
        checkpoints = session.checkpoints
        async with checkpoints.lock:
            if not manifest or (self._is_ours and checkpoints.find(manifest.id)):
                return None
            head = session.record.head
            has_moved_on = self._is_ours and not self._is_last_word and head != self._left_at()
            if head and checkpoints.store.manifest(head).created > manifest.created and not has_moved_on:
                return None
            if self._bucket:
                _add_from_bucket(session, manifest, self._located, self._bucket.address)
            else:
                lacking = checkpoints.store.missing(manifest.to_copy)
                sizes = {digest: manifest.to_copy[digest] for digest in lacking}
                checkpoints.require_room(sum(sizes.values()))
                await self._fetch(sizes, checkpoints.store)
                _add(session, manifest, None)
            if has_moved_on or not self._suits_next_cell(manifest):
                checkpoints.continue_from(head)
                session.report.warn(
                    f"{self._box} left variables that never came home. `restore {manifest.id}` has them."
                )
        return manifest

    def _left_at(self) -> str | None:
        return self._session.checkpoints.away.writers[self._box].head

    async def _take_files(self, chunks: Store, staging: Path) -> int:
        session = self._session
        folder = session.folder.path
        kept = _last_sync_with(session, self._box)
        state = kept if kept.exists() else session.dir
        times = last_sync.times_of(state)
        newer = {path: file for path, file in self._index.files.items() if file.mtime_ns > times.get(path, -1)}
        left_out = left_out_of(folder, session.home, session.settings.data)
        if refused := await asyncio.to_thread(stored_files.refusals, newer, folder, left_out):
            session.report.warn(printable(f"Not taken from the store: {with_reasons(refused)}."))
        files = {path: file for path, file in newer.items() if path not in refused}
        if not files:
            return 0
        await session.folder.require()
        sizes = dict(chunk for file in files.values() for chunk in file.chunks)
        session.checkpoints.require_room(3 * sum(size for file in files.values() for _, size in file.chunks))
        await self._fetch(sizes, chunks)

        def place() -> dict[str, str]:
            for path, file in files.items():
                _join(file.chunks, chunks, staging / path)
                (staging / path).chmod(0o755 if file.executable else 0o644)
                os.utime(staging / path, ns=(file.mtime_ns, file.mtime_ns))
            trash = Trash(session.home.trash / session.record.name, folder)
            notebooks = session.folder.open_notebooks()
            return rescue.merge(staging, folder, state, trash, notebooks, newer_wins=not self._is_ours)

        if failed := await asyncio.to_thread(place):
            session.report.warn(printable(f"Not taken from the store: {with_reasons(failed)}."))
        return len(files) - len(failed)

    def _take_output(self, path: Path) -> None:
        session = self._session
        requests = session.requests
        for done in self._pass_output_on(path):
            if self._is_last_word:
                requests.finished(done.id, done.succeeded)
                requests.note_turns()
            else:
                requests.ended_on_lost_box(done)
        cut = requests.get(self._index.state.cell or "")
        if cut and not self._is_last_word and not self._may_run_again(cut):
            session.output.send(Ended.failure(cut.id, "BoxLost", WENT_AWAY))
            requests.ended_on_lost_box(records.Done.failure(cut.id, "BoxLost", WENT_AWAY))

    def _may_run_again(self, cell: Pending) -> bool:
        session = self._session
        return cell.has_lost_a_box or session.checkpoints.goes_on_with(cell.id) or session.record.is_a_run

    def _pass_output_on(self, path: Path) -> list[records.Done]:
        """Returns the ends of requests that it holds."""
        session = self._session
        output = session.output
        journal = self._index.journal
        last_seq = max((piece.seq for piece in _pieces(path)), default=0)
        if not last_seq:
            return []
        ends = []
        with output.unseen.writing(session.record.relay or "none", journal, last_seq) as file:
            for piece in _pieces(path):
                file.write(encode(piece))
                if piece.seq > output.log.cursor(journal):
                    output.log.take(journal, piece.seq, piece.body)
                with contextlib.suppress(GpuextError):
                    if isinstance(record := records.read(piece.body), records.Done):
                        ends.append(record)
        output.replay_unseen()
        return ends

    async def _fetch(self, sizes: dict[str, int], target: Store) -> None:
        if not sizes.keys() <= self._located.keys():
            raise GpuextError("A piece of it is missing.")
        bucket = self._bucket
        progress = self._session.report.progress

        async def step(digests: list[str]) -> None:
            places = {digest: self._located[digest] for digest in digests}
            if bucket:
                await asyncio.to_thread(signed_urls.fetch, target, await bucket.sign_ranges(places))
                return
            assert self._lease
            link = self._lease.box.link
            await link.call(FromBucket({digest: signed_urls.with_range(*place) for digest, place in places.items()}))
            await transfer.download({one: sizes[one] for one in digests}, target, link.bulk_call, progress, link.window)

        await transfer.in_batches(sizes, step, f"Fetching what {self._box} left", progress)


def _join(chunks: Chunks, store: Store, target: Path) -> None:
    target.parent.mkdir(parents=True, exist_ok=True)
    with open(target, "wb") as file:
        file.writelines(store.get(digest) for digest, _ in chunks)


def _pieces(path: Path) -> Iterator[Piece]:
    with open(path, "rb") as file:
        while frame := read_frame(file):
            yield from_frame(frame, Piece)
