"""Makes train, validation and test scans out of one: python split_scan.py SCAN.ply FOLDER

Each class's labelled points are cut into three bands from south to north. Each copy of the scan
keeps the labels of one band, and all points as context.
"""

import sys
from pathlib import Path

import numpy as np
from ply import read_scan, write_scan
from scipy.spatial import KDTree

BANDS = {"train": (0, 0.5), "validation": (0.5, 0.65), "test": (0.65, 1)}
GAP = 2.0  # No held-out point is this near to a training label, seen from above.


def split(points, labels):
    """The labels that each split keeps."""
    share = np.full(len(labels), np.nan)
    for label in np.unique(labels[labels >= 0]):
        north = points[labels == label, 1]
        share[labels == label] = north.argsort().argsort() / len(north)
    keeps = {name: (low <= share) & (share < high) for name, (low, high) in BANDS.items()}
    is_far = KDTree(points[keeps["train"], :2]).query(points[:, :2])[0] > GAP
    return {n: np.where(k & (is_far | (n == "train")), labels, -1) for n, k in keeps.items()}


def main(scan, folder):
    points, labels = read_scan(scan)
    splits = split(points, labels)
    counts = {n: np.bincount(k[k >= 0], minlength=labels.max() + 1) for n, k in splits.items()}
    majority = counts["train"].argmax()
    for name, kept in splits.items():
        write_scan(Path(folder, name, Path(scan).name), points, kept)
        # Always answering one class scores its share there, and 0 in every other class.
        share = counts[name][majority] / counts[name].sum()
        print(
            f"{name}: {counts[name].tolist()} points by class; always answering {majority} "
            f"has accuracy {share:.3f}, mean IoU {share / np.count_nonzero(counts[name]):.3f}"
        )


if __name__ == "__main__":
    if len(sys.argv) != 3:
        sys.exit(__doc__)
    main(*sys.argv[1:])
