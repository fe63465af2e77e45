"""Folders that the real Transformers, PEFT and Lightning write, loaded into their real models."""

import os
import shutil
from pathlib import Path

import pytest
import safetensors.torch
import torch
from torch import nn

import onward
from onward.worker.start import end_current_run

IDS = torch.tensor([[1, 2, 3, 4]])
SMALL = {"vocab_size": 16, "hidden_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2}


def gpt2(kind="GPT2LMHeadModel"):
    import transformers

    config = transformers.GPT2Config(**SMALL, bos_token_id=0, eos_token_id=0)
    return getattr(transformers, kind)(config).eval()


def same(first, second):
    torch.testing.assert_close(dict(first), dict(second), rtol=0, atol=0)


@pytest.fixture
def begun(start):
    """Starts a run from a source, and returns the model as the loop finds it."""

    def begun(source, model):
        run = start(dir=f"runs/{len(list(Path().glob('runs/*')))}", weights=str(source))
        run.track(model=run.prepare(model))
        list(run.steps(1))
        end_current_run()
        return model.eval()

    return begun


def test_a_trainers_output_folder(begun, capsys):
    import transformers

    arguments = transformers.TrainingArguments(
        "out", num_train_epochs=3, per_device_train_batch_size=1, save_strategy="epoch",
        eval_strategy="epoch", metric_for_best_model="loss", greater_is_better=True,
        learning_rate=0.01, report_to=[], use_cpu=True, disable_tqdm=True,
    )  # fmt: skip
    data = [{"input_ids": IDS[0], "labels": IDS[0]}] * 4
    trainer = transformers.Trainer(gpt2(), arguments, train_dataset=data, eval_dataset=data)
    trainer.train()

    def place(source="out", **choice):
        loaded = onward.load(source, **choice)
        return loaded.path.parent.name, loaded.step, loaded.epoch

    assert place() == place("out/checkpoint-12") == ("checkpoint-12", 12, 3)
    assert place(epoch=2) == place(step=8) == place("out:checkpoint-8") == ("checkpoint-8", 8, 2)
    assert place(name="best") == place("out/checkpoint-4", step=4) == ("checkpoint-4", 4, 1)
    with pytest.raises(onward.CheckpointError, match="checkpoint-4, checkpoint-8, checkpoint-12"):
        place(step=5)
    same(begun("out", gpt2()).state_dict(), trainer.model.state_dict())

    trainer.save_model()
    assert place()[0] == "out"
    os.utime("out/model.safetensors", (0, 0))
    Path("out/checkpoint-12/model.safetensors").write_bytes(b"")
    assert place()[0] == "checkpoint-8"
    said = capsys.readouterr().err
    assert "is older than checkpoint-12" in said and "it is empty" in said


def test_shards_are_read_all_or_not_at_all(begun, capsys):
    (source := gpt2()).save_pretrained("net", max_shard_size="2KB")
    index, first = Path("net/model.safetensors.index.json"), min(Path("net").glob("model-*"))
    same(begun("net", gpt2()).state_dict(), source.state_dict())
    same(onward.load(index), onward.load("net"))
    assert len(onward.load(first)) < len(onward.load("net"))
    assert "is one shard of a model" in capsys.readouterr().err
    for damage, message in [
        (lambda: safetensors.torch.save_file({"x": IDS}, first), "lacks transformer"),
        (first.unlink, first.name),
        (lambda: index.write_text("{"), "is damaged"),
        (index.unlink, "is missing"),
    ]:
        damage()
        with pytest.raises(onward.CheckpointError, match=message):
            onward.load("net")


def test_an_old_bin_file_with_masks_fits_with_or_without_a_head(begun, capsys):
    body = gpt2("GPT2Model")
    os.mkdir("old")
    torch.save(body.state_dict() | {"h.0.attn.bias": torch.ones(2)}, "old/pytorch_model.bin")
    torch.save({}, "old/training_args.bin")
    whole = begun("old", gpt2())
    assert "0 missing, 1 extra, 0 misshapen\n  extra h.0.attn.bias" in capsys.readouterr().err
    same(whole.transformer.state_dict(), body.state_dict())
    assert whole.lm_head.weight is whole.transformer.wte.weight
    same(onward.load_model("old", constructor=gpt2).state_dict(), whole.state_dict())
    whole.save_pretrained("whole")
    wrapper = begun("whole", nn.ModuleDict({"encoder": gpt2("GPT2Model"), "head": nn.PReLU()}))
    same(wrapper.encoder.state_dict(), body.state_dict())


def test_tensors_that_transformers_joins_on_loading(begun, capsys):
    from transformers import MixtralConfig, MixtralForCausalLM

    config = MixtralConfig(**SMALL, num_key_value_heads=2, intermediate_size=4, num_local_experts=2)
    (source := MixtralForCausalLM(config)).save_pretrained("experts")
    assert onward.load("experts").keys() != source.state_dict().keys()
    same(begun("experts", MixtralForCausalLM(config)).state_dict(), source.state_dict())
    assert "0 missing, 0 extra" in capsys.readouterr().err


@pytest.mark.filterwarnings("ignore:.*(fan_in_fan_out|tie_word_embeddings)")
@pytest.mark.parametrize("kind", ["lora", "dora", "prompt", "added"])
def test_an_adapter(begun, kind, capsys):
    import peft

    def adapted(alpha=8):
        model = gpt2()
        model.load_state_dict(base.state_dict())
        if kind == "prompt":
            config = peft.PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=2)
            return peft.get_peft_model(model, config)
        config = peft.LoraConfig(
            r=2, lora_alpha=alpha, use_dora=kind == "dora", modules_to_save=["ln_f"]
        )
        if kind == "added":
            model.add_adapter(config)
            return model
        return peft.get_peft_model(model, config)

    base = gpt2()
    source = adapted().eval()
    for parameter in source.parameters():
        if parameter.requires_grad:
            nn.init.normal_(parameter)
    source.save_pretrained("adapter")
    same(begun("adapter", adapted()).state_dict(), source.state_dict())
    said = capsys.readouterr().err
    assert " 0 extra" in said and "will not act" not in said
    if kind != "lora":
        return
    begun("adapter", adapted(alpha=16))
    assert "lora_alpha is 8 in the source and 16 in the model" in capsys.readouterr().err
    (other := gpt2()).save_pretrained("other")
    assert torch.equal(begun("other", adapted())(IDS).logits, other(IDS).logits)
    with pytest.raises(onward.CheckpointError, match="PEFT adapter"):
        onward.load_model("adapter", constructor=gpt2)


@pytest.mark.filterwarnings("ignore")
def test_a_lightning_folder(begun):
    import lightning
    from lightning.pytorch.callbacks import ModelCheckpoint
    from lightning.pytorch.loggers import CSVLogger

    class Net(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.layer = nn.Linear(1, 1)

        def training_step(self, batch):
            return self.layer(batch).sum()

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), lr=0.1)

    def fit(epochs, resume=None, **saving):
        trainer = lightning.Trainer(
            accelerator="cpu", max_epochs=epochs, logger=CSVLogger("pl"), enable_progress_bar=False,
            callbacks=[ModelCheckpoint(save_top_k=-1, every_n_train_steps=1, **saving)],
        )  # fmt: skip
        trainer.fit(net := Net(), torch.utils.data.DataLoader(torch.ones(2, 1)), ckpt_path=resume)
        return net

    fit(2)
    net = fit(3, onward.load("pl").path)
    same(begun("pl", Net()).state_dict(), net.state_dict())
    assert onward.load("pl/lightning_logs").step == 6
    assert onward.load("pl/lightning_logs/version_0").step == onward.load("pl", epoch=1).step == 4
    assert onward.load("pl:step-3").path.name == "epoch=1-step=3.ckpt"

    fit(1, dirpath="same", save_last=True)
    again = fit(1, dirpath="same", save_last=True)
    assert onward.load("same").path.name == "last-v1.ckpt"
    same(onward.load("same", epoch=0)["state_dict"], again.state_dict())


@pytest.mark.system
def test_the_real_distilgpt2(begun, capsys):
    import huggingface_hub
    import transformers

    folder = huggingface_hub.snapshot_download(
        "distilbert/distilgpt2", allow_patterns=["config.json", "model.safetensors"]
    )
    real = transformers.GPT2LMHeadModel.from_pretrained(folder)
    model = begun(folder, transformers.GPT2LMHeadModel(real.config))
    assert "0 missing, 6 extra, 0 misshapen" in capsys.readouterr().err
    same(model.state_dict(), real.state_dict())
    assert model.lm_head.weight is model.transformer.wte.weight
    body = onward.load_model(folder, constructor=lambda: transformers.GPT2Model(real.config))
    same(body.state_dict(), real.transformer.state_dict())
    shutil.rmtree("runs")  # a gigabyte
