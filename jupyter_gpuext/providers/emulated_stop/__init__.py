"""Stop and start for clouds that have neither: the work is copied to storage, and a new machine reads it back."""
