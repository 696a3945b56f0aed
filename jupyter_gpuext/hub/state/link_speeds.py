"""How fast the laptop last uploaded: to each host of the user's, and to rented boxes as one."""

from __future__ import annotations

from ...home import Home
from ...model.targets import parse_target
from ...system import read_marker, write_marker

#: What a laptop is taken to upload, until that has been measured.
ASSUMED_BYTES_PER_S = 10e6
_FILE = "link-speeds"


def last_speed(home: Home, target: str) -> float | None:
    return _read(home).get(_place(target))


def note_speed(home: Home, target: str, bytes_per_s: float) -> None:
    write_marker(home.state / _FILE, _read(home) | {_place(target): bytes_per_s})


def _place(target: str) -> str:
    return "rented" if parse_target(target).wish else target


def _read(home: Home) -> dict[str, float]:
    found = read_marker(home.state / _FILE)
    speeds = found.items() if isinstance(found, dict) else ()
    return {place: speed for place, speed in speeds if isinstance(speed, float) and speed > 0}
