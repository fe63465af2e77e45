"""The images that `run.log` takes, as PNG."""

import io
import math
from typing import Any

import numpy
import torch

from onward.errors import UsageError

_CHANNELS = (1, 3, 4)


def is_picture(value: object) -> bool:
    """A PIL image, a Matplotlib figure, or numbers with both a height and a width."""
    if isinstance(value, torch.Tensor | numpy.ndarray):
        return sum(length > 1 for length in value.shape) >= 2
    return hasattr(value, "savefig") or hasattr(value, "getbands")


def as_png(name: str, value: Any) -> bytes:
    from PIL import Image  # Most scripts log no image, and should not wait for this.

    file = io.BytesIO()
    if hasattr(value, "savefig"):
        value.savefig(file, format="png")
    elif hasattr(value, "getbands"):
        value.convert("RGBA" if "A" in value.getbands() else "RGB").save(file, "PNG")
    else:
        grid = _grid(_as_bytes(_as_batch(name, value)))
        Image.fromarray(grid[..., 0] if grid.shape[2] == 1 else grid).save(file, "PNG")
    return file.getvalue()


def _as_batch(name: str, value: Any) -> Any:
    """As (image, row, column, channel)."""
    if isinstance(value, torch.Tensor):
        value = value.detach().cpu()
        value = (value.float() if value.is_floating_point() else value).numpy()
    batch = value[(None,) * (4 - value.ndim)]
    if batch.ndim == 4 and batch.size and batch.dtype.kind in "biuf":
        if batch.shape[1] in _CHANNELS:
            return batch.transpose(0, 2, 3, 1)
        if batch.shape[3] in _CHANNELS:
            return batch
    raise UsageError(
        f"The metric {name!r} has shape {value.shape} and type {value.dtype}. An image is real "
        "numbers as (H, W), (C, H, W) or (H, W, C) with 1, 3 or 4 channels, or a batch of the "
        "last two."
    )


def _as_bytes(batch: Any) -> Any:
    """Bytes, and numbers from 0 to 1, are taken as they are. Any other range is stretched."""
    if batch.dtype == numpy.uint8:
        return batch
    batch = batch.astype(numpy.float64)
    is_finite = numpy.isfinite(batch)
    low, high = (batch[is_finite].min(), batch[is_finite].max()) if is_finite.any() else (0, 1)
    if low < 0 or high > 1:
        batch = (batch - low) / (high - low or 1)
    return (numpy.where(is_finite, batch, 0) * 255).round().astype(numpy.uint8)


def _grid(batch: Any) -> Any:
    count, height, width, channels = batch.shape
    columns = math.ceil(math.sqrt(count))
    rows = math.ceil(count / columns)
    cells = numpy.zeros((rows * columns, height, width, channels), numpy.uint8)
    cells[:count] = batch
    cells = cells.reshape(rows, columns, height, width, channels).swapaxes(1, 2)
    return cells.reshape(rows * height, columns * width, channels)
