"""A small point network: a PointNet over the nearest neighbours of each point."""

import numpy as np
import torch
from scipy.spatial import KDTree
from torch import nn

import onward


@onward.register("model", framework="torch")
class LocalPointNet(nn.Module):
    """It sees the shape around a point, and never where that is or how high."""

    def __init__(self, num_classes, neighbours=16, stride=3, width=32):
        super().__init__()
        self.neighbours, self.stride = neighbours, stride
        self.encode = nn.Sequential(
            nn.Linear(3, width), nn.ReLU(), nn.Linear(width, width), nn.ReLU()
        )
        self.decide = nn.Sequential(
            nn.Linear(2 * width, width), nn.ReLU(), nn.Linear(width, num_classes)
        )

    def transform(self, cloud, attributes):
        """Called for each crop as it is loaded. Every third neighbour sees further for less."""
        points = cloud["point"]
        ranks = np.minimum(self.stride * np.arange(1, self.neighbours + 1), len(points))
        _, nearest = KDTree(points).query(points, k=ranks)
        return {**cloud, "offsets": points[nearest] - points[:, None]}

    def forward(self, inputs):
        features = self.encode(inputs["offsets"])
        return self.decide(torch.cat([features.amax(1), features.mean(1)], dim=1))
