"""Upsampling with the surface network."""
