"""Upsampling of a cloud in memory. `pipeline.run_upsampling` is the entry point."""
