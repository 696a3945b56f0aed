"""Capture and restore what cells change in the process, besides variables."""
