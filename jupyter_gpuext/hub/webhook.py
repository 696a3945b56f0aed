"""Post news to the user's webhook. Its URL is a secret, so no message repeats it."""

from __future__ import annotations

import asyncio
from collections.abc import Mapping

from ..model.errors import GpuextError
from ..providers.endpoints import Offline
from ..providers.http import BadUrl, send

RETRY_DELAYS_S = (2, 15, 60)


async def post(url: str, environ: Mapping[str, str], news: Mapping[str, str]) -> str | None:
    """Returns why it did not arrive. Slack reads `text`, and Discord `content`."""
    line = f"{news['session']}: {news['message']}"
    # What a box said must not mention anybody, or become a link.
    for_slack = line.replace("&", "&amp;").replace("<", "&lt;").replace(">", "&gt;")
    body = {**news, "text": for_slack, "content": line[:2000], "allowed_mentions": {"parse": []}}
    for delay_s in (0, *RETRY_DELAYS_S):
        await asyncio.sleep(delay_s)
        try:
            status = (await send("POST", url, environ, title="the webhook", json=body)).status
        except Offline as error:
            return str(error)
        except (BadUrl, UnicodeError):
            return "Its host is not a valid name or address. Correct it."
        except GpuextError as error:
            trouble = str(error)
            continue
        if 200 <= status < 300:
            return None
        trouble = f"It answered with HTTP {status}."
        if status < 500 and status != 429:
            break
    return trouble
