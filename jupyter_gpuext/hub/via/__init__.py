"""The laptop's side of `run --via`: hand a run to an always-on host, follow it there, and bring it home."""
