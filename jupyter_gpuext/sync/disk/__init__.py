"""File-system operations that both scanning and writing use."""
