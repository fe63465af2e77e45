import runpy
from pathlib import Path

import numpy as np
import pytest

import onward

PLY = runpy.run_path(str(Path(__file__).parents[3] / "examples" / "pointcloud" / "ply.py"))
HEADER = (
    "ply\r\nformat {} 1.0\r\ncomment a scan\r\nelement vertex 2\r\nproperty float x\r\n"
    "property float32 y\r\nproperty float z\r\nproperty short class\r\nelement face 1\r\n"
    "property list uchar int vertex_indices\r\nend_header\r\n"
)
ROWS = [(1.5, 2, 3, 7), (4, 5, 6, -1)]
FILES = {
    "ascii": b"1.5 2 3 7\n4 5 6 -1\n3 0 1 1\n",
    "binary_little_endian": np.array(ROWS, "<f4,<f4,<f4,<i2").tobytes() + b"\0",
    "binary_big_endian": np.array(ROWS, ">f4,>f4,>f4,>i2").tobytes() + b"\0",
}


@pytest.mark.parametrize("form", FILES)
def test_each_form_is_read_and_a_cut_file_is_refused(tmp_path, form):
    path, content = tmp_path / "scan.ply", HEADER.format(form).encode() + FILES[form]
    path.write_bytes(content)
    points, labels = PLY["read_scan"](path, "class")
    assert (points.tolist(), labels.tolist()) == ([[1.5, 2, 3], [4, 5, 6]], [7, -1])
    for length in 2, 60, len(content) - 16:
        path.write_bytes(content[:length])
        with pytest.raises(onward.UsageError, match="Cannot read"):
            PLY["read_scan"](path)
