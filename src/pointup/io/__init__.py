"""Point cloud and mesh files: one module for each format."""
