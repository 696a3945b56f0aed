"""What the box is told of the laptop's repositories. `agent/git/` builds its copies from that."""
