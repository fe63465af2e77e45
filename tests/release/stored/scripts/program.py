"""A program that knows nothing of Onward, and has to be told where to go on from."""

import argparse
import os

from files import load, save
from work import await_stop, did

parser = argparse.ArgumentParser()
parser.add_argument("--epochs", type=int)
parser.add_argument("--ckpt")
args = parser.parse_args()

state = load(args.ckpt) if args.ckpt else {"epoch": 0, "value": 0}
for epoch in range(state["epoch"] + 1, args.epochs + 1):
    await_stop(epoch)
    state = {"epoch": epoch, "value": state["value"] * int(os.environ["BASE"]) + epoch}
    save(state, f"out/epoch={epoch}.ckpt")
    did(state)
