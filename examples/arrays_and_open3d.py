"""Upsample a NumPy array and an Open3D cloud. Each result has the type of its input.

python examples/arrays_and_open3d.py        (needs the mesh extra, which installs Open3D)
"""

import numpy as np
import open3d

import pointup

upsampler = pointup.Upsampler()  # loads the model once for many calls

points = np.random.default_rng(0).normal(size=(1000, 3))
points /= np.linalg.norm(points, axis=1, keepdims=True)
dense = upsampler(points, ratio=4)
error = np.abs(np.linalg.norm(dense, axis=1) - 1).mean()
print(f"array: {points.shape} to {dense.shape}, on average {error:.5f} from the unit sphere")

cloud = open3d.geometry.TriangleMesh.create_torus().sample_points_uniformly(1000)
cloud.colors = open3d.utility.Vector3dVector((np.asarray(cloud.points) + 1.5) / 3)
dense_cloud = upsampler(cloud, count=5000, normals=True)
print(f"Open3D: {dense_cloud} Colors: {dense_cloud.has_colors()}. Normals: {dense_cloud.has_normals()}.")
