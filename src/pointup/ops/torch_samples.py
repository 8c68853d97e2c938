"""The kernels of `ops.samples` and `ops.repulsion` as tensor code."""

from typing import Any

import torch
from torch import Tensor
from torch.linalg import cross
from torch.nn.functional import normalize

from pointup.ops import repulsion
from pointup.ops import samples as kernels
from pointup.ops.boundary import MAX_SHEET_OFFSET
from pointup.ops.dispatch import register_for_tensors
from pointup.ops.neighbors import MAX_RADIUS_NEIGHBORS
from pointup.ops.repulsion import DAMPING, MOMENTUM, PADDING_OFFSET, REPULSION_RADIUS, get_search_radius
from pointup.ops.samples import PHASE_MULTIPLIER, SUBDIVISION_FACTOR
from pointup.ops.sampling import GOLDEN_ANGLE_TURNS
from pointup.ops.torch_graph import compute_disk_monomials, dot
from pointup.ops.torch_neighbors import find_knn

SampleSet: Any = kernels.SampleSet  # its fields are tensors here


@register_for_tensors(kernels.sample_patches)
def sample_patches(
    points: Tensor, patches: Tensor, counts: Tensor, spacing: Tensor, phases: Tensor, fixed_mask: Tensor
) -> Any:
    counts = counts + fixed_mask
    parents = torch.repeat_interleave(counts)
    ranks = torch.arange(len(parents), device=parents.device) - (counts.cumsum(0) - counts)[parents]
    movable_mask, phases = (ranks > 0) | ~fixed_mask[parents], phases[parents]
    monomials = compute_disk_monomials(ranks, counts[parents], phases.float())
    offsets = (monomials[..., None] * patches[parents]).sum(1) * movable_mask[:, None]
    normals = normalize(cross(patches[:, 1], patches[:, 2]), eps=1e-30)[parents]
    return SampleSet(
        points[parents] + offsets,
        normals,
        spacing[parents].float(),
        parents,
        movable_mask,
        _derive_phases(phases, ranks),
    )


@register_for_tensors(kernels.subdivide_samples)
def subdivide_samples(frames: Tensor, samples: Any) -> Any:
    ranks = torch.arange(SUBDIVISION_FACTOR, device=frames.device)
    points, normals, spacing, parents, movable_mask, phases = (values[:, None] for values in samples)
    u_axes = normalize(cross(normals, frames[parents, 0]), dim=2)
    radii = torch.where(movable_mask, 0.5**0.5, ranks.clamp(max=1)) * spacing / 2
    angles = 2 * torch.pi * (phases + ranks / torch.where(movable_mask, 4, 3))[..., None]
    points = points + radii[..., None] * (angles.cos() * u_axes + angles.sin() * cross(normals, u_axes))
    children = (
        points,
        normals,
        spacing / 2,
        parents,
        movable_mask | (ranks > 0),
        _derive_phases(phases, ranks),
    )
    return SampleSet(*(values.expand(-1, len(ranks), *values.shape[2:]).flatten(0, 1) for values in children))


@register_for_tensors(kernels.compute_interpolation_weights)
def compute_interpolation_weights(offsets: Tensor, normals: Tensor, local_scale: Tensor) -> Tensor:
    offsets = offsets / local_scale[:, None, None]
    heights = dot(offsets, normals[:, None])
    weights = (1 - ((heights - heights[:, :1]) / MAX_SHEET_OFFSET) ** 2).relu() / (
        dot(offsets, offsets) + 1e-3
    )
    return weights / weights.sum(1, keepdim=True)


@register_for_tensors(repulsion.apply_repulsion)
def apply_repulsion(
    points: Tensor,
    normals: Tensor,
    target_spacing: Tensor,
    max_displacement: Tensor,
    step_count: int,
    family_size: int = 1,
    radius_factor: float = 1.0,
) -> Tensor:
    families, spacing = (
        points.unflatten(0, (-1, family_size)),
        target_spacing.float().view(-1, family_size, 1),
    )
    centers = families.mean(1)
    centered = (centers - centers[0])[None]
    neighbors = find_knn(centered, centered, MAX_RADIUS_NEIGHBORS + 1)[0]  # each family is its own first
    shifts = (centers[neighbors] - centers[:, None]).float()
    in_radius_mask = shifts.norm(dim=2) < radius_factor * get_search_radius(family_size) * spacing[:, 0]
    count = int(in_radius_mask.sum(1).max())
    neighbors, shifts = (
        neighbors[:, :count],
        shifts.where(in_radius_mask[..., None], PADDING_OFFSET)[:, :count, None],
    )
    initial, normals = (families - centers[:, None]).float(), normals.view_as(families)
    displacement = previous = torch.zeros_like(initial)
    for _ in range(step_count):
        positions = initial + displacement
        offsets = positions[:, :, None] - (positions[neighbors] + shifts).flatten(1, 2)[:, None]
        distances = offsets.norm(dim=3) + 1e-15
        overlaps = (REPULSION_RADIUS * spacing - distances).relu_()
        # Each point overlaps itself fully, which adds no stiffness.
        stiffness = overlaps.sum(2, keepdim=True) + (DAMPING - REPULSION_RADIUS) * spacing
        force = ((overlaps**2 / distances)[..., None] * offsets).sum(2) / stiffness
        step = force - normals * dot(force, normals)[..., None]
        displacement, previous = displacement + step + MOMENTUM * (displacement - previous), displacement
        displacement *= (
            max_displacement.view_as(spacing) / (displacement.norm(dim=2, keepdim=True) + 1e-30)
        ).clamp(max=1)
    return points + displacement.flatten(0, 1)


def _derive_phases(parent_phases: Tensor, ranks: Tensor) -> Tensor:
    return (parent_phases * PHASE_MULTIPLIER + ranks.double() * GOLDEN_ANGLE_TURNS) % 1
