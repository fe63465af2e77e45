"""A transformer of 80 M parameters with AdamW, whose data takes 5 s to set up.

It saves once, after two steps, and reports the start of each step as a JSON line. The plain loop
resumes in the quickest way there is: it builds its model on no device, and maps its checkpoint.
"""

import json
import os
import sys
import time

import torch
import torch.nn.functional as F
from torch import nn

WORDS, WIDTH, LAYERS, SET_UP, SAVED_AT = 12_000, 768, 10, 5.0, 2


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.words = nn.Parameter(torch.empty(WORDS, WIDTH))
        self.layers = nn.Sequential(
            *(
                nn.TransformerEncoderLayer(WIDTH, 12, 4 * WIDTH, batch_first=True)
                for _ in range(LAYERS)
            )
        )
        if not self.words.is_meta:
            nn.init.normal_(self.words, std=0.02)

    def forward(self, tokens):
        logits = self.layers(F.embedding(tokens, self.words)) @ self.words.T
        return F.cross_entropy(logits.flatten(0, 1), tokens.flatten())


def read_data():
    time.sleep(SET_UP)
    return list(torch.randint(WORDS, (4096, 32)))


def report(step):
    print(json.dumps({"step": step, "pid": os.getpid(), "time": time.monotonic()}), flush=True)


def on_onward():
    import onward

    run = onward.start()
    train = run.loader(read_data(), 2, shuffle=True)
    model = run.prepare(Model())
    optimizer = torch.optim.AdamW(model.parameters(), 1e-4, fused=True)
    run.track(model=model, optimizer=optimizer)
    for _ in run.epochs():
        for batch in train:
            report(run.step)
            run.update(optimizer, model, batch)
            if run.step + 1 == SAVED_AT:
                run.save()


def plain():
    train, is_resumed = torch.utils.data.DataLoader(read_data(), 2, True), os.path.exists("last.pt")
    with torch.device("meta" if is_resumed else "cpu"):
        model = Model()
    if is_resumed:
        weights, moments = torch.load("last.pt", mmap=True)
        model.load_state_dict(weights, assign=True)
    optimizer = torch.optim.AdamW(model.parameters(), 1e-4, fused=True)
    if is_resumed:
        optimizer.load_state_dict(moments)
    for step, batch in enumerate(train, SAVED_AT * is_resumed):
        report(step)
        optimizer.zero_grad()
        model(batch).backward()
        optimizer.step()
        if step + 1 == SAVED_AT:
            torch.save((model.state_dict(), optimizer.state_dict()), "last.pt")


on_onward() if sys.argv[1] == "onward" else plain()
