"""The kernel's process, and the queue of requests that it runs."""
