"""Keeps the project folder and a box's copy of it in sync."""
