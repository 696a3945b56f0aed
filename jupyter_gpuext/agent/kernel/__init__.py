"""Code that runs inside the box's kernel."""
