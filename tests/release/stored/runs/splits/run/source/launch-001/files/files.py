"""Files in the layout of `torch.save`, for programs that do not import torch."""

import pickle
import zipfile
from pathlib import Path


def save(state, path):
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    with zipfile.ZipFile(path, "w") as archive:
        archive.writestr(zipfile.ZipInfo("archive/data.pkl"), pickle.dumps(state, protocol=2))


def load(path):
    with zipfile.ZipFile(path) as archive:
        return pickle.loads(archive.read("archive/data.pkl"))
