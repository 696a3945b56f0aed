"""Git on the box: read-only copies of the laptop's repositories, and the `git` command that guards them."""
