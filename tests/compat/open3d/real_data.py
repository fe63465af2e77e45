"""Writes tiny data sets of random points, each in the format that Open3D-ML's class reads."""

import pickle
from pathlib import Path

import numpy as np
import pandas as pd
from open3d._ml3d.datasets.utils import BEVBox3D

_random = np.random.default_rng(0)


def _file(path):
    path.parent.mkdir(parents=True, exist_ok=True)
    return path


def _room(count=1200, side=1.5):
    """Return points, their colours, and labels from 0 to 7."""
    points = _random.random((count, 3)) * side
    return points, _random.integers(256, size=(count, 3)), (points > side / 2) @ [1, 2, 4]


def _ply(path, **columns):
    kinds = {"f8": "double", "u1": "uchar", "i4": "int"}
    table = np.rec.fromarrays(columns.values(), names=list(columns))
    header = ["ply", "format binary_little_endian 1.0", f"element vertex {len(table)}"]
    header += [f"property {kinds[values.dtype.str[1:]]} {name}" for name, values in columns.items()]
    _file(path).write_bytes("\n".join([*header, "end_header\n"]).encode() + table.tobytes())


def s3dis(root, cfg, count=1200):
    for area in 1, 2, 4, cfg["test_area_idx"]:
        room = np.column_stack(_room(count, 1.5 if count < 2000 else 3))
        _file(root / f"original_pkl/Area_{area}_office_1.pkl").write_bytes(pickle.dumps([room, []]))


def semantickitti(root, cfg):
    for sequence in cfg["all_split"]:
        folder = root / "dataset/sequences" / sequence
        _file(folder / "velodyne/000000.bin")
        if sequence in ("00", "01", "02", "08", "11"):
            points, colours, labels = _room()
            scan = np.column_stack([points, colours[:, 0] / 255]).astype("f4")
            scan.tofile(folder / "velodyne/000000.bin")
            if sequence not in cfg["test_split"]:
                raw = np.array([0, 10, 11, 15, 18, 20, 30, 40], "u4")[labels]
                raw.tofile(_file(folder / "labels/000000.label"))


def parislille3d(root, cfg):
    for name in "training/Lille1", "training/Lille2", "training/Paris", "test/dijon":
        points, _, labels = _room()
        columns = dict(zip("xyz", points.T, strict=True)) | {"class": labels.astype("i4")}
        _ply(root / f"{name.replace('/', '_10_classes/')}.ply", **columns)


def toronto3d(root, cfg):
    for number in range(1, 5):
        points, colours, labels = _room()
        columns = dict(zip("xyz", (points + np.array([627285, 4841948, 0])).T, strict=True))
        columns |= dict(zip(("red", "green", "blue"), colours.T.astype("u1"), strict=True))
        _ply(root / f"L00{number}.ply", **columns, scalar_Label=labels.astype("i4"))


def semantic3d(root, cfg):
    for name in "church", "square", cfg["val_files"][0], "unlabelled":
        points, colours, labels = _room()
        np.savetxt(_file(root / f"{name}.txt"), np.column_stack([points, colours[:, 0], colours]))
        if name != "unlabelled":
            np.savetxt(root / f"{name}.labels", labels, "%d")


def pandaset(root, cfg):
    for split in "training_split", "validation_split", "test_split":
        for sequence in cfg[split]:
            (root / sequence / "lidar").mkdir(parents=True)
        points, colours, labels = _room()
        folder = root / cfg[split][0]
        scan = pd.DataFrame(np.column_stack([points, colours]), columns=list("xyzitd"))
        scan.to_pickle(folder / "lidar/00.pkl.gz")
        pd.DataFrame({"class": labels}).to_pickle(_file(folder / "annotations/semseg/00.pkl.gz"))


def scannet(root, cfg):
    for scene in "0191_00", "0191_01", "0191_02", "0568_00", "0707_00":
        points, colours, labels = _room(400)
        stem = _file(root / f"scene{scene}")
        np.save(f"{stem}_vert.npy", np.column_stack([points, colours]).astype("f4"))
        np.save(f"{stem}_sem_label.npy", labels + 2)
        np.save(f"{stem}_ins_label.npy", labels)
        np.save(f"{stem}_bbox.npy", np.zeros((0, 7)))


_CAR, _SIZE = np.array([20.0, 1.0, -1.0]), np.array([3.9, 1.6, 1.5])  # along x, y and z


def _street(columns, count=600):
    """Return a scan with a car in it."""
    scan = _random.random((count, columns))
    scan[:, :3] = scan[:, :3] * [25, 12, 2] + [10, -6, -1.8]
    scan[:100, :3] = _CAR + (_random.random((100, 3)) - 0.5) * _SIZE
    return scan.astype("f4")


def _write_calibration(path, cameras, to_camera):
    lines = [f"P{n}: 700 0 620 0 0 700 190 0 0 0 1 0" for n in range(cameras)]
    _file(path).write_text("\n".join([*lines, "R0: 1 0 0 0 1 0 0 0 1", f"Tr: {to_camera}\n"]))


def _write_database(root, name):
    """Write the boxes that the augmentation `ObjectSample` pastes into scans."""
    boxes = []
    for shift in range(20):
        offset = np.array([shift % 4 * 5 - 8, shift // 4 * 2 - 5, 0])
        boxes.append(BEVBox3D(_CAR + offset, _SIZE[[1, 2, 0]], 1.57, name, -1.0))
        boxes[-1].points_inside_box = _street(4)[:60] + np.array([*offset, 0], "f4")
    (root / "bboxes.pkl").write_bytes(pickle.dumps(boxes))


def kitti(root, cfg):
    for part, number in *(("training", n) for n in (0, 1, 2, 4000, 4001)), ("testing", 7):
        folder, name = root / part, f"{number:06d}"
        _street(4).tofile(_file(folder / f"velodyne/{name}.bin"))
        _write_calibration(folder / f"calib/{name}.txt", 4, "0 -1 0 0 0 0 -1 0 1 0 0 0")
        if part == "training":
            label = "Car 0 0 0 500 150 600 250 1.5 1.6 3.9 -1 1.75 20 1.57\n"
            _file(folder / f"label_2/{name}.txt").write_text(label)
    _write_database(root, "Car")


def waymo(root, cfg):
    for name in "train_0", "train_1", "train_2", "val_0", "test_0":
        _street(6).tofile(_file(root / f"velodyne/{name}.bin"))
        _write_calibration(root / f"calib/{name}.txt", 5, "0 -1 0 0 0 0 -1 0 1 0 0 0")
        label = "VEHICLE 0 0 0 500 150 600 250 1.5 1.6 3.9 20 1 -1 1.57\n"
        _file(root / f"label_all/{name}.txt").write_text(label)
    _write_database(root.parent, "VEHICLE")


def nuscenes(root, cfg):
    for split, count in ("train", 3), ("val", 1), ("test", 1):
        infos = []
        for number in range(count):
            _street(5).tofile(path := _file(root / f"{split}{number}.bin"))
            info = {"lidar_path": str(path), "lidar2ego_rot": [0, 0, 0, 1], "lidar2ego_tr": [0] * 3}
            info |= {"gt_boxes": np.array([[*_CAR, *_SIZE[[1, 0, 2]], 1.57]])}
            infos.append(info | {"gt_names": np.array(["car"]), "num_lidar_pts": np.array([100])})
        (root / f"infos_{split}.pkl").write_bytes(pickle.dumps(infos))


lyft = nuscenes


def argoverse(root, cfg):
    box = {"label_class": "VEHICLE", "center": _CAR, **dict(zip("lwh", _SIZE, strict=True))}
    box |= {"2d_coord": [[0, 0], [1, 2]], "3d_coord": None, "occlusion": 0, "quaternion": None}
    for split, count in ("train", 3), ("val", 1), ("test", 1):
        paths = [str(root / f"{split}{number}.ply") for number in range(count)]
        for path in paths:
            _ply(Path(path), **dict(zip("xyz", _street(3).T.astype("f8"), strict=True)))
        log = {"num_pc": count, "lidar_path": paths, "bbox": [[box]] * count}
        (root / f"infos_{split}.pkl").write_bytes(pickle.dumps([log]))
