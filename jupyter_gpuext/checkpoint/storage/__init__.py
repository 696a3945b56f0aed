"""Chunks and manifests: how they are stored, read and copied. Nothing here unpickles."""
