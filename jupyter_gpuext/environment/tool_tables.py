"""Puts Poetry's and Pixi's ways to name a dependency into the standard one, with a source as uv would write it."""

from __future__ import annotations

import re
from collections.abc import Iterator
from typing import Any, NamedTuple

from packaging.version import Version

_OF_A_SOURCE = ("git", "rev", "tag", "branch", "subdirectory", "url", "path", "editable")


class Dependency(NamedTuple):
    """A requirement, and where it comes from if not from an index."""

    name: str
    line: str
    source: dict[str, Any]


def dependencies(table: dict[str, Any]) -> Iterator[Dependency]:
    """Of `[tool.poetry.dependencies]` or Pixi's `[pypi-dependencies]`."""
    for name, given in table.items():
        choices = given if isinstance(given, list) else [given]
        for choice in choices:
            entry = {"version": choice} if isinstance(choice, str) else choice
            if name == "python" or entry.get("optional"):
                continue
            extras = f"[{','.join(entry['extras'])}]" if entry.get("extras") else ""
            source = {key: entry[key] for key in _OF_A_SOURCE if key in entry}
            if entry.get("develop"):
                source["editable"] = True
            yield Dependency(name, f"{name}{extras}{_specifier(entry.get('version', '*'))}{_marker(entry)}", source)


def conda_specs(table: dict[str, Any]) -> Iterator[str]:
    """Of Pixi's `[dependencies]`. A build string is left out, as it may be that of the laptop's platform."""
    for name, given in table.items():
        entry = {"version": given} if isinstance(given, str) else given
        channel = f"{entry['channel']}::" if "channel" in entry else ""
        version = entry.get("version", "*").replace(" ", "")
        yield f"{channel}{name} {version}".removesuffix(" *")


def pixi_parts(table: dict[str, Any]) -> list[dict[str, Any]]:
    """The tables that hold on a Linux box, the most particular last."""
    return [table, *(table.get("target", {}).get(name, {}) for name in ("unix", "linux", "linux-64"))]


def _marker(entry: dict[str, Any]) -> str:
    conditions = [f"({entry['markers']})"] if "markers" in entry else []
    conditions += [f"sys_platform == '{entry['platform']}'"] if "platform" in entry else []
    for sign, version in re.findall(r"([<>=!~]+)([^,]+)", _specifier(entry.get("python", "*"))):
        conditions.append(f"python_version {sign} '{version}'")
    return f"; {' and '.join(conditions)}" * bool(conditions)


def _specifier(constraint: str) -> str:
    """The standard has no "or", so such a choice is left to the lock file and the laptop's version."""
    parts = []
    for sign, text in re.findall(r"([\^~<>=!]*)\s*(\d[\w.*!+-]*)", "" if "|" in constraint else constraint):
        if sign not in ("^", "~"):
            parts.append(f"{'==' if sign in ('', '=') else sign}{text}")
            continue
        release = Version(text).release
        last = len(release) - 1
        fixed = min(1, last) if sign == "~" else next((at for at, number in enumerate(release) if number), last)
        parts.append(f">={text},<{'.'.join(map(str, [*release[:fixed], release[fixed] + 1]))}")
    return ",".join(parts)
