"""The notebook's variables that a `%%gpu torchrun` cell reads, copied to each rank."""

from __future__ import annotations

import pickle
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import cloudpickle


def pack(variables: Mapping[str, Any], left_out: Callable[[str, Exception], None]) -> bytes:
    """In one piece, so that what is one object stays one."""
    try:
        return bytes(cloudpickle.dumps(dict(variables)))
    except Exception:
        usable = {}
    for name, value in variables.items():
        try:
            cloudpickle.dumps(value)
            usable[name] = value
        except Exception as error:
            left_out(name, error)
    return bytes(cloudpickle.dumps(usable))


def take(namespace: dict[str, Any]) -> None:
    with open(Path(namespace["__file__"]).with_name("variables"), "rb") as file:
        namespace.update(pickle.load(file))
