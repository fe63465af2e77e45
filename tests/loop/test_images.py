import io

import numpy
import pytest
import torch
from PIL import Image
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from onward.errors import UsageError
from onward.loop.images import as_png, is_picture
from onward.runs.metrics import MetricsFile
from onward.runs.paths import RunPaths
from onward.worker.start import end_current_run
from tests.faults.harness import read_lines


def pixels(value):
    assert is_picture(value)
    return numpy.asarray(Image.open(io.BytesIO(as_png("x", value))))


@pytest.mark.parametrize(
    ("value", "shape"),
    [
        (torch.zeros(5, 6), (5, 6)),
        (torch.zeros(3, 5, 6, dtype=torch.bfloat16, requires_grad=True), (5, 6, 3)),
        (numpy.zeros((5, 6, 4), numpy.uint8), (5, 6, 4)),
        (torch.zeros(5, 1, 5, 6, dtype=torch.bool), (10, 18)),
        (Image.new("CMYK", (6, 5)), (5, 6, 3)),
    ],
)
def test_layouts(value, shape):
    assert pixels(value).shape == shape


def test_only_values_outside_zero_to_one_are_stretched():
    assert pixels(torch.tensor([[0.2, 0.4], [0.2, torch.nan]])).tolist() == [[51, 102], [51, 0]]
    assert pixels(torch.tensor([[-1, 4], [0, 1]])).tolist() == [[0, 255], [51, 102]]


def test_another_shape_is_explained():
    with pytest.raises(UsageError, match=r"'x' has shape \(7, 5, 6\)"):
        as_png("x", torch.zeros(7, 5, 6))


def test_images_reach_vis_and_tensorboard_and_are_rolled_back(start):
    run = start()
    for _ in run.steps(4):
        run.log(**{"val/sample": torch.rand(3, 200, 200)})
    run.log(**{"val/sample": torch.rand(3, 200, 200)})
    end_current_run()
    paths = RunPaths(run.dir)
    folder = paths.vis / "val" / "sample"

    def shown():
        reader = EventAccumulator(str(paths.tensorboard / "val"), {"images": 0}).Reload()
        return reader.Images("sample")

    files = [paths.root / row["val/sample"] for row in read_lines(paths.metrics)]
    assert files == sorted(folder.iterdir())
    assert [image.encoded_image_string for image in shown()] == [f.read_bytes() for f in files]
    assert max(f.stat().st_size for f in paths.checkpoints.glob("*/*")) < files[0].stat().st_size

    (folder / "mine.png").touch()
    metrics = MetricsFile(paths)
    metrics.roll_back(2)
    metrics.close()
    assert [image.step for image in shown()] == [0, 1]
    assert sorted(folder.iterdir()) == [folder / "mine.png", *files[:3]]


def test_an_image_that_cannot_be_written_costs_one_line(start, capsys):
    run = start()
    RunPaths(run.dir).vis.touch()
    for _ in run.steps(2):
        run.log(sample=torch.zeros(4, 4), loss=1.0)
    end_current_run()
    assert capsys.readouterr().err.count("cannot write vis/sample") == 1
    assert read_lines(run.dir / "metrics.jsonl") == [{"step": s, "loss": 1} for s in (0, 1)]
