"""Whether the box is in use, and the last save before it goes."""
