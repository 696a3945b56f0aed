"""Finds and ranks what there is to rent."""
