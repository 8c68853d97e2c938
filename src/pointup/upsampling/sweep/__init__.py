"""Geometric upsampling of spinning LiDAR sweeps."""
