"""A box that the hub is connected to, and the lease by which a session uses it."""
