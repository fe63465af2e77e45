"""A Hugging Face language model with tied weights, on lines of Python's own source.

It needs `pip install transformers`, and downloads nothing: the model is built from a config.
"""

import argparse
import inspect

import torch
from torch.nn.utils.rnn import pad_sequence
from transformers import GPT2Config, GPT2LMHeadModel, get_linear_schedule_with_warmup

import onward

EPOCHS = 3

run = onward.start()

lines = [line.strip() for line in inspect.getsource(argparse).splitlines()]
lines = [torch.tensor(list(line.encode()[:64])) for line in lines if len(line) > 10]


def collate(lines):
    labels = pad_sequence(lines, batch_first=True, padding_value=-100)
    return {"input_ids": labels.clamp(min=0), "attention_mask": labels >= 0, "labels": labels}


config = GPT2Config(
    vocab_size=256, n_positions=64, n_embd=64, n_layer=2, n_head=4, bos_token_id=0, eos_token_id=0
)
model = run.prepare(GPT2LMHeadModel(config))  # Its output layer is its token embedding.
train = run.loader(lines[200:], batch_size=32, shuffle=True, collate_fn=collate)
val = run.loader(lines[:200], batch_size=64, collate_fn=collate, training=False, name="val")
optimizer = torch.optim.AdamW(model.parameters(), lr=3e-3)
scheduler = get_linear_schedule_with_warmup(optimizer, 10, EPOCHS * len(train))
run.track(model=model, optimizer=optimizer, scheduler=scheduler)


def loss_fn(batch):
    return model(**batch).loss


# The loss is a mean over tokens, so the pieces of a batch weigh as much as they have tokens.
def tokens(batch):
    return batch["attention_mask"][:, 1:].sum()


for epoch in run.epochs(EPOCHS):
    for batch in train:
        run.update(optimizer, loss_fn, batch, count=tokens, clip=1.0)
        scheduler.step()
    print(f"epoch {epoch + 1}: validation loss {run.evaluate(loss_fn, val, count=tokens).loss:.3f}")

if run.rank == 0:
    model.save_pretrained(run.dir / "pretrained")
