"""Finds providers by their entry points."""

from __future__ import annotations

import functools
from importlib.metadata import EntryPoint, entry_points
from pathlib import Path

from ..model.errors import GpuextError
from ..model.text import last_lines
from .base import Provider

ENTRY_POINT_GROUP = "jupyter_gpuext.providers"


class Providers:
    """The installed providers by name, each loaded on first use."""

    def __init__(self, state: Path) -> None:
        self._state = state
        self._loaded: dict[str, Provider] = {}

    @functools.cached_property
    def _points(self) -> dict[str, EntryPoint]:
        return {point.name: point for point in entry_points(group=ENTRY_POINT_GROUP)}

    def __getitem__(self, name: str) -> Provider:
        if name not in self._loaded:
            if name not in self._points:
                raise GpuextError(f"The provider {name} is not installed. Install it again with pip.")
            try:
                provider: Provider = self._points[name].load()(self._state / name)
                provider.capabilities.rents  # noqa: B018 (fails here, by name, and not in every search)
            except Exception as error:
                raise GpuextError(
                    f"The provider {name} does not load: {last_lines(repr(error), 1)}. Upgrade or remove its package."
                ) from None
            self._loaded[name] = provider
        return self._loaded[name]

    def clouds(self) -> tuple[dict[str, Provider], dict[str, str]]:
        """Those that rent, and why each of the broken ones is left out."""
        working = {}
        broken = {}
        for name in sorted(self._points):
            try:
                working[name] = self[name]
            except GpuextError as error:
                broken[name] = str(error)
        return {name: provider for name, provider in working.items() if provider.capabilities.rents}, broken
