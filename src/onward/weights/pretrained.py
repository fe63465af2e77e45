"""Relates the names in the files of Transformers and PEFT to those in their live models.

Neither library is imported here. A module that is one of theirs shows that it is loaded already.
"""

import copy
import sys
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from torch import nn

from onward.errors import announce, describe
from onward.store.foreign.pretrained import read_json

ADAPTER_PREFIX = "base_model.model."
_ADAPTER_CONFIG = "adapter_config.json"
# These scale an adapter's output, and no tensor's shape shows them.
_ADAPTER_SCALES = ("lora_alpha", "use_rslora")


def models_in(module: nn.Module) -> dict[str, Any]:
    """Return the outermost Transformers models in a module, by the prefix of their tensors."""
    library = sys.modules.get("transformers.modeling_utils")
    if library is None:
        return {}
    found: dict[str, Any] = {}
    for name, part in module.named_modules():
        prefix = f"{name}." if name else ""
        if isinstance(part, library.PreTrainedModel) and not prefix.startswith(tuple(found)):
            found[prefix] = part
    return found


def names_in_files(module: nn.Module, live: Mapping[str, Any]) -> dict[str, list[str]]:
    """Return the other names that a file may have for each tensor of `live`, the module's state.

    A file knows nothing of what a script has wrapped its model in, or of PEFT's layers, and it may
    be of the same model with or without a head.
    """
    names = {key: [name] for key, name in _names_in_adapter(module, live).items()}
    models = models_in(module)
    if len(models) > 1:
        return names  # Nothing says which of them a file is meant for.
    prefix, model = next(iter(models.items()), (ADAPTER_PREFIX, None))
    body = getattr(model, "base_model_prefix", "")
    adapter = _active_adapter(module)
    for key in live:
        if key.startswith(prefix):
            name = key.removeprefix(prefix)
            for layer in ("base_layer", "original_module", f"modules_to_save.{adapter}"):
                name = name.replace(f".{layer}.", ".")
            spellings = [name, name.removeprefix(f"{body}."), f"{body}.{name}"] if body else [name]
            names.setdefault(key, []).extend(spellings)
    return names


def _adapted(module: nn.Module) -> tuple[str, Any]:
    """Return the outermost part that has PEFT's adapters, if any, with its tensors' prefix."""
    for name, part in module.named_modules() if "peft" in sys.modules else ():
        if hasattr(type(part), "active_adapters") and getattr(part, "peft_config", None):
            return (f"{name}." if name else ""), part
    return "", None


def _active_adapter(module: nn.Module) -> str | None:
    _, model = _adapted(module)
    if model is None:
        return None
    active = model.active_adapters  # a property in PEFT, and a method in Transformers
    return next(iter(active() if callable(active) else active), None)


def _names_in_adapter(module: nn.Module, live: Mapping[str, Any]) -> dict[str, str]:
    """Ask PEFT under which name it would save each tensor of the active adapter."""
    adapter = _active_adapter(module)
    if adapter is None:
        return {}
    prefix, model = _adapted(module)
    if model.peft_config[adapter].is_prompt_learning:
        saved = {"prompt_embeddings": model.prompt_encoder[adapter].embedding.weight}
    else:
        own = {key.removeprefix(prefix): live[key] for key in live if key.startswith(prefix)}
        saved = sys.modules["peft"].get_peft_model_state_dict(
            model, state_dict=own, adapter_name=adapter, save_embedding_layers=False
        )
        # Files have the prefix also where Transformers itself has added the adapter.
        saved = {ADAPTER_PREFIX + k.removeprefix(ADAPTER_PREFIX): v for k, v in saved.items()}
    names = {id(tensor): name for name, tensor in saved.items()}
    return {key: names[id(tensor)] for key, tensor in live.items() if id(tensor) in names}


def adapter_differences(module: nn.Module, file: Path) -> list[str]:
    """List the settings by which the module would scale an adapter otherwise than its source."""
    adapter = _active_adapter(module)
    if adapter is None:
        return []
    here = vars(_adapted(module)[1].peft_config[adapter])
    there = read_json(file.with_name(_ADAPTER_CONFIG))
    return [
        f"{key} is {there[key]} in the source and {here[key]} in the model"
        for key in _ADAPTER_SCALES
        if key in there and key in here and there[key] != here[key]
    ]


def converted(model: Any, weights: Mapping[str, Any]) -> Mapping[str, Any]:
    """Have Transformers load the weights into a second such model, and return what that took.

    Its files keep an architecture's first layout. On loading it renames tensors, and joins some,
    such as those of a layer's experts. Tensors that it has no use for are returned as they are.
    """
    try:
        with torch.random.fork_rng(devices=[]):  # It draws the tensors that the file lacks.
            twin, report = type(model).from_pretrained(
                None,
                config=copy.deepcopy(model.config),
                state_dict=dict(weights),
                dtype=model.dtype,
                ignore_mismatched_sizes=True,
                output_loading_info=True,
            )
    except Exception as error:  # A script's own subclass may take other arguments.
        announce(f"Transformers cannot convert the weights' names: {describe(error)}")
        return weights
    taken = {k: v for k, v in twin.state_dict().items() if k not in report["missing_keys"]}
    # Only their names and shapes are wanted, for the report.
    unused = {key: weights.get(key, torch.empty(0)) for key in sorted(report["unexpected_keys"])}
    misshapen = {key: torch.empty(shape) for key, shape, _ in report["mismatched_keys"]}
    return unused | taken | misshapen
