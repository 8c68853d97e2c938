"""Text tables, and the ASCII forms of the other formats."""
