"""`onward.load`: a checkpoint's state, for use outside the run that wrote it."""

import os
from pathlib import Path
from typing import Any

from onward.errors import CheckpointError
from onward.frameworks.decoding import Decoder
from onward.frameworks.images import StoredImage
from onward.loop.start import flush_current_run
from onward.runs.paths import STATE_FILE
from onward.store.choosing import choose_checkpoint


class Loaded(dict[str, Any]):
    """The state of each tracked object, by its name."""

    state: dict[Any, Any]  # `run.state`
    step: int
    epoch: int
    path: Path


def load(
    source: str | os.PathLike[str],
    *,
    name: str | None = None,
    epoch: int | None = None,
    step: int | None = None,
) -> Loaded:
    """The newest checkpoint of a run, or the one with a name, an epoch or a step.

    `source` is a run, as on the command line, or a checkpoint's own folder. Tensors are on the
    CPU. Nothing is unpickled or imported.
    """
    flush_current_run()
    path, manifest = choose_checkpoint(source, name=name, epoch=epoch, step=step)
    try:
        image = StoredImage(path / STATE_FILE)
        decoder = Decoder(image.tree, image.tensor, None)
        loaded = Loaded({key: decoder.decode(node) for key, node in image.tree["objects"].items()})
        loaded.state = decoder.decode(image.tree["values"])
    except FileNotFoundError:
        raise CheckpointError(f"{path} was pruned while it was being read. Try again.") from None
    loaded.step, loaded.epoch, loaded.path = manifest.step, manifest.epoch, path
    return loaded
