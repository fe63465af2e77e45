"""Lets a script say what it has done, and stop where $STOP_AT says."""

import os
import signal


def did(what, rank=0):
    with open(f"work-{rank}.txt", "a") as file:
        print(what, file=file)


def did_step(step, samples, rank=0):
    did(f"step {step}: {samples.tolist()}", rank)
    if str(step + 1) == os.environ.get("STOP_AT"):
        signal.raise_signal(signal.SIGTERM)


def await_stop(point):
    """For a program that does not use Onward's loop, whose stop has to come from outside."""
    if str(point) == os.environ.get("STOP_AT"):
        print("waiting to be stopped", flush=True)
        signal.pause()
