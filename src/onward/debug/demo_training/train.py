"""Trains a byte-level language model on functions from Python's standard library.

An ordinary Onward script, except that it leaves notes for `onward demo` in its run folder.
"""

import ast
import functools
import json
import os
import random
import sysconfig
from pathlib import Path

import psutil
import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.nn.utils.rnn import pad_sequence

import onward
from onward.tensors.memory import holes_in_heap

SHORTEST, LONGEST = 60, 2500  # bytes
ALPHABET, CONTEXT, EMBEDDING, WIDTH = 128, 4, 8, 48
PADDING = -100

Batch = tuple[Tensor, Tensor]


def library_functions(count: int) -> list[bytes]:
    """Return the source of so many functions, the same ones each time."""
    files = sorted(Path(sysconfig.get_path("stdlib")).glob("*.py"))
    random.Random(0).shuffle(files)
    found: list[bytes] = []
    for file in files:
        source = file.read_bytes()
        lines = source.splitlines(keepends=True)
        for node in ast.walk(ast.parse(source)):
            if isinstance(node, ast.FunctionDef):
                text = b"".join(lines[node.lineno - 1 : node.end_lineno])
                if SHORTEST <= len(text) <= LONGEST and text.isascii():
                    found.append(text)
        if len(found) >= count:
            return found[:count]
    raise SystemExit(f"This Python's library has the source of only {len(found)} such functions.")


def collate(samples: list[tuple[int, bytes]]) -> Batch:
    """Pad every text to the longest, so that one long function makes a large batch."""
    texts = [torch.tensor(list(text)) for _, text in samples]
    numbers = torch.tensor([number for number, _ in samples])
    return numbers, pad_sequence(texts, batch_first=True, padding_value=PADDING)


class Model(nn.Module):
    """Predicts each byte from the few before it."""

    def __init__(self) -> None:
        super().__init__()
        self.embedding = nn.Embedding(ALPHABET, EMBEDDING)
        self.layers = nn.Sequential(
            nn.Linear(CONTEXT * EMBEDDING, WIDTH), nn.ReLU(), nn.Linear(WIDTH, ALPHABET)
        )
        self.dropout = nn.Dropout(0.05)

    def forward(self, texts: Tensor) -> Tensor:
        earlier = self.dropout(self.embedding(F.pad(texts.clamp(min=0), (CONTEXT, -1))))
        logits: Tensor = self.layers(earlier.unfold(1, CONTEXT, 1).flatten(2))
        return logits


def memory_in_use() -> int:
    """Return what `--memory-cap` has to leave room for. Only Linux has such a figure."""
    return int(getattr(psutil.Process().memory_info(), "data", 0)) - holes_in_heap()


@functools.cache
def tell_of_process(folder: Path, pid: int) -> None:
    """Let the demo know which process to kill. Each restart is a new one, forked at the loop."""
    (draft := folder / "worker.new").write_text(str(pid))
    draft.replace(folder / "worker.pid")


def main() -> None:
    torch.set_num_threads(1)  # More would not speed up so small a model.
    run = onward.start(device="cpu")

    functions = library_functions(run.config["functions"])
    train = run.loader(
        list(enumerate(functions)),
        batch_size=run.config["batch_size"],
        shuffle=True,
        collate_fn=collate,
        cost=lambda sample: len(sample[1]),
    )
    model = run.prepare(Model())
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.02)
    steps = run.config["epochs"] * len(train)
    scheduler = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, steps)
    run.track(model=model, optimizer=optimizer, scheduler=scheduler)
    run.state["uses"] = torch.zeros(len(functions), dtype=torch.long)
    idle = busiest = memory_in_use()

    def loss_fn(batch: Batch) -> tuple[Tensor, dict[str, float], Tensor]:
        nonlocal busiest
        numbers, texts = batch
        logits = model(texts)
        loss = F.cross_entropy(logits.flatten(0, 1), texts.flatten(), ignore_index=PADDING)
        busiest = max(busiest, memory_in_use())
        return loss, {}, numbers

    for _ in run.epochs(run.config["epochs"]):
        for batch in train:
            tell_of_process(run.dir, os.getpid())
            result = run.update(optimizer, loss_fn, batch, count=lambda b: (b[1] != PADDING).sum())
            scheduler.step()
            if result.applied:
                run.state["uses"] += result.outputs.bincount(minlength=len(functions))

    notes = {"uses": run.state["uses"].tolist(), "idle": idle, "busiest": busiest}
    (run.dir / "notes.json").write_text(json.dumps(notes))


if __name__ == "__main__":
    main()
