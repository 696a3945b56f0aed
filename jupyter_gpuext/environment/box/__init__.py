"""The parts of the installer that run on a box."""
