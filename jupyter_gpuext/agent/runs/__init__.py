"""Notebooks that the agent runs by itself, for `gpuext run --detach`."""
