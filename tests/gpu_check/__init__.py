"""`scripts/gpu-check`. All but `plugin` and `benchmark` run before the project's dependencies are there."""
