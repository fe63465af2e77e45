"""Lets `onward check` and `onward replay` look into a worker's loop."""

import os

from onward.loop.engine import Engine
from onward.protocol.probing import VARIABLE, TraceOrders, parse_orders


def attach_probe(engine: Engine) -> None:
    """Called once in each attempt, before the script gets its `Run`."""
    # Removed, since processes that the script starts are not to be probed.
    if not (text := os.environ.pop(VARIABLE, None)):
        return
    # Only here, so that an ordinary run does not even import them.
    from onward.loop.probes.replayer import Replayer
    from onward.loop.probes.tracer import Tracer

    orders = parse_orders(text)
    probe = Tracer(engine, orders) if isinstance(orders, TraceOrders) else Replayer(engine, orders)
    engine.clock.watchers.append(probe.at_safe_point)
