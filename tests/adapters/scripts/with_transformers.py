"""Fine-tunes a tiny language model with a trainer of Transformers', as `options.json` says."""

import os

import datasets
import hooks
import torch
import transformers
from hooks import OPTIONS
from tokenizers import Tokenizer, models, pre_tokenizers
from transformers import (
    DataCollatorForLanguageModeling,
    EarlyStoppingCallback,
    GPT2Config,
    GPT2LMHeadModel,
    PreTrainedTokenizerFast,
    Trainer,
    TrainerCallback,
    TrainingArguments,
)
from transformers.integrations import integration_utils
from transformers.trainer_utils import get_last_checkpoint

datasets.disable_progress_bars()
if OPTIONS.get("seeded", True):
    transformers.set_seed(3)
WORDS = ["<pad>", "<eos>", "<mask>", *(f"w{number}" for number in range(29))]
words = Tokenizer(models.WordLevel({word: n for n, word in enumerate(WORDS)}, "<pad>"))
words.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
tokenizer = PreTrainedTokenizerFast(
    tokenizer_object=words, pad_token="<pad>", eos_token="<eos>", mask_token="<mask>"
)
size = OPTIONS.get("samples", 10)
rows = [torch.randint(3, 32, (3 + number % 5,)).tolist() for number in range(size)]
texts = [" ".join(WORDS[number] for number in row) for row in rows]
config = GPT2Config(
    vocab_size=32, n_positions=32, n_embd=8, n_layer=1, n_head=2, bos_token_id=1, eos_token_id=1
)
model = GPT2LMHeadModel(config)


class Rows(torch.utils.data.Dataset):
    def __init__(self, log):
        self.log = log

    def __len__(self):
        return len(rows)

    def __getitem__(self, index):
        hooks.note(self.log, index)
        return {"input_ids": rows[index]}


class Faults(TrainerCallback):
    """Keeps a count of its own too, which a resume has to bring back."""

    def __init__(self):
        self.steps = self.epochs = 0

    def on_epoch_begin(self, args, state, control, **_):
        self.epochs += 1

    def on_pre_optimizer_step(self, args, state, control, model, **_):
        self.steps += 1
        hooks.event(f"step {self.steps}")

    def on_evaluate(self, args, state, control, **_):
        hooks.event(f"evaluation {state.global_step}")

    def on_save(self, args, state, control, **_):
        hooks.event(f"save {state.global_step}")

    def on_train_end(self, args, state, control, **_):
        hooks.event("end")


class Board(integration_utils.TensorBoardCallback):
    """Only makes its folder, as a real writer would import TensorFlow in every launch."""

    def __init__(self):
        self.tb_writer = self.logging_dir = None
        integration_utils.default_logdir = lambda: f"runs/{os.getpid()}"  # for the time of day

    def _init_summary_writer(self, args):
        os.makedirs(self.logging_dir, exist_ok=True)


class Hungry(Trainer):
    """Has a loss of its own, and needs memory for each token."""

    def compute_loss(self, model, inputs, **keywords):
        count = len(inputs["input_ids"])
        if model.training and inputs["input_ids"].numel() > OPTIONS["fits"]:
            torch.empty(1 << 60, dtype=torch.uint8, device=self.args.device)
        loss = super().compute_loss(model, inputs, **keywords)
        return loss * count if OPTIONS.get("sums") else loss


arguments = {
    "output_dir": "out",
    "num_train_epochs": 2,
    "per_device_train_batch_size": 2,
    "gradient_accumulation_steps": 2,
    "learning_rate": 0.02,
    "logging_steps": 2,
    "save_strategy": "no",
    "use_cpu": "device" not in OPTIONS,
    "disable_tqdm": True,
    "dataloader_pin_memory": False,
    **OPTIONS.get("arguments", {}),
}
faults, kind = Faults(), OPTIONS.get("trainer")
callbacks = [faults, *([EarlyStoppingCallback(2, 10.0)] if OPTIONS.get("stops_early") else [])]
if OPTIONS.get("board"):
    callbacks.append(Board())
if not OPTIONS.get("dropout", True):
    for module in model.modules():
        module.p = 0.0
if OPTIONS.get("lora"):
    import peft

    lora = peft.LoraConfig(r=2, lora_dropout=0.1, fan_in_fan_out=True, task_type="CAUSAL_LM")
    model = peft.get_peft_model(model, lora)
if kind == "sft":
    from trl import SFTConfig, SFTTrainer

    data = datasets.Dataset.from_dict({"text": texts})
    given = SFTConfig(**arguments, bf16=False)
    trainer = SFTTrainer(
        model, given, train_dataset=data, processing_class=tokenizer, callbacks=callbacks
    )
elif kind == "dpo":
    import copy

    from trl import DPOConfig, DPOTrainer

    pairs = {"prompt": ["w1 "] * size, "chosen": texts, "rejected": texts[::-1]}
    trainer = DPOTrainer(
        model,
        copy.deepcopy(model),
        DPOConfig(**arguments, bf16=False),
        train_dataset=datasets.Dataset.from_dict(pairs),
        processing_class=tokenizer,
        callbacks=callbacks,
    )
elif kind == "sentences":
    import sentence_transformers as st
    from sentence_transformers.sentence_transformer import losses, modules

    layers = [modules.StaticEmbedding(words, embedding_dim=8), modules.Dropout(0.2)]
    model = st.SentenceTransformer(modules=layers, device="cpu")
    trainer = st.SentenceTransformerTrainer(
        model,
        st.SentenceTransformerTrainingArguments(**arguments, batch_sampler="no_duplicates"),
        datasets.Dataset.from_dict({"anchor": texts, "positive": [f"{t} w0" for t in texts]}),
        loss=losses.MultipleNegativesRankingLoss(model),
        callbacks=callbacks,
    )
else:
    data = Rows("reads")
    if OPTIONS.get("stream"):
        whole = datasets.Dataset.from_dict({"input_ids": rows})
        data = whole.to_iterable_dataset(num_shards=2).shuffle(seed=1, buffer_size=4)
    masks = {"mlm": False} | OPTIONS.get("collator", {})
    trainer = (Hungry if "fits" in OPTIONS else Trainer)(
        model,
        TrainingArguments(**arguments),
        DataCollatorForLanguageModeling(tokenizer, **masks),
        train_dataset=data,
        eval_dataset=torch.utils.data.Subset(Rows(os.devnull), range(4)),
        callbacks=callbacks,
    )
trainer = hooks.attach(trainer)
own = OPTIONS.get("resume")
own = get_last_checkpoint("out") if own == "last" and os.path.isdir("out") else own
result = trainer.train(resume_from_checkpoint=None if own == "last" else own)
hooks.event("after")
if OPTIONS.get("twice"):
    result = trainer.train()
    hooks.event("after both")
history = [
    {key: value for key, value in row.items() if "second" not in key and "time" not in key}
    for row in trainer.state.log_history
]
hooks.report(
    model,
    history=history,
    loss=result.training_loss,
    counts=vars(faults),
    best=trainer.state.best_model_checkpoint,
    files=sorted(name for name in os.listdir("out") if name.startswith("checkpoint")),
    values=[weight.flatten()[:4].tolist() for weight in model.parameters()],
    draw=torch.rand(()).item(),
)
