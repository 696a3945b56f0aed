"""GPU clouds on loopback: each vendor's HTTP API, with real SSH boxes behind it."""

from .clouds import Clouds
from .stock import Stock

__all__ = ["Clouds", "Stock"]
