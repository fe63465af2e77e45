"""An unchanged script for Transformers' `Trainer`."""

import torch
import transformers
from trial import DEVICE, EPOCHS, SIZE, STEPS, die_if_due, report, weights_of


class Fault(transformers.TrainerCallback):
    def on_step_end(self, args, state, control, **_):
        die_if_due(state.global_step)


transformers.set_seed(0)
shape = SIZE.transformer
sizes = {"n_embd": shape.width, "n_layer": shape.layers, "n_head": shape.heads}
config = transformers.GPT2Config(
    vocab_size=shape.vocabulary, n_positions=shape.context, bos_token_id=0, eos_token_id=0, **sizes
)
model = transformers.GPT2LMHeadModel(config)
texts = torch.randint(shape.vocabulary, (STEPS * shape.batch, shape.context))
arguments = transformers.TrainingArguments(
    "out",
    per_device_train_batch_size=shape.batch,
    num_train_epochs=EPOCHS,
    save_strategy="no",
    report_to=[],
    disable_tqdm=True,
    use_cpu=DEVICE == "cpu",
    bf16=DEVICE == "cuda",
)
rows = [{"input_ids": text, "labels": text} for text in texts]
transformers.Trainer(model, arguments, train_dataset=rows, callbacks=[Fault()]).train()
assert model.device.type == DEVICE
report(weights_of(model))
