"""Follows the protocol of dcm-net's run.py: one epoch or one evaluation, then an exit code.

It writes no scores, so only the journal knows which epochs are evaluated.
"""

import argparse
import sys
from pathlib import Path

from files import load, save
from work import await_stop, did

parser = argparse.ArgumentParser()
for flag in ("-c", "-r", "-p", "-o"):
    parser.add_argument(flag)
for flag in ("-e", "-s"):
    parser.add_argument(flag, action="store_true")
args = parser.parse_args()
folder = Path("saved/net/1")

state = load(args.r) if args.r else {"epoch": 0, "batches": []}
if args.e:
    did(f"evaluated {state}")
    sys.exit(10)
epoch = state["epoch"] + 1
if epoch > 3:
    sys.exit(0)
for batch in range(len(state["batches"]), 2 * epoch):
    if batch == 3 and not args.p:
        save(state, folder / "checkpoint-curr.pth")
        (folder / "max_num_points.txt").write_text(f"{epoch};100")
        sys.exit(91)
    await_stop(batch)
    state["batches"].append(batch)
    did(f"batch {batch}, with -p {args.p} -o {args.o} -s {args.s}")
save({**state, "epoch": epoch}, folder / f"checkpoint-epoch{epoch}.pth")
sys.exit(92)
