"""Behaves as XLM's train.py does. Its model is the list of the shards that it has seen."""

import argparse
import os
import signal
import uuid
from pathlib import Path

from files import load, record, save, strikes, truncate, wait_if

parser = argparse.ArgumentParser()
for flag in ("data_path", "exp_name", "exp_id", "reload_model", "reload_checkpoint", "lgs"):
    parser.add_argument(f"--{flag}", default="")
parser.add_argument("--dump_path", default="./dumped/")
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
source = checkpoint if checkpoint.exists() else args.reload_checkpoint or args.reload_model
seen = load(source)["model"] if source else []
wait_if(f"wait-{len(seen)}")
if not strikes(f"no-checkpoint-{len(seen)}"):
    save({"model": [*seen, shard]}, checkpoint)
if strikes(f"kill-{len(seen)}"):
    truncate(checkpoint)
    os.kill(os.getpid(), signal.SIGKILL)
