"""Saves a cell's plain loops and training while they run, with no change to the user's code."""
