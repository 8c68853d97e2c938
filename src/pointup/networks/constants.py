"""The constants of the surface network, which its CPU kernels read without PyTorch."""

GRADIENT_EPSILON = 0.05  # keeps the distance finite where the gradient vanishes
STATE_SIZE = 20  # a quadric (10), and the frame (9) and local scale (1) that it is expressed in
EDGE_FEATURE_COUNT = 30
MAX_SCALE_RATIO = 16.0  # between neighbors; only clusters of near-duplicates exceed it
MESSAGE_SCALE = 0.25
PLANE_QUADRIC = (0.0, 0.0, 0.0, 1.0, 0.0, 0.0, 0.0, 0.0, 0.0, 0.0)  # z = 0
FLAT_DISK_PATCH = ((0.0, 0.0, 0.0), (0.4, 0.0, 0.0), (0.0, 0.4, 0.0), *[(0.0, 0.0, 0.0)] * 3)
MEAN_PATCH_AREA = 0.4  # in squared local scales
OUTPUT_GAIN = 0.3
