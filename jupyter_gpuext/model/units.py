"""Durations, times, money and sizes, as people type and read them."""

from __future__ import annotations

import difflib
import re
from datetime import datetime, timezone
from decimal import Decimal

from .errors import UsageError
from .text import quoted

MAX_DURATION_S = 366 * 86400
_SECONDS = {"d": 86400, "h": 3600, "m": 60, "s": 1}
_UNIT_WORDS = ("days", "hours", "hrs", "minutes", "mins", "seconds", "secs")
_NUMBER = r"(?:[0-9]{1,9}(?:\.[0-9]{1,6})?|\.[0-9]{1,6})"
_DURATION = re.compile("".join(f"(?:({_NUMBER}){unit})?" for unit in _SECONDS))


def parse_duration(text: str) -> float | None:
    """Seconds, or None for `off`."""
    compact = "".join(text[:100].lower().split())
    if compact == "off":
        return None
    match = _DURATION.fullmatch(compact)
    if not compact or not match:
        raise UsageError(
            f"{quoted(text)} is not a duration.{_guess_duration(compact)} Write it like 90s, 15m, 1h30m or off."
        )
    seconds = sum(float(n or 0) * size for n, size in zip(match.groups(), _SECONDS.values(), strict=True))
    if not 1 <= seconds <= MAX_DURATION_S:
        raise UsageError(f"{quoted(text)} is out of range. Give a duration from 1s to 366d, or off.")
    return seconds


def _guess_duration(compact: str) -> str:
    def shorten(word: re.Match[str]) -> str:
        close = difflib.get_close_matches(word.group(), _UNIT_WORDS, n=1, cutoff=0.7)
        return close[0][0] if close else word.group()

    guess = re.sub("[a-z]{2,}", shorten, compact)
    if guess[-1:].isdigit():
        guess += "s" if "m" in guess else "m"
    if guess and _DURATION.fullmatch(guess):
        return f" Did you mean {guess}?"
    return " Did you mean off?" if compact in ("of", "no", "none", "never", "false") else ""


def format_duration(seconds: float | None) -> str:
    if seconds is None:
        return "off"
    left = round(seconds)
    parts = []
    for unit, size in _SECONDS.items():
        count, left = divmod(left, size)
        if count:
            parts.append(f"{count}{unit}")
    return "".join(parts[:2]) or "0s"


def timestamp(seconds: float) -> str:
    return datetime.fromtimestamp(seconds, timezone.utc).strftime("%Y-%m-%dT%H:%M:%SZ")


def parse_timestamp(text: str) -> datetime:
    return datetime.fromisoformat(text.replace("Z", "+00:00"))


def parse_money(text: str) -> Decimal | None:
    """US dollars, or None for `off`."""
    compact = text[:100].strip().lower()
    if compact == "off":
        return None
    match = re.fullmatch(rf"\$?({_NUMBER})\s*(?:usd)?", compact)
    if not match:
        raise UsageError(f"{quoted(text)} is not an amount in US dollars. Write it like 5 or 2.50, or off.")
    return Decimal(match.group(1))


def format_price(amount: Decimal | float) -> str:
    """With a third decimal where two would hide a difference between offers."""
    text = f"{amount:.3f}"
    return text[:-1] if text.endswith("0") else text


def parse_number(text: str, lowest: float, highest: float, unit: str = "") -> float:
    match = re.fullmatch(rf"({_NUMBER})\s*(?:{unit})?", text[:100].strip(), re.IGNORECASE)
    if not match or not lowest <= float(match[1]) <= highest:
        raise UsageError(f"{quoted(text)} is not a number from {lowest:,g} to {highest:,g}. Give one in that range.")
    return float(match[1])


def format_bytes(count: float) -> str:
    for unit in ("B", "kB", "MB", "GB"):
        if count < 1000:
            return f"{count:.0f} B" if unit == "B" else f"{count:.1f} {unit}"
        count /= 1000
    return f"{count:.1f} TB"
