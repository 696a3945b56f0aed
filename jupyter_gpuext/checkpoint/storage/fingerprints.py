"""Recognise chunks that are stored already, by a hash that is far cheaper than their digest."""

from __future__ import annotations

from collections.abc import Hashable

from xxhash import xxh3_128_digest

from ...protocol.frames import Buffer
from .store import Store

_PRUNE_FROM = 50_000


def fingerprint(data: Buffer) -> bytes:
    return xxh3_128_digest(data)


class KnownChunks:
    """The digests of stored chunks, by fingerprint."""

    def __init__(self) -> None:
        self._digests: dict[Hashable, str] = {}
        self._prune_at = _PRUNE_FROM

    def add(self, key: Hashable, digest: str) -> None:
        self._digests[key] = digest

    def find(self, key: Hashable, store: Store) -> str | None:
        """The store is asked each time, since another process sweeps it."""
        digest = self._digests.get(key)
        return digest if digest and store.has(digest) else None

    def prune(self, store: Store) -> None:
        if len(self._digests) > self._prune_at:
            self._digests = {key: digest for key, digest in self._digests.items() if store.has(digest)}
            self._prune_at = max(_PRUNE_FROM, 2 * len(self._digests))


#: It outlives each save, so that one which was abandoned still speeds up the next.
known_chunks = KnownChunks()
