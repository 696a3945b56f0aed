"""A session's state machine, and the steps of attach, sleep, wake and recovery."""
