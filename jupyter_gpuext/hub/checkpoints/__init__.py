"""A session's checkpoints on the laptop or in a bucket, and their transfer."""
