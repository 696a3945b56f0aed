"""What cells changed in imported modules and classes."""
