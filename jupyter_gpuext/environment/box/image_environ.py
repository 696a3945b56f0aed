"""On a box: the image's own variables, which a container's SSH logins do not inherit."""

from __future__ import annotations

import contextlib
import os
import re
import sys
from pathlib import Path

from ...model.box_files import IMAGE_ENVIRON
from ..recipe import IMAGE_BIN
from . import box_root

_OF_A_LOGIN = {"HOME", "USER", "LOGNAME", "SHELL", "PWD", "OLDPWD", "SHLVL", "TERM", "_", "VIRTUAL_ENV", "PYTHONHOME"}
#: These describe the image's Python and its packages. Where to get packages from holds for ours too.
_OF_ITS_PYTHON = re.compile(
    r"(PYTHON|PIP_|UV_|CONDA_|VIRTUALENV_|_CE_)(?!.*(INDEX|FIND_LINKS|CONFIG_FILE|CERT|TLS|PROXY|TIMEOUT|HOST|UNBUFFERED)).*"
    r"|HF_HUB_ENABLE_HF_TRANSFER|PYTORCH_(VERSION|BUILD_.*)"
)
#: A wheel brings its own of these, and the search path would win over them.
_TOOLKIT = ("libcublas*", "libcudart*", "libcudnn*", "libnccl*", "libnvJitLink*", "libcusparse*", "libtorch*")


def applied() -> dict[str, str]:
    """This process's variables under the image's, and both search paths."""
    image = {}
    with contextlib.suppress(OSError):
        entries = (
            os.fsdecode(entry).partition("=") for entry in (Path.home() / IMAGE_ENVIRON).read_bytes().split(b"\0")
        )
        image = {name: value for name, _, value in entries if name.isidentifier() and name not in _OF_A_LOGIN}
    paths = f"{image.get('PATH', '')}:{os.environ.get('PATH', os.defpath)}".split(":")
    if box_root.plan()["layered"]:
        paths = [IMAGE_BIN] * (os.path.realpath(IMAGE_BIN) == os.path.realpath(f"{sys.base_prefix}/bin")) + paths
    else:
        image = {name: value for name, value in image.items() if not _OF_ITS_PYTHON.fullmatch(name)}
    environ = {**os.environ, **image, "PATH": ":".join(dict.fromkeys(filter(None, paths)))}
    if "LD_LIBRARY_PATH" in environ and not (box_root.plan()["layered"] or box_root.recall("image", None)):
        folders = filter(None, environ.pop("LD_LIBRARY_PATH").split(":"))
        if kept := [folder for folder in folders if not _hides_a_wheels_libraries(Path(folder))]:
            environ["LD_LIBRARY_PATH"] = ":".join(kept)
    return environ


def _hides_a_wheels_libraries(folder: Path) -> bool:
    """The driver's own folder stays, unless it is one that is searched anyway."""
    is_drivers = any(folder.glob("libcuda.so.*")) and not folder.name.endswith("-linux-gnu")
    return not is_drivers and any(any(folder.glob(pattern)) for pattern in _TOOLKIT)
