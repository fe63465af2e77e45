"""TensorFlow's and Keras's random draws: which can be saved or repeated, and which cannot."""

import contextlib
import inspect
import re
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

import tensorflow as tf
from keras.src.backend.common import global_state
from keras.src.random import seed_generator
from tensorflow.python.eager import context
from tensorflow.python.ops import stateful_random_ops

from onward.format import Seed
from onward.tensors.seeds import stream

# Operations that keep their generator inside the kernel, where it cannot be read or set.
_DRAWING = re.compile(r"Random(?!Index)|(Parameterized)?Truncated|Multinomial|SampleDistorted")
# In a pipeline, these move a generator on for each batch that is read, however far ahead.
_COUNTING = re.compile(r"Assign\w*VariableOp|RngReadAndSkip|Shuffle\w*Dataset")
# Data sets that begin one pass over their input as their own pass begins, and never another.
_ONE_FOR_ONE = re.compile(
    r"_?(Parallel|Padded)?(Map|Batch|Unbatch|Prefetch|Options|Filter|Zip|Take|Skip|Shard|Shuffle)"
    r"Dataset"
)


def seed_if_unseeded(seed: int) -> None:
    """Set TensorFlow's global seed, without which a `tf.data` shuffle cannot be repeated."""
    if context.global_seed() is None:
        tf.random.set_seed(stream(seed, Seed.TENSORFLOW) & 0x7FFF_FFFF)


def global_states() -> dict[str, Any]:
    """Return the states of the global generators that exist. Making one would draw its seed."""
    found = {
        "keras": global_state.get_global_attribute(seed_generator.GLOBAL_SEED_GENERATOR),
        "tensorflow": stateful_random_ops.global_generator,
    }
    return {name: each.state.numpy().tolist() for name, each in found.items() if each is not None}


def set_global_states(states: Mapping[str, Any]) -> None:
    """Set what `global_states` gave."""
    if "keras" in states:
        seed_generator.global_seed_generator().state.assign(states["keras"])
    if "tensorflow" in states:
        tf.random.get_global_generator().state.assign(states["tensorflow"])


def count_passes(dataset: Any, count: int) -> None:
    """Begin so many passes over a `tf.data.Dataset`, and read none: a shuffle counts them."""
    if isinstance(dataset, tf.data.Dataset) and any(_shuffles(dataset, True)):
        for _ in range(count):
            iter(dataset)


def in_pipeline(dataset: Any, has_one_pass: bool) -> str | None:
    """Say why a resumed `tf.data` pipeline would give other batches, if it would."""
    for shuffle, is_one_for_one in _shuffles(dataset, True):
        if not (int(shuffle._seed) or int(shuffle._seed2)):
            return "tf.data's shuffle has no seed. Give it one, or use keras.utils.set_random_seed."
        if shuffle._reshuffle_each_iteration and not (is_one_for_one or has_one_pass):
            return "tf.data's shuffle lies before a repeat, a cache or the like. Shuffle after it."
    for part in _parts(dataset):
        if getattr(part, "_deterministic", None) == "false":
            return "the tf.data pipeline has deterministic=False."
        names = _operations(each.function for each in part._functions())
        if type(part).__name__ == "_RandomDataset":
            names.append("RandomDataset")
        if name := next((n for n in names if _DRAWING.match(n) or _COUNTING.match(n)), None):
            return (
                f"the tf.data pipeline draws random numbers ({name}), whose state cannot be saved. "
                "Augment with layers of the model, or in a keras.utils.PyDataset."
            )
    return None


def in_step(function: Callable[..., Any]) -> str | None:
    """Say so if a model's `train_function`, which has been called, draws within a kernel."""
    with contextlib.suppress(AttributeError, KeyError, TypeError):  # It is eager, or not Keras's.
        step = inspect.getclosurevars(function).nonlocals["one_step_on_data"].__wrapped__
        if name := next(
            filter(_DRAWING.match, _operations(step._list_all_concrete_functions())), 0
        ):
            return (
                f"the model draws with tf.random ({name}), whose state cannot be saved. "
                "Use keras.random."
            )
    return None


def _operations(functions: Iterable[Any]) -> list[str]:
    graphs = [function.graph.as_graph_def() for function in functions]
    inner = [node for g in graphs for function in g.library.function for node in function.node_def]
    return [node.op for node in (*(node for graph in graphs for node in graph.node), *inner)]


def _parts(dataset: Any) -> Iterator[Any]:
    yield dataset
    for source in dataset._inputs():
        yield from _parts(source)


def _shuffles(dataset: Any, is_one_for_one: bool) -> Iterator[tuple[Any, bool]]:
    """Yield each shuffle, and whether it has exactly one pass for each of the whole pipeline."""
    if hasattr(dataset, "_reshuffle_each_iteration"):
        yield dataset, is_one_for_one
    is_one_for_one &= bool(_ONE_FOR_ONE.fullmatch(type(dataset).__name__))
    for source in dataset._inputs():
        yield from _shuffles(source, is_one_for_one)
