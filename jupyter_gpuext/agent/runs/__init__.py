"""Notebooks that the agent runs by itself, for `gpuext run --detach`, and the runs of a sweep."""
