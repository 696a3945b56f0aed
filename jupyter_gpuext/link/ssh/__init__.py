"""SSH connections to a box, through asyncssh or through the system's client."""
