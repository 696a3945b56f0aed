"""The hub may run from an environment inside a project, and must go on finding its code when that moves."""

from __future__ import annotations

import contextlib
import os
import sys
import sysconfig
from collections.abc import Callable
from pathlib import Path

_PACKAGE = __name__.partition(".")[0]


def follow_own_files(moved: Callable[[str], str]) -> None:
    """`moved` gives the place that a path would have now. Only paths that have really gone there are changed."""

    def found(path: str) -> str:
        new = moved(path)
        return new if new != path and not os.path.lexists(path) and os.path.lexists(new) else path

    if [*map(found, sys.path)] == sys.path:
        return
    sys.path[:] = map(found, sys.path)
    sys.path_importer_cache.clear()
    sys.executable, sys.prefix, sys.exec_prefix = map(found, (sys.executable, sys.prefix, sys.exec_prefix))
    places = sysconfig.get_config_vars()  # by which uv finds its program
    places.update({name: found(places[name]) for name in ("base", "platbase")})
    for name, module in list(sys.modules.items()):
        with contextlib.suppress(TypeError):  # not a module
            values = vars(module)
            if isinstance(values.get("__file__"), str):
                values["__file__"] = found(values["__file__"])
            if isinstance(values.get("__path__"), list):
                values["__path__"][:] = map(found, values["__path__"])
            if name.partition(".")[0] == _PACKAGE:
                values.update({key: Path(found(str(one))) for key, one in values.items() if isinstance(one, Path)})
