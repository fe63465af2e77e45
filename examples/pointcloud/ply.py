"""Reads and writes the vertices of a PLY file, as a NumPy record array."""

from pathlib import Path

import numpy as np

import onward

_TYPES = {"char": "i1", "uchar": "u1", "short": "i2", "ushort": "u2", "int": "i4", "uint": "u4"}
_TYPES |= {"float": "f4", "double": "f8"}
_TYPES |= {np.dtype(code).name: code for code in _TYPES.values()}
_BYTE_ORDERS = {"ascii": "=", "binary_little_endian": "<", "binary_big_endian": ">"}


def read_vertices(path):
    try:
        with open(path, "rb") as file:
            form, count, layout = _read_header(file)
            if form == "ascii":
                vertices = np.loadtxt(file, layout, max_rows=count, ndmin=1)
            else:
                vertices = np.frombuffer(file.read(), layout, count)
        if len(vertices) != count:
            raise ValueError(f"it has {len(vertices)} of {count} vertices")
    except (OSError, ValueError, LookupError) as error:
        raise onward.UsageError(f"Cannot read {path} as a PLY scan: {error}.") from None
    return vertices


def _read_header(file):
    if file.readline().strip() != b"ply":
        raise ValueError("it does not begin with `ply`")
    form, elements = None, []
    while (line := file.readline()).strip() != b"end_header":
        if not line:
            raise ValueError("its header has no end")
        match line.decode("latin-1").split():
            case ["format", name, _]:
                form = name
            case ["element", name, count]:
                elements.append((name, int(count), []))
            case ["property", *words]:
                elements[-1][2].append(words)
    name, count, properties = elements[0]
    if name != "vertex" or any(words[0] not in _TYPES for words in properties):
        raise ValueError("the vertices have to come first, and to hold single numbers")
    return form, count, [(name, _BYTE_ORDERS[form] + _TYPES[kind]) for kind, name in properties]


def write_scan(path, points, labels):
    vertices = np.rec.fromarrays([*points.T, labels], formats="<f8,<f8,<f8,<i4")
    header = ["ply", "format binary_little_endian 1.0", f"element vertex {len(points)}"]
    header += [f"property double {axis}" for axis in "xyz"] + ["property int label", "end_header\n"]
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    Path(path).write_bytes("\n".join(header).encode() + vertices.tobytes())


def read_scan(path, label="label"):
    """The points, and their labels, which are -1 throughout if the file has none."""
    vertices = read_vertices(path)
    names = vertices.dtype.names
    if not {"x", "y", "z"} <= set(names) or not len(vertices):
        raise onward.UsageError(f"{path} has no points with x, y and z.")
    points = np.stack([vertices[axis] for axis in "xyz"], axis=1).astype(np.float64)
    return points, vertices[label].astype(np.int64) if label in names else np.full(len(points), -1)
