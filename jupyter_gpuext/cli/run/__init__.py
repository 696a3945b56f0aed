"""`gpuext run`: a whole notebook or script on a box, once or for each combination of a sweep."""

from .command import run

__all__ = ["run"]
