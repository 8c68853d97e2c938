"""Normal estimation by principal component analysis (PCA), and normal orientation."""

from typing import TYPE_CHECKING

import numpy as np

from pointup.cloud import Array
from pointup.ops.jit import kernel
from pointup.ops.vectors import compute_lengths, dot, normalize_vectors
from pointup.ops.visibility import estimate_side_visibility

if TYPE_CHECKING:
    from scipy.sparse import csr_array

JACOBI_CYCLE_COUNT = 5  # three or four usually converge
JACOBI_BATCH_SIZE = 32
ORIENTATION_NEIGHBOR_COUNT = 8  # nearest neighbors that a normal's orientation propagates to
# An edge's residual is the sine by which it deviates from a circular arc that is tangent at both its points.
MIN_RESIDUAL_TOLERANCE = 0.15
RESIDUAL_TOLERANCE_PER_ROUGHNESS = 6.0  # roughness is the local mean of a point's second-smallest residual
MIN_DEPTH_TOLERANCE = 0.05  # in disk radii; thinner walls are treated as one sheet
# Visibility tells inside from outside only if little of the surface is exposed on both sides.
CLOSED_TWO_SIDED_FRACTION, OPEN_TWO_SIDED_FRACTION = 0.25, 0.5
DEFERRED_MERGE_FRACTION = 0.3  # of the clusters in each round; those with the weakest evidence wait for more


def estimate_normals(neighborhoods: Array) -> Array:
    """Estimate the (N, 3) unoriented unit normals of the least-squares planes of (N, K, 3) points."""
    offsets = neighborhoods[:, 1:] - neighborhoods[:, :1]
    return compute_principal_axes(offsets, np.ones(offsets.shape[:2], offsets.dtype))[:, 2]


def compute_principal_axes(offsets: Array, weights: Array) -> Array:
    """Compute the weighted PCA of each point and its neighbors.

    Args:
        offsets: (N, K, 3) vectors from each point to its neighbors.
        weights: (N, K) weights of the neighbors. The point itself has weight 1.

    Returns:
        (N, 3, 3) unit row vectors in order of decreasing variance. The last row is the unoriented normal.
    """
    return compute_eigenvectors_3x3(_compute_scatter_matrices(offsets, weights))


@kernel
def _compute_scatter_matrices(offsets: Array, weights: Array) -> Array:
    """Compute the (N, 3, 3) scatter matrices about the weighted means."""
    scatter = np.empty((len(offsets), 3, 3), offsets.dtype)
    for i in range(len(offsets)):
        total_weight, sx, sy, sz, xx, yy, zz, xy, yz, zx = 1.0, 0.0, 0.0, 0.0, 0.0, 0.0, 0.0, 0.0, 0.0, 0.0
        for k in range(offsets.shape[1]):
            x, y, z = np.float64(offsets[i, k, 0]), np.float64(offsets[i, k, 1]), np.float64(offsets[i, k, 2])
            wx, wy, wz = weights[i, k] * x, weights[i, k] * y, weights[i, k] * z
            total_weight, sx, sy, sz = total_weight + weights[i, k], sx + wx, sy + wy, sz + wz
            xx, yy, zz, xy, yz, zx = (
                xx + wx * x,
                yy + wy * y,
                zz + wz * z,
                xy + wx * y,
                yz + wy * z,
                zx + wz * x,
            )
        mx, my, mz = sx / total_weight, sy / total_weight, sz / total_weight
        scatter[i, 0, 0], scatter[i, 1, 1], scatter[i, 2, 2] = xx - sx * mx, yy - sy * my, zz - sz * mz
        scatter[i, 0, 1] = scatter[i, 1, 0] = xy - sx * my
        scatter[i, 1, 2] = scatter[i, 2, 1] = yz - sy * mz
        scatter[i, 2, 0] = scatter[i, 0, 2] = zx - sz * mx
    return scatter


@kernel
def compute_eigenvectors_3x3(matrices: Array) -> Array:
    """Compute the eigenvectors of (N, 3, 3) symmetric `matrices`, as rows in order of decreasing eigenvalue.

    The cyclic Jacobi method is many times faster than LAPACK at this size. It rotates a batch of matrices
    at once, so that the loop over the batch is vectorized.
    """
    eigenvectors = np.empty_like(matrices)
    # Entry p of `off_diagonal` couples the axes p and p + 1.
    diagonal, off_diagonal = np.zeros((3, JACOBI_BATCH_SIZE)), np.zeros((3, JACOBI_BATCH_SIZE))
    axes = np.zeros((3, 3, JACOBI_BATCH_SIZE))
    for start in range(0, len(matrices), JACOBI_BATCH_SIZE):
        batch_size = min(len(matrices) - start, JACOBI_BATCH_SIZE)
        for i in range(batch_size):
            for p in range(3):
                diagonal[p, i] = matrices[start + i, p, p]
                off_diagonal[p, i] = matrices[start + i, p, (p + 1) % 3]
                for x in range(3):
                    axes[p, x, i] = p == x
        for _ in range(3 * JACOBI_CYCLE_COUNT):  # rotate the axes 0 and 1, then shift the three cyclically
            for i in range(JACOBI_BATCH_SIZE):
                a, b, c, pivot = diagonal[0, i], diagonal[1, i], diagonal[2, i], off_diagonal[0, i]
                half_gap = (b - a) / 2
                divisor = half_gap + np.copysign(np.sqrt(half_gap * half_gap + pivot * pivot), half_gap)
                is_rotated = abs(pivot) > 1e-9 * (a + b + c)
                tangent = (pivot if is_rotated else 0.0) / (divisor if is_rotated else 1.0)
                cosine = 1 / np.sqrt(1 + tangent * tangent)
                sine, bc, ca = tangent * cosine, off_diagonal[1, i], off_diagonal[2, i]
                diagonal[0, i], diagonal[1, i], diagonal[2, i] = b + tangent * pivot, c, a - tangent * pivot
                off_diagonal[0, i], off_diagonal[1, i] = sine * ca + cosine * bc, cosine * ca - sine * bc
                off_diagonal[2, i] = 0
                for x in range(3):
                    first, second = axes[0, x, i], axes[1, x, i]
                    axes[0, x, i], axes[1, x, i] = sine * first + cosine * second, axes[2, x, i]
                    axes[2, x, i] = cosine * first - sine * second
        for i in range(batch_size):
            for p in range(3):
                rank = 0
                for q in range(3):
                    rank += (diagonal[q, i] > diagonal[p, i]) | ((diagonal[q, i] == diagonal[p, i]) & (q < p))
                for x in range(3):
                    eigenvectors[start + i, rank, x] = axes[p, x, i]
    return eigenvectors


def orient_normals_toward(normals: Array, directions: Array) -> Array:
    """Flip each of the (N, 3) `normals` whose dot product with its row of `directions` is negative."""
    return np.where(dot(normals, directions)[:, None] < 0, -normals, normals)


def compute_normal_signs(
    points: Array, normals: Array, neighbors: Array, directions: Array | None = None
) -> Array:
    """Compute (N,) factors, 1 or -1, that orient `normals` out of closed shapes and up from open terrain.

    Each edge of the neighbor graph votes on whether its two normals agree, and each point on which of its
    sides is outside. Summing the votes between regions keeps one wrong edge from flipping a whole wall.

    Args:
        points: (N, 3) distinct points.
        normals: (N, 3) unoriented unit normals.
        neighbors: (N, K) indices of each point's nearest neighbors.
        directions: (N, 3) vectors on the known outer side, or zero where it is unknown. The length is the
            weight of the vote, where an edge has at most 1. By default, the outer side is the visible one.
    """
    from scipy.sparse import coo_array  # slow to import, and most runs orient nothing

    point_count = len(points)
    edge_votes, tolerances, edge_lengths = _compute_edge_votes(points, normals, neighbors)
    if directions is not None and directions.any():
        point_votes = dot(normals, directions)
    else:
        radii = edge_lengths[neighbors].mean(1) / 1.2  # about one spacing
        point_votes = _compute_visibility_votes(points, normals, radii, tolerances)

    # An extra node stands for the outside, so that the points' votes are edges too.
    starts = np.repeat(np.arange(point_count, dtype=np.int32), neighbors.shape[1] + 1)
    ends = np.column_stack([neighbors, np.full(point_count, point_count)]).astype(np.int32).ravel()
    votes = np.column_stack([edge_votes, point_votes]).astype(np.float32).ravel()
    signs, labels = _contract_signed_graph(coo_array((votes, (starts, ends)), (point_count + 1,) * 2).tocsr())
    signs, unanchored_mask, labels = signs[:-1] * signs[-1], labels[:-1] != labels[-1], labels[:-1]

    # A region with no vote on its outer side faces away from its centroid, and up.
    coordinate_sums = np.stack([np.bincount(labels, coordinates) for coordinates in points.T], 1)
    radial_directions = normalize_vectors(
        points - coordinate_sums[labels] / np.bincount(labels)[labels, None]
    )
    outward_scores = np.bincount(labels, signs * (dot(normals, radial_directions) + 0.5 * normals[:, 2]))
    return np.where(unanchored_mask & (outward_scores[labels] < 0), -signs, signs)


def _compute_edge_votes(points: Array, normals: Array, neighbors: Array) -> tuple[Array, Array, Array]:
    """Return (N, K) votes in [-1, 1] that two normals agree, (N,) noise tolerances and mean edge lengths."""
    cosines, agreements, residuals, lengths = np.empty((4, *neighbors.shape), np.float32)
    for k, neighbor_indices in enumerate(neighbors.T):
        offsets, end_normals = points[neighbor_indices] - points, normals[neighbor_indices]
        lengths[:, k], edge_directions = compute_lengths(offsets), normalize_vectors(offsets)
        start_slopes, end_slopes = dot(normals, edge_directions), dot(end_normals, edge_directions)
        cosines[:, k] = dot(normals, end_normals)
        # One normal is reflected in the edge's bisecting plane, which is exact on any circular arc.
        agreements[:, k] = cosines[:, k] - 2 * start_slopes * end_slopes
        residuals[:, k] = np.abs(start_slopes + np.sign(agreements[:, k]) * end_slopes)
    # Edges across a thin wall have large residuals, so only the smallest ones measure the noise.
    roughness = np.partition(residuals, 1, axis=1)[:, 1][neighbors].mean(1)[neighbors].mean(1)
    tolerances = RESIDUAL_TOLERANCE_PER_ROUGHNESS * roughness
    weights = np.exp(-((residuals / np.hypot(tolerances, MIN_RESIDUAL_TOLERANCE)[:, None]) ** 2))
    # Noise makes short edges steep, which the reflection would take for the two sides of a wall.
    cosine_weights = (0.75 * tolerances[:, None]) ** 2
    agreements = (agreements + cosine_weights * cosines) / (1 + cosine_weights)
    return agreements * np.abs(agreements) * weights, tolerances, lengths.mean(1)


def _compute_visibility_votes(points: Array, normals: Array, radii: Array, tolerances: Array) -> Array:
    """Return (N,) votes in [-1, 1] that a normal is on the visible side. All are zero on an open surface."""
    visibility = estimate_side_visibility(points, normals, radii, np.hypot(tolerances, MIN_DEPTH_TOLERANCE))
    two_sided_fraction = 2 * visibility.min(1).sum() / (visibility.sum() + 1e-9)
    weight = np.interp(two_sided_fraction, [CLOSED_TWO_SIDED_FRACTION, OPEN_TWO_SIDED_FRACTION], [1, 0])
    return weight * (visibility[:, 0] - visibility[:, 1]) / (visibility.sum(1) + 0.1)


def _contract_signed_graph(graph: "csr_array") -> tuple[Array, Array]:
    """Find node signs that agree with most of the weight of a signed (N, N) `graph`.

    As in Borůvka's algorithm, each cluster merges with the one to which it has the strongest edge. Parallel
    edges are then summed.

    Returns:
        The (N,) signs, 1 or -1, and the (N,) label of each node's connected component.
    """
    from scipy.sparse import coo_array
    from scipy.sparse.csgraph import connected_components

    signs, labels = np.ones(graph.shape[0], np.int8), np.arange(graph.shape[0])
    while (graph := graph + graph.T).nnz:
        graph.sort_indices()  # ties then go to the lowest index, so that the chosen edges form no cycle
        node_count, degrees, strengths = graph.shape[0], np.diff(graph.indptr), np.abs(graph.data)
        starts = np.flatnonzero(degrees)
        max_strengths = np.maximum.reduceat(strengths, graph.indptr[starts])
        candidate_indices = np.flatnonzero(strengths == np.repeat(max_strengths, degrees[starts]))
        starts = starts[max_strengths >= np.quantile(max_strengths, DEFERRED_MERGE_FRACTION, method="lower")]
        edge_indices = candidate_indices[np.searchsorted(candidate_indices, graph.indptr[starts])]
        ends, flip_offsets = graph.indices[edge_indices], node_count * (graph.data[edge_indices] < 0)

        # With one node per cluster and sign, each tree becomes two components, one per orientation.
        edges = (
            np.r_[starts, starts + node_count],
            np.r_[ends + flip_offsets, ends + node_count - flip_offsets],
        )
        forest = coo_array((np.ones(2 * len(starts), bool), edges), (2 * node_count,) * 2)
        positive_labels, negative_labels = connected_components(forest)[1].reshape(2, node_count)
        cluster_signs = np.where(positive_labels < negative_labels, 1, -1).astype(np.int8)
        cluster_labels = np.unique(np.minimum(positive_labels, negative_labels), return_inverse=True)[1]
        signs, labels = signs * cluster_signs[labels], cluster_labels[labels]

        rows, columns = np.repeat(np.arange(node_count, dtype=np.int32), degrees), graph.indices
        weights = graph.data * cluster_signs[rows] * cluster_signs[columns]
        rows, columns = cluster_labels[rows], cluster_labels[columns]
        upper_mask, shape = rows < columns, (cluster_labels.max() + 1,) * 2
        graph = coo_array((weights[upper_mask], (rows[upper_mask], columns[upper_mask])), shape).tocsr()
    return signs, labels
