"""Fine-tunes DistilGPT2 on Python's own source with Transformers' `Trainer`. Onward is not named.

Run it with `onward run examples/with_transformers.py`. It needs `pip install transformers
accelerate`, and downloads the model.
"""

import argparse
import inspect

from transformers import (
    AutoModelForCausalLM,
    AutoTokenizer,
    DataCollatorForLanguageModeling,
    Trainer,
    TrainingArguments,
    set_seed,
)

MODEL = "distilbert/distilgpt2"

set_seed(0)
tokenizer = AutoTokenizer.from_pretrained(MODEL)
tokenizer.pad_token = tokenizer.eos_token
lines = [line.strip() for line in inspect.getsource(argparse).splitlines() if len(line) > 40]
rows = [tokenizer(line, truncation=True, max_length=32) for line in lines[:200]]

arguments = TrainingArguments(
    "distilgpt2-argparse",
    num_train_epochs=2,
    per_device_train_batch_size=4,
    gradient_accumulation_steps=2,
    eval_strategy="epoch",
    save_strategy="no",
)
trainer = Trainer(
    AutoModelForCausalLM.from_pretrained(MODEL),
    arguments,
    DataCollatorForLanguageModeling(tokenizer, mlm=False),
    train_dataset=rows[24:],
    eval_dataset=rows[:24],
)
trainer.train()
trainer.save_model()
