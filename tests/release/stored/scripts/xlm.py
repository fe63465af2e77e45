"""Follows the protocol of XLM's train.py. Its model is the list of the shards that it has seen."""

import argparse
from pathlib import Path

from files import load, save
from work import await_stop, did

parser = argparse.ArgumentParser()
for flag in ("data_path", "dump_path", "exp_name", "reload_model"):
    parser.add_argument(f"--{flag}")
args = parser.parse_args()

seen = load(args.reload_model)["model"] if args.reload_model else []
await_stop(len(seen))
seen.append(Path(args.data_path, "train.txt").read_text().strip())
save({"model": seen}, Path(args.dump_path, args.exp_name, "1", "checkpoint.pth"))
did(f"{seen}, with {Path(args.data_path, 'valid.txt').read_text().strip()}")
