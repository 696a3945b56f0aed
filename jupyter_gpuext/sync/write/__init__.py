"""Change one side's folder, and keep what was overwritten."""
