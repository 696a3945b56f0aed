"""When the box saves its variables, and how the hub reads and fills its store."""

#: The CPU time up to which a checkpoint counts as cheap.
CHEAP_S = 0.025
