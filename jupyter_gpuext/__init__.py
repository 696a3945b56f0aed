"""Run a notebook's cells on another machine, with its files and variables.

Every process of ours imports this module first, so it imports next to nothing itself.
"""

__version__ = "0.1.0"

TYPE_CHECKING = False
if TYPE_CHECKING:
    from .resumable.for_lightning import LightningCheckpoints as LightningCheckpoints
    from .resumable.for_transformers import TrainerCheckpoints as TrainerCheckpoints
    from .resumable.loop import resumable as resumable
else:
    # The first import of the folder `resumable` binds that name here. Undo it now, so that it stays the function's.
    __import__(f"{__name__}.resumable")
    globals().pop("resumable", None)


def load_ipython_extension(shell: object) -> None:
    """Register `%gpu` and `%%local`. IPython calls this on their first use, or on `%load_ext`."""
    from jupyter_gpuext.notebook.magic import register

    register(shell)


def _jupyter_server_extension_points() -> list[dict[str, str]]:
    return [{"module": "jupyter_gpuext.server_extension"}]


#: Imported at first use: this file runs as each kernel starts.
_LAZY = {"resumable": "loop", "TrainerCheckpoints": "for_transformers", "LightningCheckpoints": "for_lightning"}


def __getattr__(name: str) -> object:
    if name not in _LAZY:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(__import__(f"{__name__}.resumable.{_LAZY[name]}", fromlist=[name]), name)
