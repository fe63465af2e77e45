"""For `onward check`: notes the state at every safe point, and kills the worker where told to."""

import os
import signal
from dataclasses import asdict, replace
from pathlib import Path

from onward.frameworks.state.stateful import state_of
from onward.loop.engine import Engine
from onward.loop.probes import script
from onward.loop.probes.fingerprints import fingerprints, untracked
from onward.protocol.board import Phase
from onward.protocol.probing import Point, Reading, TraceOrders
from onward.runs.lines import LineWriter, read_entries


class Tracer:
    def __init__(self, engine: Engine, orders: TraceOrders) -> None:
        self._engine, self._orders = engine, orders
        self._trace = LineWriter(Path(orders.file))
        self._kills = sum(entry["killed"] for entry in read_entries(self._trace.path))
        self._is_doomed = False

    def at_safe_point(self) -> None:
        attempt = self._engine.attempt
        if attempt.catching_up_to:
            return
        with attempt.board.during(Phase.SAVE):  # It takes about as long, and is no hang.
            reading = _of_all(attempt.group.exchange(self._read()))
        if attempt.group.leads:
            self._trace.append([asdict(reading)], wait=False)
        attempt.group.exchange(None)  # No rank may end the attempt before that is written.
        if self._is_doomed:
            os.kill(os.getpid(), signal.SIGKILL)
        if reading.point.step >= self._orders.steps:
            script.end(attempt.board)
        if reading.resumable and reading.point in self._orders.kills[self._kills :]:
            # Left to the clock, the restart would go on from a different point each time.
            self._engine.saver.take_waiting()
            self._is_doomed = True

    def _read(self) -> Reading:
        engine, position = self._engine, self._engine.attempt.position
        elsewhere = engine.tracked.elsewhere
        states = {name: state_of(item, elsewhere) for name, item in engine.tracked.objects.items()}
        states["run.state"] = engine.state.values
        return Reading(
            point=Point(position.step, position.loop, position.epoch, position.within),
            kills=self._kills,
            resumable=engine.saver.can_take(),
            tracked={name: fingerprints(state, name) for name, state in states.items()},
            variables=untracked(script.own_frames(), {*elsewhere, id(engine.state.values)}),
            killed=self._is_doomed,
        )


def _of_all(readings: list[Reading]) -> Reading:
    """Rank 0's, and under a path of its own whatever another rank holds otherwise."""
    first, *others = readings
    tracked = {name: dict(parts) for name, parts in first.tracked.items()}
    for rank, reading in enumerate(others, 1):
        for name, parts in reading.tracked.items():
            for path, found in parts.items():
                if found != first.tracked[name].get(path):
                    tracked[name][f"{path}/(rank {rank})"] = found
    return replace(first, tracked=tracked, resumable=all(each.resumable for each in readings))
