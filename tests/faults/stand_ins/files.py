"""Writes and reads files in the layout of `torch.save`, for programs that do not import torch."""

import json
import os
import pickle
import sys
import time
import zipfile
from pathlib import Path


def save(state, path):
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    with zipfile.ZipFile(path, "w") as archive:
        archive.writestr(zipfile.ZipInfo("archive/data.pkl"), pickle.dumps(state, protocol=2))
        archive.writestr(zipfile.ZipInfo("archive/data/0"), bytes(range(256)))


def load(path):
    with zipfile.ZipFile(path) as archive:
        return pickle.loads(archive.read("archive/data.pkl"))


def truncate(path):
    os.truncate(path, os.path.getsize(path) // 2)


def record(**facts):
    with open("calls.jsonl", "a") as file:
        print(json.dumps({"argv": sys.argv[1:], **facts}), file=file)


def strikes(fault):
    """True once for each file `fault-<name>` that the test has made."""
    path = Path(f"fault-{fault}")
    if found := path.exists():
        path.unlink()
    return found


def wait_if(fault):
    """Stay here until the test kills something."""
    if strikes(fault):
        print(f"waiting at {fault}", flush=True)
        time.sleep(600)
