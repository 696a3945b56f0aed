"""Before each cell, reload the folder's modules whose source has changed.

`%autoreload` would stat every installed module for each cell, and misses a file that gets an older time.
"""

from __future__ import annotations

import importlib.machinery as machinery
import os
import sys
import traceback
from collections.abc import Callable
from importlib import reload
from pathlib import Path
from types import CodeType
from typing import Any, NamedTuple

from ...checkpoint.modules.project_modules import plain_globals
from ...sync.disk.stamps import digest_of, stamp_of, unsettled_for_s


class _Source(NamedTuple):
    path: str
    stamp: int | None
    digest: str


class _Importing(machinery.ModuleSpec):
    """Notes the module's globals as its import ends. Wrapping `exec_module` would show in every traceback of one."""

    def __setattr__(self, name: str, value: object) -> None:
        super().__setattr__(name, value)
        if name == "_initializing" and not value:
            vars(self.loader)["plain_globals"] = plain_globals(sys.modules.get(self.name))
            self.__class__ = machinery.ModuleSpec  # type: ignore[assignment]


class Reloader:
    """Notes the source of each module that is imported from the folder, and reloads those that change."""

    def __init__(self, folder: Path, is_off: Callable[[], bool]) -> None:
        self._folder = folder.resolve()
        self._is_off = is_off
        #: By module, as each was when it was last run.
        self._sources: dict[str, _Source] = {}
        #: Modules whose new source failed, and how.
        self._broken: dict[str, str] = {}
        self._old_objects: dict[Any, Any] = {}
        self._finders: list[machinery.FileFinder] = []

    def install(self, shell: Any) -> None:
        sys.path_hooks.insert(0, self._finder_for)
        for entry in [entry for entry in sys.path_importer_cache if self._is_ours(entry)]:
            del sys.path_importer_cache[entry]
        shell.events.register("pre_run_cell", self._before_cell)

    def _is_ours(self, entry: str) -> bool:
        path = Path(os.path.realpath(entry))
        return path.is_relative_to(self._folder) and "site-packages" not in path.relative_to(self._folder).parts

    def _finder_for(self, entry: str) -> machinery.FileFinder:
        if not os.path.isdir(entry or ".") or not self._is_ours(entry):
            raise ImportError("not in the synced folder")
        sources = self._sources
        broken = self._broken

        class SourceLoader(machinery.SourceFileLoader):
            def get_code(self, fullname: str) -> CodeType | None:
                """A reload passes over the bytecode, which knows its source only by size and second."""
                is_reload = fullname in sources
                sources[fullname], data = _read(self.path)
                self.source_digest = sources[fullname].digest
                broken.pop(fullname, None)
                return self.source_to_code(data, self.path) if is_reload else super().get_code(fullname)

            def create_module(self, spec: machinery.ModuleSpec) -> None:
                if type(spec) is machinery.ModuleSpec:
                    spec.__class__ = _Importing

            def __reduce__(self) -> tuple[Any, ...]:
                return machinery.SourceFileLoader, (self.name, self.path)

        finder = machinery.FileFinder(
            entry,
            (machinery.ExtensionFileLoader, machinery.EXTENSION_SUFFIXES),
            (SourceLoader, machinery.SOURCE_SUFFIXES),
            (machinery.SourcelessFileLoader, machinery.BYTECODE_SUFFIXES),
        )
        self._finders.append(finder)
        return finder

    def _before_cell(self, info: object) -> None:
        for finder in self._finders:
            finder.invalidate_caches()
        edited = [name for name in list(self._sources) if self._was_edited(name)]
        if (not edited and not self._broken) or self._is_off():
            return
        # `sys.modules` has each module after those that it imports.
        for name in [name for name in list(sys.modules) if name in edited]:
            self._reload(name)
        for name, why in self._broken.items():
            print(f"{name} could not be reloaded, so its old code runs.\n{why}", file=sys.stderr)

    def _was_edited(self, name: str) -> bool:
        known = self._sources[name]
        if name not in sys.modules:
            del self._sources[name]
            self._broken.pop(name, None)
            return False
        try:
            if stamp_of(os.stat(known.path)) == known.stamp:
                return False
            now, _ = _read(known.path)
        except OSError:
            return False
        if now.digest == known.digest:
            self._sources[name] = now
        return now.digest != known.digest

    def _reload(self, name: str) -> None:
        from IPython.extensions.autoreload import superreload

        module = sys.modules[name]
        before = dict(vars(module))

        def reload_in_place(_: object) -> object:
            vars(module).update({key: value for key, value in before.items() if key in ("__spec__", "__path__")})
            return reload(module)

        try:
            superreload(module, reload_in_place, self._old_objects)
        except BaseException as error:
            vars(module).update(before)
            self._broken[name] = "".join(traceback.format_exception_only(error)).rstrip()
        else:
            # A package's submodules are set on it by their import, which does not happen again.
            submodules = {key: value for key, value in before.items() if f"{name}.{key}" in sys.modules}
            vars(module).update(submodules | vars(module))


def _read(path: str) -> tuple[_Source, bytes]:
    info = os.stat(path)
    stamp = None if unsettled_for_s(info) else stamp_of(info)
    data = Path(path).read_bytes()
    return _Source(path, stamp, digest_of(data)), data
