"""The pickler and the unpickler, and the state that one save or load shares."""
