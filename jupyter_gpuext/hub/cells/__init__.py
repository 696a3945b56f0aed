"""A session's requests on their way to the box, and its output on the way back."""
