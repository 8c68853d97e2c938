"""Upsampling of a file that may exceed memory. `pipeline.upsample_tiles` is the entry point."""
