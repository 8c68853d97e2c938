"""Geometric operators on arrays: neighbor search, local frames, sampling and repulsion."""
