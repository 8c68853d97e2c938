"""What the ASPRS class of a point says about the thing that it samples."""

import numpy as np

from pointup.cloud import Array, PointCloud
from pointup.io.fields import match_fields

TERRAIN_CLASSES = (2, 8, 9, 11, 20)  # ground, model key point, water, road surface, ignored ground
WIRE_CLASSES = (13, 14, 16)  # guard wire, conductor, connector
NOISE_CLASSES = (7, 18)
VEGETATION_CLASSES = (3, 4, 5)
UNCLASSIFIED_CLASSES = (0, 1)


def get_numeric_field(cloud: PointCloud, standard_name: str) -> Array | None:
    """Return the (N,) values of a standard LAS field under any of its spellings, if they are numbers."""
    for name in match_fields(cloud.attributes, [standard_name]).values():
        values = cloud.attributes[name]
        if values.dtype.kind in "buif" and values.shape[1:] in ((), (1,)):
            return values.reshape(-1)
    return None


def detect_classes(cloud: PointCloud, codes: tuple[int, ...]) -> Array:
    """Return the (N,) mask of the points whose class is one of `codes`."""
    classes = get_numeric_field(cloud, "classification")
    return np.zeros(len(cloud), bool) if classes is None else np.isin(classes, codes)


def detect_vegetation(cloud: PointCloud) -> Array:
    """Return the (N,) mask of the points that their class or their pulse's returns mark as vegetation."""
    classes = get_numeric_field(cloud, "classification")
    return_counts = get_numeric_field(cloud, "number_of_returns")
    multiple_return_mask = np.zeros(len(cloud), bool) if return_counts is None else return_counts > 1
    if classes is None:
        return multiple_return_mask
    # Many surveys classify only the ground, and leave the vegetation unclassified.
    likely_mask = multiple_return_mask | np.isin(classes, TERRAIN_CLASSES).any()
    return np.isin(classes, VEGETATION_CLASSES) | (np.isin(classes, UNCLASSIFIED_CLASSES) & likely_mask)
