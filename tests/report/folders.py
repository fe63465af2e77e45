"""Run folders as a launch leaves them, written without training anything."""

import json
import time
from dataclasses import replace

from onward.config.layers import dump
from onward.runs.paths import RunPaths
from onward.runs.record import Command, Record


def make_run(folder, *, rows=(), events=(), config=None, **fields):
    paths = RunPaths(folder)
    paths.logs.mkdir(parents=True, exist_ok=True)
    now = time.time()
    record = Record(Command("script", ["train.py"], "/"), now, state="finished", updated=now)
    paths.record.write_bytes(replace(record, **fields).render())
    paths.config.write_text(dump(config or {}))
    for path, entries in ((paths.metrics, rows), (paths.journal, events)):
        with path.open("w") as file:
            file.writelines(json.dumps(entry) + "\n" for entry in entries)
    return paths


def event(kind, **facts):
    return {"time": 1.7e9, "event": kind, **facts}
