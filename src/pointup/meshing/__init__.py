"""Surface reconstruction, with every length derived from the point spacing."""

from pointup.io.mesh import write_mesh
from pointup.meshing.reconstruction import reconstruct

__all__ = ["reconstruct", "write_mesh"]
