"""A seeded scenario of edits, open writers, checkpoints, dropped links, kills and new boxes, and the check that nothing
was lost, pulled from under its writer, or mixed.

`python -m tests.sync.scenario [FIRST_SEED] [COUNT]` runs many long ones.
"""

import asyncio
import contextlib
import os
import random
import shutil
import sys
import tempfile
from pathlib import Path
from unittest import mock

from jupyter_gpuext.link.peer import LinkLost
from jupyter_gpuext.sync import tree
from jupyter_gpuext.sync.disk.watch import Watcher
from jupyter_gpuext.sync.disk.watch_inotify import InotifyWatcher
from jupyter_gpuext.sync.plan import mass_deletion, sets
from jupyter_gpuext.sync.scan import index, reader
from jupyter_gpuext.sync.scan.index import Effort
from tests.support.pair import Pair, contents, write

PATHS = ["a", "b", "c", "d", "d/a", "d/b", "d/e", "d/e/a", "f", "f/a"]
#: Whole or in pieces, and read at once or later.
SIZES = [0] * 12 + [70_000, 600_000, 600_000, 1_300_000]
#: What a file holds until its writer has finished. It begins as a zip does.
HALF = b"PK\x03\x04 half written"
#: The files of a checkpoint, which only the box writes.
PARTS = ["state", "optimizer", "weights"]
_FILLER = random.Random(0).randbytes(max(SIZES))


def _labels(root):
    """Each content starts with a line of its own."""
    found = contents(root).values() if root.is_dir() else [root.read_bytes()] if root.is_file() else []
    return {data.partition(b"\n")[0] for data in found if isinstance(data, bytes)}


class Scenario:
    def __init__(self, pair, seed):
        self.pair, self.chance = pair, random.Random(seed)
        #: Each content by its label, and the side that wrote it.
        self.written, self.must_survive = {}, {}
        self.log = []
        #: The files that are open for writing, each with its side, and what it is to hold once it is closed.
        self.writers = {}
        self.step, self.had_checkpoint = 0, set()

    def run_scenario(self, steps):
        acts = [self.edit] * 10 + [self.sync] * 5 + [self.kill_hub, self.kill_agent, self.decide, self.new_box]
        acts += [self.open_file, self.open_file, self.close_file, self.checkpoint, self.checkpoint]
        for _ in range(steps):
            self.chance.choice(acts)()
        self.settle()

    def edit(self):
        chance = self.chance
        side = chance.choice([self.pair.laptop, self.pair.box])
        path, other = (side / name for name in chance.sample(PATHS, 2))
        kind = chance.choice(["write"] * 5 + ["delete", "delete", "rename", "rename", "mkdir", "link", "chmod"])
        self.log.append(f"{kind} {path.relative_to(self.pair.root)} {other.relative_to(side)}")
        for file in [file for file in self.writers if any(self._is_near(file, one) for one in (path, other))]:
            self._close(file)
        is_real = not any(part.is_symlink() for part in (other, *other.parents))
        if kind == "chmod":
            if is_real and other.is_file():
                other.chmod(other.stat().st_mode ^ 0o100)
            return
        if kind == "rename" and not (
            is_real and other.exists() and not {path, other} & {*path.parents, *other.parents}
        ):
            return
        self._clear(side, path, in_place=kind == "write" and chance.random() < 0.5)
        if kind == "write":
            write(path, self._new_content(side))
        elif kind != "delete":
            path.parent.mkdir(parents=True, exist_ok=True)
            {"rename": lambda: other.rename(path), "mkdir": path.mkdir, "link": lambda: path.symlink_to("nowhere")}[
                kind
            ]()

    def _new_content(self, side=None, label=None):
        """With a side, it must survive."""
        label = label or b"content %d" % len(self.written)
        self.written[label] = label + b"\n" + _FILLER[: self.chance.choice(SIZES)]
        if side:
            self.must_survive[label] = side
        return self.written[label]

    def open_file(self):
        """One that is there. Its writer either has yet to write, or has got halfway."""
        side = self.chance.choice([self.pair.laptop, self.pair.box])
        path, is_halfway = side / self.chance.choice(PATHS), self.chance.random() < 0.5
        is_real = path.is_file() and not any(part.is_symlink() for part in (path, *path.parents))
        if is_real and not any(self._is_near(file, path) for file in self.writers):
            self.log.append(f"open {path.relative_to(self.pair.root)}, {is_halfway=}")
            self._clear(side, path, in_place=True)
            self._open(path, side, None, is_halfway)

    def _open(self, path, side, label, is_halfway):
        file = open(path, "ab", buffering=0)  # noqa: SIM115
        self.writers[file] = side, label
        if is_halfway:
            file.truncate(0)
            file.write(HALF)

    def close_file(self):
        if self.writers:
            self._close(self.chance.choice(list(self.writers)))

    def _close(self, file):
        side, label = self.writers.pop(file)
        self.log.append(f"close {Path(file.name).relative_to(self.pair.root)}")
        with file:
            file.truncate(0)
            file.write(self._new_content(None if label else side, label))
        if "steps" in Path(file.name).parts[-3:]:
            for old in self.pair.box.glob("steps/*"):
                if old.name != f"step-{self.step}":
                    shutil.rmtree(old)

    @staticmethod
    def _is_near(file, path):
        held = Path(file.name)
        return held.is_relative_to(path) or path.is_relative_to(held)

    def checkpoint(self):
        """Over the last one, or in a new folder and then without the older ones. It may pause in its last file."""
        for file in [file for file, (_, label) in self.writers.items() if label]:
            self._close(file)
        is_numbered, pauses = self.chance.random() < 0.5, self.chance.random() < 0.3
        self.step += is_numbered
        folder = self.pair.box / (f"steps/step-{self.step}" if is_numbered else "last")
        self.log.append(f"checkpoint {folder.name}, {pauses=}")
        *first, last = (b"%s of %d" % (part.encode(), len(self.log)) for part in PARTS)
        for part, label in zip(PARTS, first, strict=False):
            write(folder / part, self._new_content(label=label))
        self._open(folder / PARTS[-1], self.pair.box, last, is_halfway=True)
        if not pauses or not (is_numbered or "last" in self.had_checkpoint):
            self._close(list(self.writers)[-1])

    def _clear(self, side, path, in_place):
        """A side may destroy what it wrote, and the laptop anything. What the box takes from it is in the trash."""
        for doomed in (*(part for part in path.parents if part.is_file() or part.is_symlink()), path):
            for label in _labels(doomed):
                if side in (self.must_survive.get(label), self.pair.laptop):
                    self.must_survive.pop(label, None)
            if doomed.is_dir():
                shutil.rmtree(doomed)
            elif os.path.lexists(doomed) and not (in_place and doomed == path and doomed.is_file()):
                doomed.unlink()

    def sync(self):
        pair, chance = self.pair, self.chance
        drops, edits = chance.choice([0, 0, 0.05, 0.2]), chance.choice([0, 0.15])
        dice = random.Random(chance.random())  # how many calls there are depends on timing

        def drop_sometimes(method, reply=None):
            if dice.random() < drops:
                raise LinkLost
            return reply

        def meddle(method):
            drop_sometimes(method)
            if dice.random() < edits and method != "sync.look":
                self._quietly(
                    dice.choice([self.edit, self.edit, self.open_file, self.close_file, self.checkpoint]), dice
                )
            with pair.local.tree._lock:
                self._check_checkpoints()

        act = chance.choice([pair.flush, pair.before_cell, pair.after_cell])
        self.log.append(f"{act.__name__}, dropping {drops}, editing {edits}")
        pair.before_call, pair.tamper = meddle, drop_sometimes
        with contextlib.suppress(LinkLost):
            act()
        pair.before_call, pair.tamper = lambda method: None, lambda method, reply: reply
        if chance.random() < 0.3:
            self.kill_hub()  # in the middle of whatever is still under way
        pair.run(_all_other_tasks())
        self._check_whole()

    def _quietly(self, edit, dice):
        """Between two file operations of the sync, and not inside one, so that the model knows what is destroyed."""
        with self.pair.local.tree._lock, self.pair.remote.tree._lock, mock.patch.object(self, "chance", dice):
            edit()

    def kill_hub(self):
        self.log.append("kill the hub")
        self.pair.restart_hub()

    def kill_agent(self):
        self.log.append("kill the agent")
        self.pair.restart_box()

    def decide(self):
        engine = self.pair.engine
        self.pair.run(engine.settle_deletions(engine.mass_deletion.held, follow_box=self.chance.random() < 0.5))

    def new_box(self):
        """Released with its work home, or preempted, which loses what only the box had."""
        pair, is_preempted = self.pair, self.chance.random() < 0.5
        self.log.append(f"new box, {is_preempted=}")
        if is_preempted:
            for file in [file for file, (side, _) in self.writers.items() if side == pair.box]:
                del self.writers[file]
                file.close()
            for label in _labels(pair.box) - _labels(pair.laptop):
                if self.must_survive.get(label) == pair.box:
                    del self.must_survive[label]
        else:
            self.settle()
        while self.writers:
            self.close_file()
        pair.box_id += "+"
        pair.restart_hub()
        pair.restart_box()
        shutil.rmtree(pair.box, ignore_errors=True)
        before = contents(pair.laptop)
        pair.flush()
        assert contents(pair.laptop) == contents(pair.box) == before

    def settle(self):
        pair = self.pair
        while self.writers:
            self.close_file()
        pair.flush()
        self.decide()
        pair.flush()
        assert pair.is_level() and not pair.engine.skipped and not pair.engine.left_behind, pair.engine.skipped
        assert _run_bits(pair.laptop) == _run_bits(pair.box)
        self._check_whole()
        assert self.must_survive.keys() <= _labels(pair.laptop) | _labels(pair.trash)
        # A thorough look, from nothing, finds no more than the events did.
        before = contents(pair.laptop)
        pair.restart_box()
        pair.flush(Effort.ALL)
        assert contents(pair.laptop) == contents(pair.box) == before

    def _check_whole(self):
        held = {Path(file.name): os.fstat(file.fileno()) for file in self.writers}
        assert all(os.path.samestat(path.stat(), info) for path, info in held.items())
        for side in (self.pair.laptop, self.pair.box):
            for path, data in contents(side).items():
                if isinstance(data, bytes) and not (data == HALF and side / path in held):
                    assert data == self.written[data.partition(b"\n")[0]]
        self._check_checkpoints()

    def _check_checkpoints(self):
        """Each on the laptop is whole, and once it has had one of a kind it always has one."""
        kinds = {"last": list(self.pair.laptop.glob("last")), "steps": list(self.pair.laptop.glob("steps/*"))}
        for kind, folders in kinds.items():
            assert folders or kind not in self.had_checkpoint, kind
            for folder in folders:
                labels = _labels(folder)
                assert len(labels) == len(PARTS) and len({label.split()[-1] for label in labels}) == 1, (folder, labels)
                self.had_checkpoint.add(kind)


def _run_bits(root):
    return {
        path
        for path, data in contents(root).items()
        if isinstance(data, bytes) and (root / path).stat().st_mode & 0o100
    }


async def _all_other_tasks():
    ours = {asyncio.current_task(), *(task for task in asyncio.all_tasks() if "wait_for" in repr(task.get_coro()))}
    while others := asyncio.all_tasks() - ours:
        await asyncio.wait(others)


def run_scenario(root, seed, steps):
    watcher = Watcher if seed % 5 == 0 else InotifyWatcher
    with (
        mock.patch.object(index, "SMALL_TREE", 0),
        mock.patch.object(reader, "READ_AT_ONCE_BYTES", [1_000_000, 32_000_000][seed % 2]),
        mock.patch.object(mass_deletion, "SOME", 4),
        # However slow the machine is, no scenario pauses.
        mock.patch.multiple(sets, REACH_S=10_000, SHORT_WAIT_S=10_000, LONG_WAIT_S=10_000),
        mock.patch.object(tree, "best_watcher", lambda: watcher),
        contextlib.closing(Pair(root)) as pair,
    ):
        scenario = Scenario(pair, seed)
        try:
            scenario.run_scenario(steps)
        except BaseException:
            print(f"seed {seed}:", *scenario.log[-40:], sep="\n  ")
            raise
        finally:
            for file in scenario.writers:
                file.close()


if __name__ == "__main__":
    first, count = [*map(int, sys.argv[1:]), *(1000, 200)[len(sys.argv) - 1 :]]
    for seed in range(first, first + count):
        with tempfile.TemporaryDirectory(prefix="scenario") as root:
            run_scenario(Path(root), seed, 300)
    print(f"{count} scenarios of 300 steps lost nothing.")
