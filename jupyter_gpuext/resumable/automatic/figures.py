"""The figures that a running cell has open in pyplot, which no variable need hold."""

from __future__ import annotations

import sys
from typing import Any


def still_open() -> list[Any]:
    """The current one comes last."""
    helpers = sys.modules.get("matplotlib._pylab_helpers")
    return [manager.canvas.figure for manager in helpers.Gcf.get_all_fig_managers()] if helpers else []


def close_all() -> None:
    """A figure opens itself as it loads, so the wake has opened these once already."""
    if still_open():
        sys.modules["matplotlib.pyplot"].close("all")


def reopen(figures: list[Any]) -> None:
    for figure in figures:
        sys.modules["matplotlib.pyplot"].figure(figure)
