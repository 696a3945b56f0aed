"""The hub's HTTP server: its routes, their handlers, and the sessions' WebSocket."""
