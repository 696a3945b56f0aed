"""The clouds that are rented through SkyPilot, which runs in an environment of its own."""
