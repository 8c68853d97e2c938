"""Measure whether upsampling helps a classifier, as section 5 of PU-Transformer's supplement proposes.

    python examples/classification.py [--modelnet DIRECTORY]        (needs the torch extra)

A small network is trained on clouds of 1,024 points. It then classifies unseen shapes from all their points,
from 256 of them, and from those 256 upsampled 4x. A change of density alone can lower the accuracy, so
a second network is trained on 256 points as a control.
"""

import argparse
from pathlib import Path

import numpy as np
import torch
import trimesh
from scipy.spatial import KDTree
from torch import nn

import pointup

DENSE_COUNT, SPARSE_COUNT = 1024, 256
# A class is a profile of (radius, height) vertices and the number of sides of its solid of revolution.
PRISM, CONE = [(0, -1), (1, -1), (1, 1), (0, 1)], [(0, -1), (1, -1), (0, 1)]
ARC = np.linspace(0, 2 * np.pi, 25)
SPHERE, TORUS = np.c_[np.sin(ARC / 2), -np.cos(ARC / 2)], np.c_[1 + 0.4 * np.cos(ARC), 0.4 * np.sin(ARC)]
WASHER = [(0.6, -0.4), (1.4, -0.4), (1.4, 0.4), (0.6, 0.4), (0.6, -0.4)]
CLASSES = [
    (profile, side_count) for profile in (PRISM, CONE, SPHERE, TORUS, WASHER) for side_count in (6, 32)
]


def generate_shapes(count, rng):
    """Yield `count` (mesh, label) pairs per class, each randomly rotated about z and scaled."""
    for label, (profile, side_count) in enumerate(CLASSES):
        solid = trimesh.creation.revolve(profile, sections=side_count)
        for _ in range(count):
            rotation = trimesh.transformations.rotation_matrix(rng.uniform(0, 2 * np.pi), [0, 0, 1])
            yield solid.copy().apply_transform(rotation).apply_scale(rng.uniform(0.7, 1.3, 3)), label


def load_modelnet(directory, split, count):
    """Yield up to `count` (mesh, label) pairs per class from `directory`/CLASS/`split`/*.off."""
    for label, class_directory in enumerate(sorted(path for path in directory.iterdir() if path.is_dir())):
        for path in sorted((class_directory / split).glob("*.off"))[:count]:
            yield trimesh.load_mesh(path), label


def sample_clouds(shapes, rng):
    """Return (S, DENSE_COUNT, 3) points in the unit sphere, in random order, and (S,) labels."""
    clouds, labels = [], []
    for mesh, label in shapes:
        points = trimesh.sample.sample_surface(mesh, DENSE_COUNT, seed=rng.integers(2**31))[0]
        points -= points.mean(axis=0)
        clouds.append(points / np.linalg.norm(points, axis=1).max())
        labels.append(label)
    return np.array(clouds), torch.tensor(labels)


def compute_edge_features(clouds):
    """Return the (S, N, 8, 3) offsets to each point's neighbors, and the (S, N, 3) points."""
    offsets = [points[KDTree(points).query(points, 9)[1][:, 1:]] - points[:, None] for points in clouds]
    return 10 * torch.from_numpy(np.array(offsets, "f4")), torch.from_numpy(np.array(clouds, "f4"))


class Classifier(nn.Module):
    """One edge convolution, as in DGCNN, followed by a PointNet."""

    def __init__(self, class_count):
        super().__init__()
        self.edge = nn.Linear(3, 16)
        self.point = nn.Sequential(nn.Linear(19, 48), nn.ReLU(), nn.Linear(48, 48), nn.ReLU())
        self.head = nn.Sequential(
            nn.BatchNorm1d(96), nn.Linear(96, 96), nn.ReLU(), nn.Linear(96, class_count)
        )

    def forward(self, offsets, points):
        features = self.point(torch.cat([self.edge(offsets).max(2).values, 3 * points], 2))
        return self.head(torch.cat([features.max(1).values, features.mean(1)], 1))


def train_classifier(clouds, labels, epochs):
    (offsets, points), network = compute_edge_features(clouds), Classifier(int(labels.max()) + 1)
    batch_count = max(len(labels) // 16, 1)
    optimizer = torch.optim.AdamW(network.parameters())
    scheduler = torch.optim.lr_scheduler.OneCycleLR(optimizer, 0.01, total_steps=epochs * batch_count)
    for _ in range(epochs):
        for batch in torch.randperm(len(labels)).tensor_split(batch_count):
            optimizer.zero_grad()
            nn.functional.cross_entropy(network(offsets[batch], points[batch]), labels[batch]).backward()
            optimizer.step()
            scheduler.step()
    return network.eval()


@torch.no_grad()
def format_accuracy(network, clouds, labels):
    predictions = torch.cat([network(*compute_edge_features([points])).argmax(1) for points in clouds])
    accuracy = (predictions == labels).double().mean().item()
    return f"{100 * accuracy:.1f}% +- {100 * np.sqrt(accuracy * (1 - accuracy) / len(labels)):.1f}"


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--modelnet", type=Path, help="a ModelNet40 directory, instead of generated shapes")
    parser.add_argument("--train", type=int, default=100, help="training shapes per class")
    parser.add_argument("--test", type=int, default=40, help="test shapes per class")
    parser.add_argument("--epochs", type=int, default=20)
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    rng = np.random.default_rng(options.seed)
    torch.manual_seed(options.seed)

    (train_clouds, train_labels), (test_clouds, labels) = (
        sample_clouds(
            load_modelnet(options.modelnet, split, count)
            if options.modelnet
            else generate_shapes(count, rng),
            rng,
        )
        for split, count in (("train", options.train), ("test", options.test))
    )
    sparse = test_clouds[:, :SPARSE_COUNT]
    upsampled = [pointup.upsample(points, count=DENSE_COUNT) for points in sparse]
    network, control = (
        train_classifier(train_clouds[:, :count], train_labels, options.epochs)
        for count in (DENSE_COUNT, SPARSE_COUNT)
    )
    print(f"accuracy on {len(labels)} shapes, with its standard error")
    print("1,024 true points:          ", format_accuracy(network, test_clouds, labels))
    print("256 points:                 ", format_accuracy(network, sparse, labels))
    print("256 points, upsampled 4x:   ", format_accuracy(network, upsampled, labels))
    print("256 points, trained on 256: ", format_accuracy(control, sparse, labels))
