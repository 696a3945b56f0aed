"""Where boxes come from: the contract in `base.py`, the parts that providers share, and the providers themselves."""
