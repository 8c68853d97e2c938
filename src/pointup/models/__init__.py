"""Stored models, and the backends that run them on arrays."""
