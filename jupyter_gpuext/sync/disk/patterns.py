"""One line of gitignore syntax.

As in git, a line speaks only of the path itself. pathspec lets `!data/` bring back all that is below, `data/.env` too.
"""

from __future__ import annotations

import fnmatch
import re
from collections.abc import Callable, Sequence
from typing import NamedTuple

_TRAILING_SPACES = re.compile(r"((?:\\.|[^\\])*?) *", re.DOTALL)


class Pattern(NamedTuple):
    """One compiled line of an ignore file."""

    #: A test for each name on the way down. None stands for any number of folders.
    steps: list[Callable[[str], object] | None]
    #: The regular expression for the last name.
    last_name: str
    #: Tries that name first, which rules out most paths at once.
    ends_well: Callable[[str], object]
    brings_back: bool
    folders_only: bool

    def matches(self, names: Sequence[str], is_dir: bool) -> bool:
        if (self.folders_only and not is_dir) or not self.ends_well(names[-1]):
            return False
        reached = {0}
        for step in self.steps:
            if step is None:
                reached = set(range(min(reached), len(names)))
            else:
                reached = {at + 1 for at in reached if at < len(names) and step(names[at])}
            if not reached:
                return False
        return len(names) in reached


def parse(line: str) -> Pattern | None:
    """None for a comment or a blank. Raises `ValueError` for a line that is no pattern."""
    if line.startswith("#"):
        return None
    trimmed = _TRAILING_SPACES.fullmatch(line)
    if not trimmed:
        raise ValueError(line)
    # To git, `./data` matches nothing. Here that would upload what was meant to stay home.
    text = re.sub(r"^\./", "/", trimmed[1].removeprefix("!"))
    globs = text.removesuffix("/").split("/")
    if not any(globs):
        return None
    globs = ["**", *globs] if len(globs) == 1 else globs[not globs[0] :]
    if globs[-1] == "**":
        globs.append("*")
    names = [None if glob == "**" else _translate(glob) for glob in globs]
    steps = [None if name is None else re.compile(name).match for name in names]
    last_name = _translate(globs[-1])
    return Pattern(list(steps), last_name, re.compile(last_name).match, line.startswith("!"), text.endswith("/"))


def below(folder: str, line: str) -> str:
    """A pattern from a subfolder's file, as it would be written at the top. `folder` is a pattern too."""
    text = re.sub(r"^\./", "/", line.removeprefix("!"))
    is_anchored = "/" in text.rstrip(" ").removesuffix("/")
    return "!" * line.startswith("!") + folder + ("/" if is_anchored else "/**/") + text.removeprefix("/")


def _translate(glob: str) -> str:
    def for_fnmatch(found: re.Match[str]) -> str:
        return "[!" if found[1] is None else f"[{found[1]}]" if found[1] in "*?[" else found[1]

    return fnmatch.translate(re.sub(r"\\(.)|\[\^", for_fnmatch, glob))
