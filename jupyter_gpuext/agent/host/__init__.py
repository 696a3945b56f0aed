"""The machine itself: its hardware, its processes, its ports and streams to them."""
