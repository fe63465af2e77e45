import argparse
import collections
import os
import pickle

import h5py
import numpy
import pytest
import safetensors.torch
import torch

from onward.store.foreign.integrity import damage_of
from onward.store.foreign.peek import peek

TENSORS = {"a": torch.arange(40.0), "b": torch.ones(9, dtype=torch.int64)}
STATE = {
    "epoch": 7,
    "logger": argparse.Namespace(seen={1}, queue=collections.deque([1]), array=numpy.ones(3)),
    "state_dict": torch.nn.BatchNorm1d(3).state_dict() | TENSORS,
}


def save_legacy(path):
    torch.save(STATE, path, _use_new_zipfile_serialization=False)


def save_hdf5(path, version):
    with h5py.File(path, "w", libver=version) as file:
        file["a"] = numpy.ones(5)


WRITERS = {
    "model.weights.h5": lambda path: save_hdf5(path, "earliest"),
    "new.hdf5": lambda path: save_hdf5(path, "latest"),
    "zip.pt": lambda path: torch.save(STATE, path),
    "legacy.pth": save_legacy,
    "module.pth": lambda path: torch.save(
        torch.nn.Linear(2, 3), path, _use_new_zipfile_serialization=False
    ),
    "weights.safetensors": lambda path: safetensors.torch.save_file(TENSORS, path, {"a": "b"}),
    "arrays.npz": lambda path: numpy.savez(path, a=numpy.ones(5)),
    "state.json": lambda path: path.write_text('{"step": 12}'),
    "state.pkl": lambda path: path.write_bytes(pickle.dumps({"step": 12})),
}


@pytest.mark.parametrize("name", WRITERS)
def test_a_file_is_sound_only_at_its_whole_length(tmp_path, name):
    path = tmp_path / name
    WRITERS[name](path)
    assert damage_of(path) is None
    size = path.stat().st_size
    for length in [*range(size - 1, 2, -7), 0]:
        os.truncate(path, length)
        assert damage_of(path), length


def test_a_flipped_bit_in_a_tensor_is_found(tmp_path):
    torch.save(STATE, path := tmp_path / "a.ckpt")
    content = bytearray(path.read_bytes())
    content[content.index(TENSORS["a"].numpy().tobytes()) + 50] ^= 1
    path.write_bytes(content)
    assert "checksum" in damage_of(path)


def test_a_torch_file_without_checksums_is_sound(tmp_path):
    torch.serialization.set_crc32_options(False)
    try:
        torch.save(STATE, tmp_path / "a.pt")
    finally:
        torch.serialization.set_crc32_options(True)
    assert damage_of(tmp_path / "a.pt") is None


def test_folders_zeros_and_unknown_formats(tmp_path):
    assert damage_of(tmp_path) == "it is empty"
    (tmp_path / "notes.pt").write_text("step 3")
    (tmp_path / "DONE").touch()
    assert damage_of(tmp_path) is None
    (tmp_path / "optimizer.pt").write_bytes(bytes(4096))
    assert damage_of(tmp_path) == "optimizer.pt: it begins with zeros"
    assert "cannot be read" in damage_of(tmp_path / "absent.pt")


@pytest.mark.parametrize("name", ["zip.pt", "legacy.pth"])
def test_peek_reads_plain_values_beside_objects(tmp_path, name):
    WRITERS[name](tmp_path / name)
    assert peek(tmp_path / name)["epoch"] == 7


def test_peek_calls_nothing_that_the_file_names(tmp_path):
    class Maker:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "made"),)

    torch.save({"epoch": 1, "hook": Maker()}, tmp_path / "a.pt")
    assert peek(tmp_path / "a.pt")["epoch"] == 1
    assert not (tmp_path / "made").exists()
