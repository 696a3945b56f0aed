"""The journal of the kernel's output, and its way to the hub."""
