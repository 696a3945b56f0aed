"""Decide what to install on a box, and install it there."""
