"""Writes a folder of text shards from the source of Python's standard library. No download."""

import argparse
import sysconfig
from pathlib import Path

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("folder", type=Path)
parser.add_argument("--shards", type=int, default=9)
parser.add_argument("--bytes", type=int, default=100_000, help="in each shard")
options = parser.parse_args()

sources = sorted(Path(sysconfig.get_path("stdlib")).glob("*.py"))
text = b"".join(source.read_bytes() for source in sources)
size = min(options.bytes, len(text) // options.shards)
options.folder.mkdir(parents=True, exist_ok=True)
for number in range(options.shards):
    (options.folder / f"{number:03}.txt").write_bytes(text[number * size : (number + 1) * size])
print(f"{options.shards} shards of {size:,} bytes in {options.folder}")
