"""`%conda` on a box, whose environment is not conda's."""

from __future__ import annotations

import functools
import importlib
import shlex
from typing import Any

from IPython.core.magics.packaging import PackagingMagics

from ...environment.box import conda
from ...model.errors import UsageError

NAMES = ("conda", "mamba", "micromamba")


def install(shell: Any) -> None:
    """Each keeps IPython's summary, so that `%quickref` reads as on the laptop."""
    for name in NAMES:
        magic = functools.partial(conda_magic)
        summary = (getattr(PackagingMagics, name, PackagingMagics.conda).__doc__ or "").partition("\n")[0]
        magic.__doc__ = f"{summary}\n\n{conda_magic.__doc__}"
        shell.register_magic_function(magic, "line", name)


def conda_magic(line: str) -> None:
    """On a box, only `install PACKAGE…` works. The packages are installed again on each later box."""
    try:
        verb, *arguments = shlex.split(line) or [""]
    except ValueError:
        raise UsageError("A quote is not closed. Close it and try again.") from None
    arguments = [word for word in arguments if word not in ("-y", "--yes")]
    if verb != "install" or not arguments or {"-n", "--name", "-p", "--prefix"} & set(arguments):
        raise UsageError("On a box, only `%conda install PACKAGE…` works, and only into the box's own environment.")
    print("Installing with micromamba…", flush=True)
    conda.install(arguments, for_user=True)
    importlib.invalidate_caches()
    print("Done.")
