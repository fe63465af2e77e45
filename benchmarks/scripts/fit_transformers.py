"""Fine-tunes DistilGPT2 with `Trainer`, and reports each step. With `--save-every` it saves."""

import argparse
import json
import os
import time

import torch
from transformers import (
    AutoModelForCausalLM,
    Trainer,
    TrainerCallback,
    TrainingArguments,
    set_seed,
)
from transformers.trainer_utils import get_last_checkpoint

parser = argparse.ArgumentParser()
parser.add_argument("--save-every", type=int)
save_every = parser.parse_args().save_every


class Report(TrainerCallback):
    def on_step_end(self, args, state, control, **_):
        self.ended = time.monotonic()
        print(json.dumps({"step": state.global_step, "time": self.ended, "pid": os.getpid()}))

    def on_save(self, args, state, control, **_):
        print(json.dumps({"save": time.monotonic() - self.ended}))


set_seed(0)
rows = [{"input_ids": row, "labels": row} for row in torch.randint(50000, (20000, 32))]
arguments = TrainingArguments(
    "out",
    per_device_train_batch_size=2,
    save_strategy="steps" if save_every else "no",
    save_steps=save_every or 1,
    save_total_limit=2,
    use_cpu=True,
    disable_tqdm=True,
)
model = AutoModelForCausalLM.from_pretrained("distilbert/distilgpt2")
trainer = Trainer(model, arguments, train_dataset=rows, callbacks=[Report()])
trainer.train(resume_from_checkpoint=get_last_checkpoint("out") if save_every else None)
