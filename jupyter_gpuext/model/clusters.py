"""What a job or a pod is asked for, read from the text of a setting."""

from __future__ import annotations

import re
import shlex
from dataclasses import dataclass

from .errors import UsageError
from .text import quoted
from .wishes import MAX_COUNT

MAX_LENGTH = 2000
EFFECTS = ("NoSchedule", "PreferNoSchedule", "NoExecute")
_WORD = r"[A-Za-z0-9][\w./+-]{0,252}"
#: With any of these, sbatch would not make the one job that we can find again.
_NOT_FOR_SBATCH = ("--array", "--clusters", "--wrap", "--wait", "--test-only", "--job-name", "-a", "-M", "-W", "-J")


@dataclass(frozen=True)
class Gpus:
    """How many GPUs a job or a pod asks for, and of which kind."""

    count: int
    #: As the cluster calls them. Empty is any.
    kind: str = ""


@dataclass(frozen=True)
class Toleration:
    """A Kubernetes taint that our pod accepts."""

    key: str
    value: str | None
    effect: str | None


def parse_gpus(text: str) -> Gpus:
    found = re.fullmatch(rf"(?:([0-9]{{1,2}})|({_WORD})(?::([0-9]{{1,2}}))?)", text.strip(), re.ASCII)
    if not found or (count := int(found[1] or found[3] or 1)) > MAX_COUNT:
        raise UsageError(f"{quoted(text)} is not 0 to {MAX_COUNT} GPUs. Write it like 2, a100 or a100:2.")
    return Gpus(count, found[2] or "")


def parse_name(text: str) -> str:
    if text.strip() and not re.fullmatch(_WORD, text.strip(), re.ASCII):
        raise UsageError(f"{quoted(text)} is not a name. Give one word, as the cluster spells it.")
    return text.strip()


def parse_modules(text: str) -> tuple[str, ...]:
    return tuple(parse_name(name) for item in _items(text) for name in item.split())


def parse_pairs(text: str) -> dict[str, str]:
    pairs = [re.fullmatch(rf"({_WORD}) *= *([ -~]*)", item, re.ASCII) for item in _items(text)]
    if not all(pairs):
        raise UsageError(f"{quoted(text)} is not a list of pairs. Write it like key=value,other=value.")
    return {pair[1]: pair[2] for pair in pairs if pair}


def parse_tolerations(text: str) -> tuple[Toleration, ...]:
    """As `kubectl taint` writes a taint."""
    pattern = rf"({_WORD})(?:=([\w.-]*))?(?::({'|'.join(EFFECTS)}))?"
    found = [re.fullmatch(pattern, item, re.ASCII) for item in _items(text)]
    if not all(found):
        raise UsageError(f"{quoted(text)} is not a list of taints. Write each like key, or key=value:NoSchedule.")
    return tuple(Toleration(one[1], one[2], one[3]) for one in found if one)


def parse_sbatch_flags(text: str) -> tuple[str, ...]:
    try:
        words = tuple(shlex.split(text)) if len(text) <= MAX_LENGTH and text.isprintable() else ("",)
    except ValueError:
        words = ("",)
    if not all(word.startswith("-") and word.strip("-") for word in words):
        raise UsageError(f"{quoted(text)} is not a line of flags. Join each to its value, as in --constraint=nvlink.")
    for word in words:
        flag = word.partition("=")[0] if word.startswith("--") else word[:2]
        if any(known.startswith(flag) and len(flag) > 1 for known in _NOT_FOR_SBATCH):  # sbatch takes abbreviations
            raise UsageError(f"{quoted(flag)} cannot be given, since a session is one job of our naming. Leave it out.")
    return words


def _items(text: str) -> list[str]:
    if len(text) > MAX_LENGTH:
        raise UsageError(f"The list is longer than {MAX_LENGTH:,} characters. Shorten it.")
    return [item.strip() for item in re.split("[,\n]", text) if item.strip()]
