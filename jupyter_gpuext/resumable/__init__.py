"""`resumable` and the training callbacks. They run in the user's own process, and do nothing off a box."""
