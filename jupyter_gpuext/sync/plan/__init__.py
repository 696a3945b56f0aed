"""Decisions about which changes to make, together with which, and when. No I/O."""
