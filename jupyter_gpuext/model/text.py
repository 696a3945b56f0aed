"""Wording shared by messages."""

from __future__ import annotations

import difflib
import re
from collections.abc import Iterable

_CONTROL = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\ud800-\udfff]")


def printable(text: str) -> str:
    """Escape control characters, so that text from a box cannot drive a terminal."""
    return _CONTROL.sub(lambda match: ascii(match.group())[1:-1], text)


def first_line(code: str) -> str:
    first, _, rest = code.strip().partition("\n")
    return printable(first[:70]) + " …" * bool(rest or first[70:])


def quoted(text: object, limit: int = 60) -> str:
    shown = str(text)
    return repr(shown if len(shown) <= limit else shown[:limit] + "…")


def suggestion(word: str, choices: Iterable[str]) -> str:
    """' Did you mean X?', or '' when nothing is close."""
    by_lower = {choice.lower(): choice for choice in choices}
    close = difflib.get_close_matches(word[:100].lower(), by_lower, n=1, cutoff=0.65)
    return f" Did you mean {by_lower[close[0]]}?" if close else ""


def counted(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'' if number == 1 else 's'}"


def some(items: Iterable[str], most: int = 5) -> str:
    listed = list(items)
    rest = f" and {len(listed) - most:,} more" if len(listed) > most else ""
    return ", ".join(listed[:most]) + rest


def with_reasons(reasons: dict[str, str], most: int = 5) -> str:
    return some((f"{name} ({why})" for name, why in reasons.items()), most)


def last_lines(text: str, count: int = 3) -> str:
    """The end of a program's output, on one line."""
    lines = [line.strip() for line in text.splitlines() if line.strip()]
    return printable(" ".join(lines[-count:]))[-600:].rstrip(".")


def stage_of(progress: str) -> str:
    """A line of progress reads `STAGE` or `STAGE: HOW FAR`. The lines of one stage replace each other."""
    return progress.partition(":")[0]


def slug(text: str, fallback: str) -> str:
    """A name that is safe in a path, a URL and a shell."""
    return re.sub(r"[^\w.-]+", "-", text).strip("-.")[:40] or fallback
