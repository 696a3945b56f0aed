"""Post news to the user's webhook. Its URL is a secret, so no message repeats it."""

from __future__ import annotations

import asyncio
from collections.abc import Mapping

from ..model.errors import GpuextError
from ..model.news import RETRY_DELAYS_S
from ..providers.endpoints import Offline
from ..providers.http import BadUrl, send


async def post(url: str, environ: Mapping[str, str], body: Mapping[str, object]) -> str | None:
    """Returns why it did not arrive."""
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
