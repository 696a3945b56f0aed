"""Posts news to the user's webhook while the hub, which otherwise does that, is away."""

from __future__ import annotations

import asyncio
import contextlib
import http.client
import json
import time
import urllib.error
import urllib.request

from ...link.tasks import Tasks
from ...model.news import RETRY_DELAYS_S, describe_end, webhook_body
from ...protocol.notes import Webhook
from .hub_presence import HubPresence

TIMEOUT_S = 10
#: How long the box's release waits for news that is not out yet.
LAST_CHANCE_S = 20


class NewsPoster:
    """Knows the webhook only if the user has agreed to that, and keeps its address in memory alone."""

    def __init__(self, hub: HubPresence) -> None:
        self._hub = hub
        self._tasks = Tasks()
        self._posting: set[asyncio.Task[None]] = set()
        self._began_at: float | None = None
        self._cells = 0
        self.webhook: Webhook | None = None

    def cell_begins(self) -> None:
        self._began_at = self._began_at or time.monotonic()
        self._cells += 1

    def cells_ended(self, *, has_failed: bool) -> None:
        """When no cell is left in the queue."""
        took_s = time.monotonic() - (self._began_at or time.monotonic())
        what = "A cell" if self._cells == 1 else "A run of cells"
        least_s = self.webhook.after_s if self.webhook else None
        if self._cells and least_s is not None and took_s >= least_s:
            self.post("finished", describe_end(what, took_s, has_failed=has_failed))
        self._began_at = None
        self._cells = 0

    def run_ended(self, *, has_failed: bool) -> None:
        self._began_at = None
        self._cells = 0
        self.post("finished", f"The detached run has {'failed' if has_failed else 'finished'}.")

    def post(self, event: str, message: str) -> None:
        if self.webhook:
            body = webhook_body(event, self.webhook.session, message, time.time())
            task = self._tasks.spawn(self._post_unless_hub_does(self.webhook.url, json.dumps(body).encode()))
            self._posting.add(task)
            task.add_done_callback(self._posting.discard)

    async def flush(self) -> None:
        if self._posting:
            await asyncio.wait(self._posting, timeout=LAST_CHANCE_S)

    async def _post_unless_hub_does(self, url: str, body: bytes) -> None:
        if await self._hub.is_heard_again():
            return
        for delay_s in (0, *RETRY_DELAYS_S):
            await asyncio.sleep(delay_s)
            if await asyncio.to_thread(_send, url, body):
                return


def _send(url: str, body: bytes) -> bool:
    """Returns False if another try is worth it. No error is logged, as it may repeat the address."""
    headers = {"Content-Type": "application/json", "User-Agent": "jupyter-gpuext"}
    with contextlib.suppress(OSError, ValueError, http.client.HTTPException):
        try:
            urllib.request.urlopen(urllib.request.Request(url, body, headers), timeout=TIMEOUT_S).close()
        except urllib.error.HTTPError as refusal:
            return refusal.code < 500 and refusal.code != 429
        return True
    return False
