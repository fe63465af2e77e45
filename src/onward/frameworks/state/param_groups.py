"""Parameter groups that a script adds to an optimizer as it trains, as in gradual unfreezing."""

from collections.abc import Mapping

from torch import nn
from torch.optim import Optimizer

Names = list[list[str | None]]


def _named(modules: Mapping[str, nn.Module]) -> dict[str, nn.Parameter]:
    return {f"{n}/{k}": p for n, module in modules.items() for k, p in module.named_parameters()}


def added_groups(optimizer: Optimizer, declared: int, modules: Mapping[str, nn.Module]) -> Names:
    """The parameters of each group beyond the first `declared`, by their names in the modules."""
    groups = optimizer.param_groups[declared:]
    names = {id(parameter): name for name, parameter in _named(modules).items()} if groups else {}
    return [[names.get(id(parameter)) for parameter in group["params"]] for group in groups]


def add_groups(
    optimizer: Optimizer, total: int, added: Names, modules: Mapping[str, nn.Module]
) -> None:
    """Add the groups whose adding the script has not come past again."""
    missing = total - len(optimizer.param_groups)
    parameters = _named(modules) if 0 < missing <= len(added) else {}
    for names in added[-missing:] if parameters else ():
        if all(name in parameters for name in names):
            optimizer.add_param_group({"params": [parameters[str(name)] for name in names]})
