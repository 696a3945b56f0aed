"""The box's own files: what cells wrote outside the folder, or to ignored paths in it."""
