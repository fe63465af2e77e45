"""Runs every benchmark in turn. Leave the machine alone meanwhile."""

import subprocess
import sys

TOPICS = [
    "restarts",
    "trainers",
    "snapshots",
    "steps",
    "scaling",
    "memory",
    "shards",
    "splits",
    "views",
    "demo",
]

for topic in sys.argv[1:] or [*TOPICS, "mirror", "gauntlet", "soak"]:
    print(f"\n## {topic}\n", flush=True)
    subprocess.run([sys.executable, "-m", f"benchmarks.{topic}"], check=True)
