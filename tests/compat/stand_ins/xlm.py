"""Behaves as XLM's train.py does. Its model is the list of each epoch's shard."""

import argparse
import json
import os
import signal
import sys
import time
import uuid
from pathlib import Path

from files import load, record, save, strikes, truncate, wait_if

parser = argparse.ArgumentParser()
for flag in ("data_path", "exp_name", "exp_id", "reload_model", "reload_checkpoint", "lgs"):
    parser.add_argument(f"--{flag}", default="")
parser.add_argument("--dump_path", default="./dumped/")
parser.add_argument("--stopping_criterion", default="")
parser.add_argument("--max_epoch", type=int)
parser.add_argument("--scores", type=json.loads, default=[])  # of each epoch; not one of XLM's
args = parser.parse_args()
signal.signal(signal.SIGTERM, signal.SIG_IGN)

data, experiment = Path(args.data_path), Path(args.dump_path, args.exp_name)
shard = (data / "train.en.pth").read_text()
record(shard=shard, files=sorted(os.listdir(data)), ngpu=os.environ.get("NGPU"))
folder = experiment / (args.exp_id or uuid.uuid4().hex[:10])
# Without --exp_id each rank draws a folder of its own, and only the master saves.
for rank_folder in (folder, experiment / "0000rank1"):
    rank_folder.mkdir(parents=True, exist_ok=True)
    (rank_folder / "train.log").touch()
checkpoint = folder / "checkpoint.pth"
state = {"epoch": -1, "best": 1e12, "model": []}
if source := checkpoint if checkpoint.exists() else args.reload_checkpoint:
    state = load(source)
elif args.reload_model:
    state["model"] = load(args.reload_model)["model"]

# Both counts begin anew at each launch. The default is not XLM's, which is 100000.
without_gain = 0
for _ in range(args.max_epoch if args.max_epoch is not None else len(args.scores) or 1):
    epoch, seen = state.get("epoch", -1) + 1, state["model"]
    wait_if(f"wait-{len(seen)}")
    if strikes(f"early-kill-{len(seen)}"):
        os.kill(os.getpid(), signal.SIGKILL)
    if args.stopping_criterion:
        score = args.scores[epoch]
        with (folder / "train.log").open("a") as log:
            print(f"INFO - __log__:{json.dumps({'epoch': epoch, 'ppl': score})}", file=log)
        without_gain = 0 if score < state["best"] else without_gain + 1
        state["best"] = min(state["best"], score)
        if without_gain > int(args.stopping_criterion.partition(",")[2]):
            sys.exit()
    if strikes(f"await-spare-{len(seen)}"):
        while not any(load(spare) == state for spare in folder.glob(".spare-*.pth")):
            time.sleep(0.01)
    state |= {"epoch": epoch, "model": [*seen, shard]}
    if not strikes(f"no-checkpoint-{len(seen)}"):
        save(state, checkpoint)
    if strikes(f"kill-{len(seen)}"):
        truncate(checkpoint)
        os.kill(os.getpid(), signal.SIGKILL)
