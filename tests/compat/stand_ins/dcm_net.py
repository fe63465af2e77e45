"""Behaves as dcm-net's run.py does: one epoch or one evaluation, then an exit code."""

import argparse
import json
import os
import signal
import sys
from pathlib import Path

from files import load, record, save, strikes, wait_if

parser = argparse.ArgumentParser()
parser.add_argument("-c")
parser.add_argument("-r")
parser.add_argument("-p", type=int)
parser.add_argument("-o", type=int)
parser.add_argument("-e", action="store_true")
parser.add_argument("-s", action="store_true")
args = parser.parse_args()
config = json.loads(Path(args.c).read_text())
folder = Path(config["trainer"]["save_dir"], config["name"], str(config["id"]))
record(resume=args.r and Path(args.r).stem, evaluate=args.e, limit=[args.p, args.o])

if args.e and Path(args.r).with_suffix(".txt").exists():
    sys.exit(0)
folder.mkdir(parents=True, exist_ok=True)
state = load(args.r) if args.r else {"epoch": 0, "num": 0}
epoch = state["epoch"] + 1
# This comes before the evaluation too, so the last epoch is never evaluated.
if epoch > config["trainer"]["epochs"]:
    sys.exit(0)
if args.e:
    with Path(args.r).with_suffix(".txt").open("w") as scores:
        wait_if(f"evaluation-{state['epoch']}")
        scores.write(str({"mean IoU": 0.5}))
    sys.exit(10)

limit = args.p and int(args.p * 1.05 ** (epoch - args.o))
for number, size in list(enumerate(config["batches"]))[state["num"] :]:
    if strikes(f"kill-{epoch}"):
        os.kill(os.getpid(), signal.SIGKILL)
    if size > config["memory"] and not (limit and size > limit):
        save({"epoch": epoch - 1, "num": number}, folder / "checkpoint-curr.pth")
        if not limit or size < limit:
            (folder / "max_num_points.txt").write_text(f"{epoch};{size}")
        if config.get("shuffled"):  # The batch that did not fit does not come again.
            save({"epoch": epoch - 1, "num": number + 1}, folder / "checkpoint-curr.pth")
        sys.exit(91)
save({"epoch": epoch, "num": 0}, folder / f"checkpoint-epoch{epoch}.pth")
sys.exit(92)
