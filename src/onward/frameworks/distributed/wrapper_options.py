"""The keywords of `run.prepare`. One script serves every launch, so it may give both wrappers'."""

import inspect
from collections.abc import Mapping
from typing import Any

from torch.nn.parallel import DistributedDataParallel

from onward.errors import UsageError, suggestion


def options_for(strategy: str | None, options: Mapping[str, Any]) -> dict[str, Any]:
    """Those that this strategy's wrapper takes. One that no wrapper takes is an error."""
    known = {"ddp": set(inspect.signature(DistributedDataParallel).parameters)}
    if options.keys() - known["ddp"]:
        from torch.distributed.fsdp import fully_shard  # This takes long.

        known["fsdp"] = {"blocks", *inspect.signature(fully_shard).parameters}
    names = sorted(set().union(*known.values()))
    for name in options:
        if name not in names:
            raise UsageError(
                f"run.prepare was given {name}=; expected compile, blocks, or a keyword of "
                f"DistributedDataParallel or fully_shard.{suggestion(name, names)}"
            )
    return {name: value for name, value in options.items() if name in known.get(strategy or "", ())}
