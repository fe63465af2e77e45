"""The recorded arguments of registered constructors, as a snapshot holds them."""

from collections.abc import Mapping

from onward.config.registry import recorded_constructor
from onward.errors import CheckpointError
from onward.frameworks.encoding import Encoder, Node


def encode_constructors(modules: Mapping[str, object], encoder: Encoder) -> dict[str, Node]:
    """By tracked name. Arguments that cannot be stored are no reason to refuse a snapshot."""
    nodes = {}
    for name, module in modules.items():
        if record := recorded_constructor(module):
            try:
                Encoder().encode(record, name)
            except CheckpointError:
                continue
            nodes[name] = encoder.encode(record, f"__constructors__/{name}")
    return nodes
