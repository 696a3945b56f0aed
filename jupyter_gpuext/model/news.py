"""What is posted to the user's webhook, by the hub or by a box."""

from __future__ import annotations

from .units import format_duration, timestamp

RETRY_DELAYS_S = (2, 15, 60)


def webhook_body(event: str, session: str, message: str, now: float) -> dict[str, object]:
    """Slack reads `text`, and Discord `content`."""
    line = f"{session}: {message}"
    # What a box said must not mention anybody, or become a link.
    for_slack = line.replace("&", "&amp;").replace("<", "&lt;").replace(">", "&gt;")
    news = {"event": event, "session": session, "message": message, "time": timestamp(now)}
    return {**news, "text": for_slack, "content": line[:2000], "allowed_mentions": {"parse": []}}


def describe_end(what: str, took_s: float, *, has_failed: bool) -> str:
    return f"{what} that began {format_duration(took_s)} ago has {'failed' if has_failed else 'finished'}."
