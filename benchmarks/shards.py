"""What reading by shards costs, in memory and in speed.

Memory: one epoch over 10 shards and one over 100, each in a fresh process. The peak is that of the
proportional set size, summed over the process and all its descendants, sampled from outside. Each
load also counts the shards that are held at that moment, by the file locks that they carry, so the
count covers every process.

Speed: samples per second over a whole epoch, the first shard's load included, against the same
samples in one tensor with the same `num_workers`. The two take turns.
A load takes about a third as long as a shard's training: without workers it waits, as for a disk,
and with a worker it computes in Python, as a tokenizer does.
"""

import argparse
import contextlib
import fcntl
import functools
import io
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import psutil
import torch

import onward
from benchmarks.measuring import heading, ratio, row
from onward.worker.start import end_current_run

WIDTH, BATCH = 256, 64


class HeldShard:
    """Rows with a lock that lasts as long as any process holds them."""

    def __init__(self, folder, megabytes, number):
        self.lock = (folder / f"{number}.lock").open("w")
        fcntl.flock(self.lock, fcntl.LOCK_EX)
        with (folder / "held").open("a") as log:
            print(sum(map(is_locked, folder.glob("*.lock"))), file=log)
        self.rows = torch.full((4 * BATCH + 7, megabytes * 1000), float(number))

    def __len__(self):
        return len(self.rows)

    def __getitem__(self, index):
        return self.rows[index, :WIDTH]


def is_locked(path):
    with path.open() as file:
        try:
            fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
        except BlockingIOError:
            return True
    return False


def train(source, workers):
    """Samples per second in one epoch."""
    with tempfile.TemporaryDirectory() as folder:
        with contextlib.redirect_stderr(io.StringIO()):
            run = onward.start(dir=Path(folder) / "run", device="cpu")
        torch.set_num_threads(1)
        layers = [torch.nn.Linear(WIDTH, 1024), torch.nn.GELU(), torch.nn.Linear(1024, WIDTH)]
        model = run.prepare(torch.nn.Sequential(*layers))
        optimizer = torch.optim.AdamW(model.parameters())
        loader = run.loader(source, BATCH, shuffle=True, num_workers=workers)
        run.track(model=model, optimizer=optimizer)
        for _ in run.epochs(1):
            began, samples = time.perf_counter(), 0
            for batch in loader:
                run.update(optimizer, lambda rows: (model(rows) - rows).square().mean(), batch)
                samples += len(batch)
            seconds = time.perf_counter() - began
        end_current_run()
    return samples / seconds


def peak_memory(shards, megabytes, workers):
    """In bytes, with the most shards that were held at once."""
    with tempfile.TemporaryDirectory() as folder:
        words = ["-m", __spec__.name, "--hold", folder, *map(str, (shards, megabytes, workers))]
        process, peak = psutil.Popen([sys.executable, *words], stdin=subprocess.DEVNULL), 0
        while process.poll() is None:
            with contextlib.suppress(psutil.Error):
                members = [process, *process.children(recursive=True)]
                peak = max(peak, sum(member.memory_full_info().pss for member in members))
            time.sleep(0.03)
        if process.returncode:
            raise SystemExit(f"the epoch over {shards} shards failed")
        return peak, max(map(int, (Path(folder) / "held").read_text().split()))


def slow_load(rows, seconds, computes, number):
    if computes:
        until = time.thread_time() + seconds
        while time.thread_time() < until:
            " some words to split".split()  # noqa: SIM905
    else:
        time.sleep(seconds)
    return rows[number].clone()


def speed_ratio(shards, steps, workers, rounds=4):
    rows = torch.randn(shards, steps * BATCH + 7, WIDTH)
    train(rows[0], 0)  # The first steps of a process are slow.
    seconds = rows.shape[1] / train(rows[0], 0) / 3
    sharded = onward.Shards(range(shards), functools.partial(slow_load, rows, seconds, workers > 0))
    whole = rows.flatten(0, 1)
    rates = [(train(sharded, workers), train(whole, workers)) for _ in range(rounds)]
    return ratio(*zip(*rates, strict=True), paired=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--tiny", action="store_true", help="only prove that it runs; its figures mean nothing"
    )
    parser.add_argument("--hold", nargs=4, help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.hold:
        folder, (shards, megabytes, workers) = Path(options.hold[0]), map(int, options.hold[1:])
        train(
            onward.Shards(range(shards), functools.partial(HeldShard, folder, megabytes)), workers
        )
        return

    few, many, megabytes = (3, 6, 1) if options.tiny else (10, 100, 50)
    heading()
    for workers in (0, 2):
        (low, _), (high, held) = (peak_memory(n, megabytes, workers) for n in (few, many))
        name = f"Peak memory with {many} shards and with {few}, num_workers={workers}, one run each"
        row(name, f"{high / 1e6:.0f} MB and {low / 1e6:.0f} MB")
        row(f"Most shards held, num_workers={workers}", held)
    for workers in (0, 1):
        share = speed_ratio(3, 5, workers, 2) if options.tiny else speed_ratio(16, 150, workers)
        name = f"Samples per second against data in memory, num_workers={workers}"
        row(name, f"{share:.2f}")


if __name__ == "__main__":
    main()
