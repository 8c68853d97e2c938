"""Accuracy metrics and benchmarks for upsampled clouds, from any tool."""
