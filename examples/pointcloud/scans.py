"""A folder of labelled PLY scans, served as crops that differ in their number of points."""

from pathlib import Path

import numpy as np
from ply import read_scan

import onward

UNLABELLED = -1


@onward.register("dataset")
class PlyScans:
    """`dataset_path` holds the folders train, validation and test. Only positions are read."""

    def __init__(self, dataset_path, class_names=(), label="label", crop=(8, 20), margin=4):
        self.folder = Path(str(dataset_path)).expanduser()
        if not dataset_path or not self.folder.is_dir():
            raise onward.UsageError(
                f"dataset_path is {dataset_path!r}; expected a folder with PLY scans in train/, "
                "validation/ and test/. Give it with --dataset_path."
            )
        self.label_to_names = dict(enumerate(class_names))
        self.label, self.crop, self.margin = label, crop, margin

    def get_split(self, name):
        paths = sorted((self.folder / name).glob("*.[pP][lL][yY]"))
        scans = {path.stem: read_scan(path, self.label) for path in paths}
        if name == "train":
            return RandomCrops(scans, self.crop, self.margin)
        return Tiles(scans, max(self.crop), self.margin)


def cut(scan, centre, side, margin, inside=None):
    """A square of a scan. Points in its margin are context only: they have no label or index."""
    points, labels = scan
    distance = np.abs(points[:, :2] - centre).max(axis=1)
    index = np.flatnonzero(distance <= side / 2 + margin + 1e-6)
    inside = distance[index] <= side / 2 if inside is None else inside[index]
    return {
        # Survey coordinates are too large for single precision.
        "point": (points[index] - points[index].mean(axis=0)).astype(np.float32),
        "label": np.where(inside, labels[index], UNLABELLED),
        "index": np.where(inside, index, -1),
    }


class RandomCrops:
    """One crop for each scan, around a labelled point. Onward seeds `np.random` for each batch."""

    def __init__(self, scans, sides, margin):
        self.scans, self.sides, self.margin = list(scans.values()), sides, margin
        for name, (_, labels) in scans.items():
            if (labels == UNLABELLED).all():
                raise onward.UsageError(f"The scan {name} has no labels. Check dataset.label.")

    def __len__(self):
        return len(self.scans)

    def __getitem__(self, number):
        points, labels = scan = self.scans[number]
        chosen = np.random.choice(np.unique(labels[labels != UNLABELLED]))
        centre = points[np.random.choice(np.flatnonzero(labels == chosen)), :2]
        crop = cut(scan, centre, np.random.uniform(*self.sides), self.margin)
        angle = np.random.uniform(0, 2 * np.pi)
        turn = np.array([[np.cos(angle), -np.sin(angle)], [np.sin(angle), np.cos(angle)]])
        crop["point"][:, :2] = crop["point"][:, :2] @ turn
        return crop


class Tiles:
    """Squares that hold every point of every scan exactly once."""

    def __init__(self, scans, side, margin):
        self.scans, self.side, self.margin = scans, side, margin
        self.cells = {name: points[:, :2] // side for name, (points, _) in scans.items()}
        self.tiles = [(name, c) for name in scans for c in np.unique(self.cells[name], axis=0)]

    def __len__(self):
        return len(self.tiles)

    def __getitem__(self, number):
        name, cell = self.tiles[number]
        inside = (self.cells[name] == cell).all(axis=1)
        return cut(self.scans[name], (cell + 0.5) * self.side, self.side, self.margin, inside)

    def get_attr(self, number):
        return {"name": self.tiles[number][0]}
