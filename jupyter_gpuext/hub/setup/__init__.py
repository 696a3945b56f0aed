"""Gives a box its Python, packages, secrets and data."""
