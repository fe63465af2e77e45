"""Tells how a stream can be resumed."""

import inspect
from collections.abc import Iterator
from typing import Any


def is_one_shot(stream: Any) -> bool:
    """As a generator or an open file is: each pass goes on where the last one stopped."""
    return isinstance(stream, Iterator) and not inspect.isfunction(type(stream).__iter__)


def why_replay(stream: Any) -> str | None:
    """Why the stream cannot resume by its own state, in words for the user."""
    if not all(callable(getattr(stream, name, None)) for name in ("state_dict", "load_state_dict")):
        return "it has no state_dict and load_state_dict"
    if _has_shuffle_buffer(getattr(stream, "_ex_iterable", None)):
        return "its state_dict leaves out the samples in its shuffle buffer"
    return None


def _has_shuffle_buffer(stage: Any) -> bool:
    """For the stages of a Hugging Face stream."""
    inner = [getattr(stage, "ex_iterable", None), *getattr(stage, "ex_iterables", ())]
    is_buffer = type(stage).__name__ == "BufferShuffledExamplesIterable"
    return is_buffer or any(map(_has_shuffle_buffer, filter(None, inner)))
