"""What a script that has no supervisor can tell about how it was launched."""

import os
import sys
from pathlib import Path

from onward.config.layers import load_layers
from onward.config.settings import Settings
from onward.errors import announce
from onward.protocol.messages import Team
from onward.runs.launch import Launch
from onward.runs.record import Command


def this_launch() -> Launch:
    main = sys.modules["__main__"]
    file = getattr(main, "__file__", None)
    # Not for `python -m tool`, such as a notebook's kernel, or for input that is piped in.
    is_script = file and not getattr(main, "__spec__", None) and file.endswith(".py")
    script = Path(os.path.abspath(file)) if file and is_script else None
    words = [str(script), *sys.argv[1:]] if script else []
    command = Command("script" if script else "interactive", words, os.getcwd())
    return Launch(command, script, load_layers(script).tree)


def torchrun_team() -> Team:
    """This process's place as torchrun, or a launcher like it, has set it; else it is alone."""
    variables = os.environ
    size = int(variables.get("WORLD_SIZE", 1))
    if size == 1 or "RANK" not in variables or "MASTER_ADDR" not in variables:
        return Team()
    local_size = int(variables.get("LOCAL_WORLD_SIZE", 1))
    local_rank = int(variables.get("LOCAL_RANK", 0))
    return Team(int(variables["RANK"]), size, local_rank, -(-size // local_size), "env://")


def warn_of_launch_settings(settings: Settings, team: Team) -> None:
    wants_more = settings.nproc not in (None, team.size) or settings.gpus or settings.nodes[1] > 1
    if wants_more and team.size == 1:
        announce("nproc, gpus and nodes take effect under `onward run`; this is one process")
