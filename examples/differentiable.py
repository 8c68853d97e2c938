"""Train a network through a frozen upsampler: it predicts few points, and the loss sees four times as many.

python examples/differentiable.py        (needs the torch extra)
"""

import torch
from torch import nn
from torch.nn.functional import normalize

import pointup

STEP_COUNT = 60


def compute_chamfer_distance(points, target):
    distances = torch.cdist(points, target)
    return distances.amin(1).mean() + distances.amin(2).mean()


torch.manual_seed(0)
template = normalize(torch.randn(1, 200, 3), dim=2)  # a sphere, which the decoder deforms
target = normalize(torch.randn(1, 2000, 3), p=6, dim=2) * torch.tensor([1.4, 1, 0.6])  # a rounded box

decoder = nn.Sequential(nn.Linear(3, 64), nn.Tanh(), nn.Linear(64, 3))
upsampler = pointup.load_module("fast").requires_grad_(False)  # (B, N, 3) -> (B, 4 N, 3)
optimizer = torch.optim.Adam(decoder.parameters(), lr=0.01)

losses = []
for _ in range(STEP_COUNT):
    loss = compute_chamfer_distance(upsampler(template + 0.3 * decoder(template)), target)
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
    losses.append(loss.item())
print(f"Chamfer distance of the upsampled points: {losses[0]:.3f} before training, {losses[-1]:.3f} after")
