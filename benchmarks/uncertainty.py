"""Compare `uncertainty` with the true distance to the surface, on shapes and scans that no model trained on.

    python benchmarks/uncertainty.py [--model NAME ...] [--meshes PATH]

Errors are divided by each cloud's mean, so that clouds in different units can be pooled. A scan is a ray
cast of a generated scene, thinned to 6,000 points, with noise of 0.1 spacings along its rays.
"""

import argparse
from pathlib import Path

import numpy as np
from scipy.spatial import KDTree
from validation import TRACKS, load_validation_shapes, sample_input

import pointup
from pointup.ops.mesh_bvh import compute_point_mesh_distance
from pointup.training.data.csg_shapes import generate_csg_shape
from pointup.training.data.organic_shapes import generate_organic_shape
from pointup.training.data.scanner import cast_scene, generate_scene

SEED = 778  # other shapes than those on which the calibration factor was chosen
SCAN_COUNT, SCAN_POINT_COUNT, SCAN_NOISE = 12, 6000, 0.1
QUANTILE_EDGES = (0, 0.2, 0.4, 0.6, 0.8, 0.9, 1)


def simulate_scans(rng):
    """Yield noisy scans with their meshes. Foliage is omitted, since it has no surface to compare with."""
    count = 0
    while count < SCAN_COUNT:
        scene = generate_scene(rng, [generate_csg_shape, generate_organic_shape])
        hits = cast_scene(scene._replace(crowns=np.empty((0, 4))), rng).reshape(-1, 7)[:, :3]
        hits = hits[np.isfinite(hits[:, 0])]
        if len(hits) > 5 * SCAN_POINT_COUNT:
            points = rng.permutation(hits)[:SCAN_POINT_COUNT]
            spacing = KDTree(points).query(points, [17])[0] * np.sqrt(np.pi / 16)
            rays = points / np.linalg.norm(points, axis=1, keepdims=True)
            count += 1
            yield (
                pointup.PointCloud(scene.sensor + points + rays * rng.normal(0, SCAN_NOISE * spacing)),
                scene.mesh,
            )


def measure_errors(upsampler, sparse, mesh):
    """Return the expected and the actual error of each generated point."""
    dense = upsampler(sparse, resample=True, uncertainty=True)
    return dense.attributes["uncertainty"], compute_point_mesh_distance(dense.points, mesh)[0]


def compute_top_decile_recall(expected, actual):
    """Return the error in the top tenth by `expected`, as a fraction of that in the top tenth by `actual`."""
    count = len(actual) // 10
    return actual[np.argsort(expected)[-count:]].sum() / np.sort(actual)[-count:].sum()


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--model", nargs="*", default=["default"])
    parser.add_argument("--meshes", type=Path)
    arguments, rng = parser.parse_args(), np.random.default_rng(SEED)
    meshes = load_validation_shapes(arguments.meshes, rng)
    inputs = {
        name: [(sample_input(mesh, TRACKS[f"{name}-4x"], rng), mesh) for mesh in meshes]
        for name in ("even", "random", "noisy")
    }
    inputs["simulated scans"] = list(simulate_scans(rng))
    for model in arguments.model:
        upsampler, pooled = pointup.Upsampler(model), []
        print(f"\n| `{model}` | mean uncertainty over mean error | top-tenth recall |\n| --- | --- | --- |")
        for name, cases in inputs.items():
            results = [np.array(measure_errors(upsampler, *case), float) for case in cases]
            pooled += [errors / errors[1].mean() for errors in results]
            ratio = np.mean([expected.mean() / actual.mean() for expected, actual in results])
            recall = np.mean([compute_top_decile_recall(*errors) for errors in results])
            print(f"| {name} | {ratio:.2f} | {recall:.0%} |")
        errors = np.concatenate(pooled, axis=1)
        bins = np.split(
            errors[:, errors[0].argsort()], (np.array(QUANTILE_EDGES[1:-1]) * errors.shape[1]).astype(int), 1
        )
        print("\n| percentile of uncertainty | mean uncertainty | mean error |\n| --- | --- | --- |")
        for low, high, values in zip(QUANTILE_EDGES, QUANTILE_EDGES[1:], bins, strict=False):
            print(
                f"| {100 * low:.0f} to {100 * high:.0f} | {values[0].mean():.2f} | {values[1].mean():.2f} |"
            )


if __name__ == "__main__":
    main()
