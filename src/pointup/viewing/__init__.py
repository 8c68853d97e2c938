"""Rendering of point clouds to a PNG image or a self-contained HTML viewer."""

from pointup.viewing.camera import Camera
from pointup.viewing.viewer import view

__all__ = ["Camera", "view"]
