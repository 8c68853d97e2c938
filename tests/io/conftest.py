import itertools

import laspy
import numpy as np
import pytest

from pointup.cloud import PointCloud
from pointup.io import registry


@pytest.fixture
def rng():
    return np.random.default_rng(0)


@pytest.fixture
def read_content(tmp_path):
    """Read a file that holds this text or these bytes."""

    def read_content(name, content, **options):
        path = tmp_path / name
        path.write_bytes(content if isinstance(content, bytes) else content.encode())
        return registry.read(path, **options)

    return read_content


@pytest.fixture
def write_cloud(tmp_path):
    """Write a cloud to a new file with this suffix; return its path and the notes as one string."""
    numbers = itertools.count()

    def write_cloud(suffix, cloud):
        path = tmp_path / f"saved{next(numbers)}{suffix}"
        return path, "\n".join(registry.write(path, cloud))

    return write_cloud


@pytest.fixture
def scan(rng):
    """200 points with every standard attribute, and two custom ones."""
    normal = rng.normal(size=(200, 3))
    attributes = {
        "intensity": rng.integers(300, 4000, 200).astype(np.uint16),
        "color": rng.integers(0, 256, (200, 3)).astype(np.uint8),
        "normal": (normal / np.linalg.norm(normal, axis=1, keepdims=True)).astype(np.float32),
        "classification": rng.choice([2, 6], 200).astype(np.uint8),
        "synthetic": np.arange(200) >= 150,
        "temperature": rng.normal(size=200),
        "feature": rng.integers(-99, 99, (200, 2)).astype(np.int16),
    }
    return PointCloud(rng.integers(-9000, 9000, (200, 3)) / 1000, attributes)


@pytest.fixture
def add_generated_points(rng):
    """Add points as upsampling does: near the old ones, with their attributes, marked synthetic."""

    def add_generated_points(cloud, max_offset=0.01, **added):
        count = len(cloud)
        points = np.vstack([cloud.points, cloud.points + rng.uniform(-max_offset, max_offset, (count, 3))])
        attributes = {name: np.concatenate([values, values]) for name, values in cloud.attributes.items()}
        attributes |= {"synthetic": np.arange(2 * count) >= count, **added}
        return PointCloud(points, attributes, cloud.crs, cloud.sensor, cloud.header)

    return add_generated_points


@pytest.fixture
def write_geotiff_las(tmp_path):
    """Write a LAS 1.2 file with these GeoTIFF keys, whose values are integers or floats; return its path."""

    def write_geotiff_las(keys):
        entries, doubles = [], []
        for key, value in sorted(keys.items()):
            entries += [key, 34736, 1, len(doubles)] if isinstance(value, float) else [key, 0, 1, value]
            doubles += [value] if isinstance(value, float) else []
        las = laspy.create(point_format=1, file_version="1.2")
        las.x, las.y, las.z = np.eye(3)
        directory = np.array([1, 1, 0, len(keys), *entries], "<u2")
        las.vlrs.append(laspy.VLR("LASF_Projection", 34735, "", directory.tobytes()))
        if doubles:
            las.vlrs.append(laspy.VLR("LASF_Projection", 34736, "", np.array(doubles, "<f8").tobytes()))
        las.write(tmp_path / "keys.las")
        return tmp_path / "keys.las"

    return write_geotiff_las
