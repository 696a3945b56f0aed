"""Work beside the index: it takes no lock, so that no cell waits for it, and only gives hints."""

from __future__ import annotations

import contextlib
import os
import time
from collections.abc import Callable, Iterator

from .index import Index
from .stamps import hash_file, stamp_of, unsettled_for_s


def missed_changes(index: Index, given_up: Callable[[], bool] = bool) -> Iterator[str]:
    """A write through another hard link or from another machine sends no event."""
    for folder, known in index.children.copy().items():
        prefix, unseen = f"{folder}/" if folder else "", known.copy()
        with contextlib.suppress(OSError), os.scandir(f"{index.root}/{folder}") as listing:
            for item in listing:
                if given_up():
                    return
                path, is_dir = prefix + item.name, item.is_dir(follow_symlinks=False)
                if path not in unseen:
                    if not index.rules.ignores(path, is_dir):
                        yield path
                elif path in index.children if is_dir else index.stamps.get(path) == stamp_of(os.lstat(item.path)):
                    unseen.remove(path)
        if given_up():
            return
        yield from unseen


def read_unread(index: Index, given_up: Callable[[], bool]) -> None:
    for path in sorted(index.unread.copy()):
        if given_up():
            return
        file = f"{index.root}/{path}"
        with contextlib.suppress(OSError):
            info = os.lstat(file)
            if (stamp := stamp_of(info)) not in index.digests:
                time.sleep(unsettled_for_s(info))
                digest = hash_file(file, info.st_size, given_up)
                if stamp_of(os.lstat(file)) == stamp:
                    index.digests[stamp] = digest
        index.watcher.hint(path)
