"""The kernel's working directory and import paths, where they lie outside the folder."""

from __future__ import annotations

import contextlib
import functools
import itertools
import os
import sys
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path

from ...checkpoint.storage.listing import is_anchored, is_within
from ...checkpoint.storage.manifest import Whereabouts
from ...model.text import printable
from ..own_files import by_hand
from ..own_files.places import Places
from ..own_files.scope import is_in_a_cache


class KernelPlaces:
    """Saves them by names that mean the same on another box. The laptop's kernel never gets them."""

    def __init__(self, folder: Path, root: Path) -> None:
        self._places = Places(folder, root)
        self._given = {entry for entry in sys.path if os.path.isabs(entry)} - {str(folder)}
        self._not_outside = (str(folder), *(str(root / part) for part in ("env", "conda", "code", "state")))
        self._module_folders = functools.lru_cache(maxsize=1)(self._find_module_folders)

    def capture(self) -> Whereabouts | None:
        found = Whereabouts()
        with contextlib.suppress(OSError):
            found.cwd = self._name_of(os.getcwd())
            added = (entry for entry in sys.path if entry not in self._given)
            found.sys_path = self._names_of(added)
            found.leading = len(self._names_of(itertools.takewhile(lambda entry: entry not in self._given, sys.path)))
        found.module_folders = self._module_folders(len(sys.modules))
        return found if found != Whereabouts() else None

    def in_caches(self, named_files: Mapping[str, list[str]]) -> dict[str, str]:
        """The variables that only name a download, such as kagglehub makes, with a warning for each."""
        kept = functools.cache(lambda: list(by_hand.in_caches(self._places.home)))
        return {
            name: f"{printable(path)} is in a cache, which the next box lacks"
            for name, paths in named_files.items()
            for path in reversed(paths)
            if is_in_a_cache(self._places.name_of(path)) and not any(is_within(path, top) for top in kept())
        }

    @contextlib.contextmanager
    def restoring(self, saved: Whereabouts | None, notices: list[str]) -> Iterator[None]:
        """The variables load inside this."""
        saved = saved or Whereabouts()
        for path in self._paths_of([saved.cwd] if saved.cwd else []):
            try:
                os.chdir(path)
            except OSError as error:
                notices.append(f"Cells cannot go on in {path}: {error.strerror}. Use `%cd` to choose another folder.")
        sys.path.extend([path for path in self._paths_of(saved.sys_path[saved.leading :]) if path not in sys.path])
        sys.path[:0] = [path for path in self._paths_of(saved.sys_path[: saved.leading]) if path not in sys.path]
        # A module that was imported before a `%cd` is not on the path any more.
        borrowed = [path for path in self._paths_of(saved.module_folders) if path not in sys.path]
        sys.path.extend(borrowed)
        try:
            yield
        finally:
            sys.path[:] = [entry for entry in sys.path if entry not in borrowed]

    def _name_of(self, path: str) -> str | None:
        is_outside = not any(is_within(path, top) for top in self._not_outside) and "site-packages" not in path
        return self._places.name_of(path) if is_outside else None

    def _names_of(self, entries: Iterable[object]) -> list[str]:
        paths = (os.path.abspath(entry) for entry in entries if isinstance(entry, str) and entry)
        return list(filter(None, map(self._name_of, paths)))

    def _paths_of(self, names: list[str]) -> list[str]:
        return [self._places.path_of(name) for name in names if is_anchored(name)]

    def _find_module_folders(self, modules_loaded: int) -> list[str]:
        """`modules_loaded` is only there to expire the cache."""
        found = set()
        for name, module in list(sys.modules.items()):
            with contextlib.suppress(AttributeError):
                # Not `module.__file__`, which would load a lazy module.
                file = object.__getattribute__(module, "__dict__").get("__file__")
                if isinstance(file, str) and file.startswith("/") and not file.startswith(tuple(self._given)):
                    found.add(file.rsplit("/", 1 + name.count(".") + file.endswith("__init__.py"))[0])
        return sorted(self._names_of(found))
